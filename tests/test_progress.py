"""Nothing that shows a progress bar changes the process that called it."""

import re
import subprocess
import sys
from pathlib import Path

import mouse_feats as mf
from mouse_feats.core.progress import Progress

PROGRAM = """
import multiprocessing
import sys

from tqdm import tqdm

import mouse_feats as mf
from mouse_feats.data.simulate import simulate_recording


def check(after):
    assert multiprocessing.get_start_method(allow_none=True) is None, after
    assert not hasattr(tqdm, "_lock"), after
    assert tqdm.monitor is None, after


for name in mf.__all__:
    getattr(mf, name)
check("importing every name")
with open("day.csv", "w") as file:
    file.write("scorer,a,a,a\\nbodyparts,nose,nose,nose\\ncoords,x,y,likelihood\\n0,1,2,1\\n1,2,3,1\\n")
mf.import_files("day.csv", "imported", fps=30)
check("import_files")
options = {"seconds": 30, "mice": 2, "labeled": ["mouse1,mouse2,chase", "mouse2,mouse1,chase"]}
recordings = [simulate_recording(seed=n, video_id=n, **options) for n in (1, 2, 3)]
videos = mf.write_dataset("data", recordings)
mf.train(videos, "run", steps=2, model={"width": 8, "depth": 1, "members": 1}, progress=True)
check("train")
mf.predict("run", videos, progress=True)
check("predict")
multiprocessing.set_start_method("spawn")
"""


def test_the_start_method_stays_open(tmp_path):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Predicting" in done.stderr


def test_every_bar_is_ours():
    modules = Path(mf.__file__).parent.rglob("*.py")
    imports = re.compile(r"^\s*(from|import) tqdm", re.MULTILINE)
    assert [m.name for m in modules if imports.search(m.read_text("utf-8"))] == ["progress.py"]


def test_a_log_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.delenv("TQDM_MININTERVAL", raising=False)
    list(Progress(range(3), "Watched", disable=None))
    list(bar := Progress(range(3), "Logged"))
    said = capsys.readouterr().err
    assert bar.mininterval == 10
    assert re.fullmatch(r"Logged: +0% 0/3 [^\r\n]*\nLogged: 100% 3/3 [^\r\n]*\n", said)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    list(Progress(range(3), "Hidden", disable=False))
    assert not capsys.readouterr().err


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(Progress(range(3), "Watched", disable=None))
    assert "\rWatched: 100%|" in capsys.readouterr().err
