"""Every writing command, killed, out of space, without permission, and beside a second writer.

The yardstick is what the same command leaves when nothing disturbs it.
"""

import contextlib
import ctypes
import errno
import hashlib
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats import demo
from mouse_feats.cli import main
from mouse_feats.core.files import atomic_file, repair
from mouse_feats.data.history import changing
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.review import page, report
from mouse_feats.review.clips import read_clips
from mouse_feats.video.encode import write_video

resource = pytest.importorskip("resource", reason="needs POSIX")


@dataclass(frozen=True)
class Case:
    """`command` is run with `new`, over nothing or over what it wrote with `old`. `reader` uses
    the output, and must refuse whatever is neither the old one nor the new one. Either is Python
    if it has a bracket."""

    command: str
    old: str
    new: str
    reader: str = ""


DATA, BOUTS = "../../data", "../../bouts.csv"
TRAINING = "--seed 1", "--seed 2 --overwrite"
PREDICT = f"predict out/x {DATA} --out read.csv"
INDEX = f"similar index out/x {DATA} --out read.h5"
SEARCH = "--video 101 --start 1 --end 2"
FILM = "../../square.mp4 --point 24,24 --width 8"
CASES = {
    "import": Case(
        "import --fps 30 --out out/x",
        "../../old/pose --labels ../../old/labels",
        "../../new/pose --labels ../../new/labels --overwrite",
        "export out/x ../../none.csv --out read",
    ),
    "simulate": Case(
        "mf.simulate_dataset('out/x', videos_per_lab=1, test_videos_per_lab=0, seconds=1,",
        "",
        "seed=1)",
        "check out/x",
    ),
    "export": Case(f"export {DATA} --out out/x", "../../none.csv", f"{BOUTS} --overwrite"),
    "export-frames": Case(
        f"export {DATA} --to frames --out out/x",
        "../../none.csv",
        f"{BOUTS} --overwrite",
        "import ../../old/pose --fps 30 --labels out/x --out read",
    ),
    "export-nwb": Case(
        f"export {DATA} --to nwb --out out/x", "../../none.csv", f"{BOUTS} --overwrite"
    ),
    "check": Case("check --swaps-out out/x.csv", DATA, f"{DATA} --overwrite"),
    "train": Case(f"train {DATA} --config ../../train.toml --out out/x", *TRAINING, PREDICT),
    "train-folds": Case(
        f"train {DATA} --config ../../train.toml --folds 2 --out out/x", *TRAINING, PREDICT
    ),
    "pretrain": Case(
        f"pretrain {DATA} --config ../../train.toml --out out/x",
        *TRAINING,
        f"train {DATA} --config ../../train.toml --init out/x --out read",
    ),
    "predict": Case(
        "predict --out out/x.csv --probabilities out/x_frames",
        f"../../train/old/out/x {DATA}",
        f"../../train/new/out/x {DATA}",
        f"score {DATA} out/x.csv",
    ),
    "measure": Case(
        f"measure {DATA} --out out/x",
        "--px-per-cm 5",
        "--px-per-cm 9 --overwrite",
        "mf.read_bouts('out/x/bouts.csv')",
    ),
    "report": Case(f"report {DATA} --out out/x.html", "../../none.csv", BOUTS),
    "clips": Case(
        f"clips {DATA} {BOUTS} --pad-seconds 0 --out out/x",
        "--count 3",
        "--count 2 --choose random --seed 1 --overwrite",
        "read_clips('out/x')",
    ),
    "suggest": Case(
        f"suggest {DATA} --actions dig --seconds 0.5 --out out/x.csv",
        "--minutes 0.01",
        "--minutes 0.02 --overwrite",
    ),
    "shard": Case(
        f"shard {DATA} --resize 32 --max-samples 2 --out out/x",
        "--every 20",
        "--every 30 --overwrite",
        "mf.shard_loader('out/x', 1)",
    ),
    "similar-train": Case(
        f"similar train {DATA} --config ../../similar.toml --out out/x", *TRAINING, INDEX
    ),
    "similar-index": Case(
        "similar index --out out/x.h5",
        f"../../similar-train/old/out/x {DATA}",
        f"../../similar-train/new/out/x {DATA} --overwrite",
    ),
    "similar-search": Case(
        f"similar search ../../similar-index/new/out/x.h5 {SEARCH} --out out/x.csv",
        "--top 1",
        "--top 3",
    ),
    "seek-train": Case(
        "seek train --config ../../seek.toml --out out/x",
        *TRAINING,
        f"seek track out/x {FILM} --frame 0 --out read",
    ),
    "seek-track": Case(
        f"seek track ../../seek-train/new/out/x {FILM} --out out/x",
        "--frame 0",
        "--frame 3 --overwrite",
        "mf.read_bouts('out/x/hidden.csv')",
    ),
}
LABELS = {  # each changes a dataset that has one addition, so neither can start from nothing
    "add": f"labels add out/x {BOUTS} --watched ../../second.csv --actions rear,dig --solo dig",
    "undo": "labels undo out/x",
}
LIKE_TRAIN = {"train-folds", "pretrain", "similar-train", "seek-train"}  # slow, and share its code
SLOW = LIKE_TRAIN | {"predict", "report", "similar-index"}  # tried only with something to lose
QUICK = {"export", "export-frames", "check"}
CONFIGS = {
    "train": "steps = 2\nbatch_size = 2\nmodel = {width = 4, depth = 1, members = 1}\n"
    "features_config = {frames_in_window = 16, window_len_seconds = 1}",
    "similar": "steps = 2\nbatch_size = 2\ndim = 16",
    "seek": "steps = 1\nchannels = 8\nframes = 8\nsize = 48\nscenes = 1\nval_scenes = 1\n"
    "batch_size = 1\nqueries = 1",
}
HEAVY = """demo behavior.pretrain formats.exporter formats.shards seeker.train seeker.track
similarity.train similarity.index similarity.search lookup.kernel data.audit"""
PRELOAD = [f"mouse_feats.{name}" for name in HEAVY.split()]
PRELOAD += ["pytest", "torch._dynamo", "torch.utils.tensorboard", "matplotlib.pyplot"]


def simulate(root):
    how = {"seconds": 5, "fps": 10, "lab_id": "lab", "labeled": ["rear"], "rates": {"rear": 50}}
    films = {101: root / "cage.mp4", 102: None, 103: None}
    recordings = [
        simulate_recording(seed=k, video_id=k, film=film, video_path=film and str(film), **how)
        for k, film in films.items()
    ]
    mf.write_dataset(root / "data", recordings)
    frames = np.zeros((6, 48, 48), np.uint8)
    frames[:, 20:28, 18:30] = 255
    write_video(frames, root / "square.mp4", 10)
    columns = ["video_id", "agent_id", "target_id", "action", "start_frame", "stop_frame"]
    rows = [(k, "mouse1", "self", "rear", 2, 5) for k in films]
    pd.DataFrame(rows, columns=columns).to_csv(root / "bouts.csv", index=False)
    pd.DataFrame(columns=columns).to_csv(root / "none.csv", index=False)
    for name, text in CONFIGS.items():
        (root / f"{name}.toml").write_text(text)
    levels = [["net"], ["a", "b"], ["snout", "tailbase"], ["x", "y", "likelihood"]]
    head = pd.MultiIndex.from_product(
        levels, names=["scorer", "individuals", "bodyparts", "coords"]
    )
    for k, (age, name) in enumerate([("old", "a"), ("new", "a"), ("new", "b"), ("other", "c")]):
        for kind in ("pose", "labels"):
            (root / age / kind).mkdir(parents=True, exist_ok=True)
        points = np.random.default_rng(k).random((90, 12))
        pd.DataFrame(points, columns=head).to_csv(root / age / "pose" / f"{name}.csv")
        labels = f"subject,target,behavior,start_s,stop_s\na,b,sniff,1,2.{k}\n"
        (root / age / "labels" / f"{name}.csv").write_text(labels)


def perform(command):
    if "(" not in command:
        return main(command.split())
    try:
        eval(command, globals() | {"read_clips": read_clips})
    except mf.DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def child(command, folder, fault, at, errors, gate):
    """Run `command` in `folder`, with stderr sent to `errors`. `at` says when `fault` strikes."""
    multiprocessing.set_start_method("fork", force=True)  # or a kill would leak semaphores
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    counts, fsync = Counter(), os.fsync

    def watch(event, args):
        if event not in ("os.mkdir", "os.rename", "os.remove"):
            return
        if not Path(args[0]).absolute().is_relative_to(out) or args[-1] != -1:
            return  # elsewhere, or inside `rmtree`
        counts[event] += 1
        counts["change"] += event != "os.mkdir" and os.path.lexists(args[0])
        if fault == "kill" and counts["change"] == at:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "wait" and event == at and counts[event] == 1:
            gate.send("waiting")
            gate.recv()

    def sync(file):
        counts["fsync"] += 1
        if fault == "quota" and counts["fsync"] >= at:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        fsync(file)

    out, os.fsync = folder / "out", sync
    sys.addaudithook(watch)
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (at, at))
        threading.excepthook = lambda _: None  # TensorBoard's thread reports a full disk too
    if fault == "read-only" and os.getuid() == 0:  # give up root's right to write anywhere
        ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
    if command.startswith("report"):  # drawing is most of its time, and writes nothing
        page.figure_file = report.figure_file = lambda _, kind: kind.encode() * 1000
    code = perform(command)
    gate.send(counts)
    sys.exit(code)


@contextlib.contextmanager
def started(command, folder, fault=None, at=0):
    """Yield a pipe to the child, and a function that waits for its exit code and complaints."""
    context = multiprocessing.get_context("forkserver")  # imports once, and has no threads
    context.set_forkserver_preload(PRELOAD)
    (heard, errors), (gate, theirs) = context.Pipe(duplex=False), context.Pipe()
    process = context.Process(target=child, args=(command, folder, fault, at, errors, theirs))
    with errors, theirs:
        process.start()

    def finish():
        said = b""
        while heard.poll(300) and (more := os.read(heard.fileno(), 65536)):
            said += more
        process.join(30)
        routine = r"\s*$|Wrote |warning: (?!.*interrupted)|.*: +\d+% |Indexing: "
        lines = said.decode().splitlines()
        return process.exitcode, [line for line in lines if not re.match(routine, line)]

    with heard, gate:
        try:
            yield gate, finish
        finally:
            process.kill()


def run(*args):
    with started(*args) as (_, finish):
        return finish()


NO_RESULT = r"(^|/)\.|events/|checkpoint|\.parts/|next_run/|UNFINISHED"


def results(folder):
    """A digest of each file that a user would take for a result."""
    found = {}
    for path in (folder / "out").rglob("*"):
        name = path.relative_to(folder / "out").as_posix()
        if path.is_file() and not re.search(NO_RESULT, name):
            content = re.sub(rb"\d{4}-\d\d-\d\dT[\d:]+", b"", path.read_bytes())
            if path.suffix == ".nwb":  # each has identifiers of its own
                with h5py.File(path) as file:
                    content = str(
                        {k: v["stop_time"][:] for k, v in file["intervals"].items()}
                    ).encode()
            found[name] = hashlib.sha256(content).hexdigest()
    return found


def counted(command, folder):
    """How often `command` does each thing at which a fault can strike."""
    with started(command, folder) as (gate, finish):
        assert finish() == (0, [])
        return gate.recv()


class Lab:
    """Simulated inputs in `root`, and beside them each command's undisturbed outputs."""

    def __init__(self, root):
        self.root, self.counts = root, {}
        simulate(root)

    def undisturbed(self, name, age):
        folder, case = self.root / name / age, CASES[name]
        if (name, age) not in self.counts:
            command = f"{case.command} {getattr(case, age)}"
            for needed in re.findall(r"\./([\w-]+)/(old|new)/out", command):
                self.undisturbed(*needed)
            (folder / "out").mkdir(parents=True)
            self.counts[name, age] = counted(command, folder)
        return folder

    def trial(self, name, over):
        """A folder with or without the old output, and the command that writes the new one."""
        self.undisturbed(name, "new")
        folder = Path(tempfile.mkdtemp(dir=self.root / name))
        (folder / "out").mkdir()
        if over:
            shutil.copytree(self.undisturbed(name, "old"), folder, dirs_exist_ok=True)
        command = f"{CASES[name].command} {CASES[name].new}"
        return folder, command if over else command.replace(" --overwrite", "")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("interruptions"))


def trials(leave_out=(), quick=()):
    return pytest.mark.parametrize(
        ("name", "over"),
        [
            pytest.param(
                name,
                over,
                id=f"{name}-{'over' if over else 'fresh'}",
                marks=[] if name in quick else pytest.mark.slow,
            )
            for name, case in CASES.items()
            for over in ([True] if name in SLOW else [False, True] if case.old else [False])
            if name not in leave_out
        ],
    )


def assert_refused(outcome, cause):
    code, lines = outcome
    assert (code, len(lines)) == (1, 1), lines
    assert re.match(f"error: .*({cause})", lines[0])
    assert "out/x" in lines[0]
    assert not re.search(r"Errno|/\.", lines[0])


@contextlib.contextmanager
def read_only(folder):
    """Only the folders, since the files that they hold can then still be opened for writing."""
    if os.getuid() == 0 and sys.platform != "linux":
        pytest.skip("root can write anywhere")
    folders = [path for path in folder.rglob("*") if path.is_dir()]
    for path in folders:
        path.chmod(0o555)
    try:
        yield
    finally:
        for path in folders:
            path.chmod(0o755)


@trials(leave_out=LIKE_TRAIN)
def test_read_only_folder(lab, name, over):
    folder, command = lab.trial(name, over)
    before = results(folder)
    with read_only(folder):
        assert_refused(run(command, folder, "read-only"), "Permission denied")
    assert results(folder) == before


@trials()
def test_full_disk(lab, name, over):
    """With nothing to lose it is full from the start; else it fills as the last file is written."""
    folder, command = lab.trial(name, over)
    before = results(folder)
    fault = ("quota", counted(*lab.trial(name, over)[::-1])["fsync"]) if over else ("full", 16)
    cause = os.strerror(errno.EDQUOT if over else errno.EFBIG)
    assert_refused(run(command, folder, *fault), cause)
    assert results(folder) == before
    assert not list(folder.rglob("*.partial*"))


def checkpoints(folder):
    paths = [path for path in folder.rglob("checkpoint.pth") if ".partial" not in str(path)]
    return {path.read_bytes() for path in paths if "next_run" not in path.parts}


def finish_after_a_kill(command, folder):
    """Run `command` again, as a user would: training is resumed, and advice is taken."""
    if "--config" in command:
        command = f"{command.replace(' --overwrite', '')} --resume"
    code, lines = run(command, folder)
    if code and "--overwrite" in lines[0]:
        code, lines = run(f"{command} --overwrite", folder)
    assert code == 0 or "holds a dataset already" in lines[0], lines  # a finished simulation


@trials(quick=QUICK)
def test_killed_at_every_rename_and_deletion(lab, name, over):
    folder, command = lab.trial(name, over)
    before, earlier = results(folder), checkpoints(folder)
    after = results(lab.undisturbed(name, "new"))
    changes = counted(command, folder)["change"]
    assert changes
    states = []
    assert results(folder) == after
    step = changes // 12 + 1 if name == "report" else 1  # it has dozens of like figures
    for at in sorted({*range(1, changes, step), changes}):
        folder, command = lab.trial(name, over)
        assert run(command, folder, "kill", at)[0] == -signal.SIGKILL
        left = results(folder)
        assert left.items() <= before.items() or left.items() <= after.items(), "old beside new"
        marks = {mark.parent.relative_to(folder) for mark in folder.rglob("UNFINISHED-*")}
        if not marks:
            assert left in (before, after)
            assert checkpoints(folder) & earlier == (earlier if left == before else set())
        if (state := (left, marks, len([*folder.rglob("checkpoint.pth")]))) in states:
            continue  # only drafts have moved since
        states.append(state)
        if left not in (before, after) and CASES[name].reader:
            assert_refused(run(CASES[name].reader, folder), "is incomplete")
        finish_after_a_kill(command, folder)
        assert results(folder) == after
        assert not [*folder.rglob("*.partial*"), *folder.rglob("UNFINISHED-*")]
        assert not [*folder.rglob("next_run"), *checkpoints(folder) & earlier]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [k for k, case in CASES.items() if case.old and k not in LIKE_TRAIN]
)
def test_second_writer(lab, name):
    """It starts and ends while the first is about to rename its first file."""
    folder, command = lab.trial(name, over=True)
    with started(command, folder, "wait", "os.rename") as (gate, finish):
        assert gate.recv() == "waiting"
        if (second := run(command, folder))[0]:
            assert_refused(second, "Another process")
        gate.send("go")
        assert finish() == (0, [])
    assert results(folder) == results(lab.undisturbed(name, "new"))


@pytest.mark.slow
def test_an_import_keeps_the_videos_of_one_that_overtook_it(lab):
    folder, command = lab.trial("import", over=False)
    with started(f"{command} --overwrite", folder, "wait", "os.mkdir") as (gate, finish):
        assert gate.recv() == "waiting"
        assert run(f"{CASES['import'].command} ../../other/pose", folder) == (0, [])
        gate.send("go")
        assert_refused(finish(), "Another process")
    assert run(command, folder) == (0, [])
    assert pd.read_csv(folder / "out/x/train.csv")["video_name"].tolist() == ["c", "a", "b"]


def labelled(lab):
    """A folder whose dataset has had one addition of labels."""
    if not (first := lab.root / "labels/first").exists():
        shutil.copytree(lab.root / "data", first / "out/x")
        clips = pd.DataFrame({"video_id": [101, 102], "start_frame": 0, "stop_frame": 10})
        mf.add_labels(first / "out/x", None, clips, actions="jump", solo="jump")
        clips.assign(stop_frame=20).to_csv(lab.root / "second.csv", index=False)
    return shutil.copytree(first, Path(tempfile.mkdtemp(dir=first.parent)), dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("command", LABELS.values(), ids=LABELS)
def test_labels_killed_or_out_of_space(lab, command):
    before = results(folder := labelled(lab))
    counts, after = counted(command, folder), results(folder)
    assert before != after
    for at in range(1, counts["change"] + 1):
        folder = labelled(lab)
        assert run(command, folder, "kill", at)[0] == -signal.SIGKILL
        if results(folder) not in (before, after):
            with pytest.raises(mf.DataError, match="is incomplete"):
                mf.load_dataset(folder / "out/x")
        with changing(folder / "out/x", None):  # as the next writer begins
            assert results(folder) in (before, after)
        if results(folder) == before:
            assert run(command, folder)[0] == 0
        assert results(folder) == after
        assert len(mf.label_history(folder / "out/x")) == (2 if "add" in command else 0)
    for fault, cause in [(("full", 16), errno.EFBIG), (("quota", counts["fsync"]), errno.EDQUOT)]:
        assert_refused(run(command, folder := labelled(lab), *fault), os.strerror(cause))
        assert results(folder) == before


@pytest.mark.slow
@pytest.mark.parametrize("command", LABELS.values(), ids=LABELS)
def test_a_second_writer_of_labels_waits_its_turn(lab, command):
    in_turn, folder = labelled(lab), labelled(lab)
    for one in (command, LABELS["add"]):
        counted(one, in_turn)
    with started(command, folder, "wait", "os.rename") as (gate, finish):
        assert gate.recv() == "waiting"
        with started(LABELS["add"], folder) as (theirs, finish_second):
            assert not theirs.poll(1)
            gate.send("go")
            assert finish() == finish_second() == (0, [])
    assert results(folder) == results(in_turn)


def small_demo(text):
    """The demo with a stand-in for its steps, which are the commands above."""

    def steps(folder, *_):
        for name in ("data/train.csv", "run/run.json", "bouts.csv", "report.html"):
            with atomic_file(folder / name) as draft:
                draft.write_text(text)

    demo._perform = steps
    demo.run_demo("out/x")


@pytest.mark.slow
def test_a_demo_killed_at_every_rename_keeps_the_earlier_one(tmp_path):
    old, new = (f"small_demo('{text}')" for text in ("old", "new"))
    (tmp_path / "out").mkdir()
    counted(old, tmp_path)
    before = results(tmp_path)
    changes, after = counted(new, tmp_path)["change"], results(tmp_path)
    for at in range(1, changes + 1):
        counted(old, tmp_path)
        assert not [*tmp_path.rglob("*.partial*"), *tmp_path.rglob("UNFINISHED-*")]
        assert run(new, tmp_path, "kill", at)[0] == -signal.SIGKILL
        left = results(tmp_path)
        assert left.items() <= before.items() or left.items() <= after.items()
        repair(tmp_path / "out/x")
        assert results(tmp_path) == before
    command = "demo --out out/x"
    assert run(command, tmp_path, "kill", 5)[0] == -signal.SIGKILL
    assert_refused(run(command, tmp_path, "quota", 2), os.strerror(errno.EDQUOT))
    with read_only(tmp_path):
        assert_refused(run(command, tmp_path, "read-only"), "Permission denied")
    with started(command, tmp_path, "wait", "os.rename") as (gate, _):
        assert gate.recv() == "waiting"
        assert_refused(run(command, tmp_path), "Another process")
    assert results(tmp_path) == before
