"""A change of several files, killed at any rename, and again while it is being undone."""

import itertools
import json
import os
import subprocess
import sys

import pytest

from mouse_feats.core.errors import DataError
from mouse_feats.core.files import atomic_file, check_whole, repair, written_together

OLD = {"page.html": "old", "tables/a.csv": "old", "tables/stale.csv": "old", "run/old.pt": "old"}
NEW = {"page.html": "new", "tables/a.csv": "new", "tables/added.csv": "new", "run/new.pt": "new"}
KILLED = """
import itertools, os, sys
from pathlib import Path
from mouse_feats.core.files import *

def watch(event, args, left=itertools.count(int(sys.argv[2]), -1)):
    if event in ("os.rename", "os.remove") and args[-1] == -1 and os.path.exists(args[0]):
        next(left) or os._exit(9)

sys.addaudithook(watch)
if sys.argv[1] == "repair":
    sys.exit(repair("tables"))
with draft_folder(Path()) as drafts, written_together():
    (drafts / "run").mkdir()
    (drafts / "run/new.pt").write_text("new")
    move_in(drafts / "run", "run")
    delete("tables/stale.csv")
    for name in ("tables/a.csv", "tables/added.csv", "page.html"):
        with atomic_file(name) as draft:
            draft.write_text("new")
"""


def killed(task, at, folder):
    home = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-c", KILLED, task, str(at)]
    code = subprocess.run(command, cwd=folder, env=os.environ | home, check=False).returncode
    assert code in (0, 9)
    return code == 9


def filled(folder):
    for name, text in OLD.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def shown(folder):
    files = [p for p in folder.rglob("*") if p.is_file() and ".partial" not in str(p)]
    return {p.relative_to(folder).as_posix(): p.read_text() for p in files if p.suffix != ".txt"}


def assert_whole_or_refused(folder):
    if (left := shown(folder)) not in (OLD, NEW):
        assert left.items() < OLD.items() or left.items() < NEW.items()
        for name in ("page.html", "run", "tables", "tables/a.csv", "tables/stale.csv"):
            with pytest.raises(DataError, match="is incomplete"):
                check_whole(folder / name)
    check_whole(folder / "tables/unrelated.csv")


def test_a_kill_at_any_rename_is_undone_by_the_next_write_even_after_a_move(tmp_path):
    outcomes = []
    while killed("write", len(outcomes), folder := filled(tmp_path / str(len(outcomes)))):
        folder = folder.rename(f"{folder} moved")
        assert_whole_or_refused(folder)
        for name in ("tables/other.txt", "other.txt"):
            with atomic_file(folder / name) as draft:
                draft.touch()
        outcomes.append(shown(folder))
        assert not [*folder.rglob("*.partial"), *folder.rglob("UNFINISHED*")]
    # One draft gathered, two marks, four moves out and four in; then the marks are deleted.
    assert outcomes == [OLD] * 12 + [NEW]
    assert shown(folder) == NEW


@pytest.mark.slow
def test_undoing_can_itself_be_killed(tmp_path):
    for at in itertools.count():
        folder = filled(tmp_path / str(at))
        assert killed("write", 10, folder)
        if not killed("repair", at, folder):
            break
        assert_whole_or_refused(folder)
        repair(folder)
        assert shown(folder) == OLD
    assert at == 9  # three moves back, four old ones restored, and two marks


def test_a_living_writer_keeps_its_drafts(tmp_path):
    with atomic_file(tmp_path / "a.csv") as slow:
        slow.write_text("slow")
        with atomic_file(tmp_path / "a.csv") as quick:
            quick.write_text("quick")
        assert shown(tmp_path) == {"a.csv": "quick"}
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_ctrl_c_between_renames_is_undone_at_once(tmp_path, monkeypatch):
    calls, rename = itertools.count(), os.replace

    def interrupted(source, target):
        if next(calls) == 5:
            raise KeyboardInterrupt
        rename(source, target)

    def write():
        with written_together():
            for name in ("page.html", "tables/a.csv"):
                with atomic_file(tmp_path / name) as draft:
                    draft.write_text("new")

    filled(tmp_path)
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert shown(tmp_path) == OLD
    assert not [*tmp_path.rglob("*.partial"), *tmp_path.rglob("UNFINISHED*")]


def test_a_mark_moves_nothing_outside_its_folder(tmp_path):
    (filled(tmp_path) / "tables/.0123abcd.partial").mkdir()
    mark = {"folders": ["."], "files": {"../page.html": "draft"}}
    (tmp_path / "tables/UNFINISHED-0123abcd.txt").write_text(json.dumps(mark))
    repair(tmp_path / "tables")
    assert shown(tmp_path) == OLD
