"""`train --resume` in real processes, stopped by real signals, on simulated data."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from torch.testing import assert_close

import mouse_feats as mf
from mouse_feats.behavior.config import TrainConfig
from mouse_feats.behavior.preparation import data_identity, load_labelled
from mouse_feats.cli import main
from mouse_feats.training import loop

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
STEPS = 24

# The real command, but for a third save that writes half of its bytes and is then killed.
DIES_IN_MID_SAVE = """
import itertools, os, pathlib, runpy, signal
write, saves = pathlib.Path.write_bytes, itertools.count(1)
def write_bytes(path, data):
    if "checkpoint" in path.name and next(saves) == 3:
        write(path, data[: len(data) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, data)
pathlib.Path.write_bytes = write_bytes
runpy.run_module("mouse_feats", run_name="__main__")
"""


def command(home, out, data=None):
    options = ["--config", home / "small.toml", "--device", "cpu", "--resume"]
    return [str(word) for word in ["train", data or home / "data", "--out", out, *options]]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    "A dataset, a config, and their unbroken run."
    home = tmp_path_factory.mktemp("resume")
    mf.simulate_dataset(home / "data", videos_per_lab=2, test_videos_per_lab=1, seconds=20)
    settings = f"steps = {STEPS}\nbatch_size = 2\nsave_every = 1\n[model]\nwidth = 16\ndepth = 2\n"
    (home / "small.toml").write_text(settings)
    assert main(command(home, home / "whole")) == 0
    return home


def saved_step(out):
    path = out / "checkpoint.pth"
    return torch.load(path, weights_only=True)["global_step"] if path.exists() else 0


@contextlib.contextmanager
def started(home, out, launch=("-m", "mouse_feats")):
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # "ignore" is inherited
    words = [sys.executable, *launch, *command(home, out)]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=env) as process:
        signal.signal(signal.SIGINT, handler)
        try:
            yield process
        finally:
            process.kill()


def stop(home, out, number, after, delay=0.0):
    "Send a signal `delay` seconds after step `after` is saved; return the exit code and stderr."
    with started(home, out) as process:
        deadline = time.monotonic() + 180
        while saved_step(out) < after:
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.005 if (out / "events").exists() else 0.05)
        time.sleep(delay)
        process.send_signal(number)
        said = process.communicate(timeout=180)[1]
    assert not (out / "run.json").exists(), "the signal came too late"
    return process.returncode, said


def assert_resumes_exactly(home, out):
    assert 0 < saved_step(out) < STEPS
    assert main(command(home, out)) == 0
    resumed, whole = (mf.load_run(folder) for folder in (out, home / "whole"))
    assert_close(resumed.networks[0].state_dict(), whole.networks[0].state_dict(), rtol=0, atol=0)
    assert resumed.learnt == whole.learnt
    assert not list(out.glob(".*partial*"))


@pytest.fixture(scope="module")
def killed(home):
    chance = random.Random(0)
    code, _ = stop(
        home, home / "killed", signal.SIGKILL, chance.randint(2, 8), chance.random() / 30
    )
    assert code == -signal.SIGKILL
    return home / "killed"


def test_a_killed_run_resumes_exactly(home, killed, tmp_path, capsys):
    assert_resumes_exactly(home, shutil.copytree(killed, tmp_path / "run"))
    assert f" 0/{STEPS}" not in capsys.readouterr().err


def test_a_stopped_replacement_keeps_the_run_and_resumes(home, tmp_path, monkeypatch):
    def files():
        paths = [p for p in out.rglob("*") if p.is_file() and "next_run" not in p.parts]
        return {path.relative_to(out).as_posix(): path.read_bytes() for path in paths}

    def save_and_stop(*args, save=loop.save_model, **options):
        save(*args, **options)
        raise KeyboardInterrupt

    given = home / "data", (out := tmp_path / "run"), home / "small.toml"
    mf.train(*given, steps=1, folds=2, progress=False)
    (out / "fold_2/notes.txt").write_text("mine")
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "save_model", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            mf.train(*given, overwrite=True, device="cpu", progress=False)
    assert files() == before
    with pytest.warns(mf.DataWarning, match="the earlier run is used"):
        assert mf.load_run(out).config.folds == 2
    assert main(command(home, out)) == 0
    assert (out / "weights.pt").read_bytes() == (home / "whole/weights.pt").read_bytes()
    left = {path.name for path in out.glob("[!.]*")}
    assert left == {"checkpoint.pth", "events", "run.json", "weights.pt", "fold_2"}
    assert [path.name for path in (out / "fold_2").iterdir()] == ["notes.txt"]


def test_old_weights_beside_a_later_checkpoint_are_not_used_in_silence(home, killed, tmp_path):
    out = shutil.copytree(home / "whole", tmp_path / "run")
    shutil.copy(killed / "checkpoint.pth", out)
    with pytest.warns(mf.DataWarning, match="has not finished"):
        mf.load_run(out)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_a_run_killed_again_and_again_resumes_exactly(home, tmp_path, seed):
    chance = random.Random(seed)
    for _ in range(2):
        after = saved_step(tmp_path) + chance.randint(1, 5)
        code, _ = stop(home, tmp_path, signal.SIGKILL, after, chance.random() / 30)
        assert code == -signal.SIGKILL
    assert_resumes_exactly(home, tmp_path)


@pytest.mark.slow
def test_a_run_killed_in_mid_save_resumes_exactly(home, tmp_path):
    with started(home, tmp_path, ("-c", DIES_IN_MID_SAVE)) as process:
        said = process.communicate(timeout=180)[1]
    assert process.returncode == -signal.SIGKILL, said
    assert (saved_step(tmp_path), len(list(tmp_path.glob(".*partial*")))) == (2, 1)
    assert_resumes_exactly(home, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_polite_signal_saves_first(home, tmp_path, name, expected):
    code, said = stop(home, tmp_path, getattr(signal, name), 3)
    assert (code, "Traceback" in said) == (expected, False)
    assert f"Stopped at step {saved_step(tmp_path)} of {STEPS}, and saved" in said
    assert_resumes_exactly(home, tmp_path)


@pytest.mark.parametrize("change", ["seed", "tracking", "annotation", "fps", "damage"])
def test_a_change_is_refused_and_the_checkpoint_kept(home, killed, tmp_path, capsys, change):
    out, data = (shutil.copytree(old, tmp_path / old.name) for old in (killed, home / "data"))
    words, checkpoint, message = command(home, out, data), out / "checkpoint.pth", "data."
    if change == "seed":
        words, message = [*words, "--seed", "1"], "seed was 0 and is now 1"
    elif change == "damage":
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
        message = "is damaged"
    elif change == "fps":
        table = pd.read_csv(data / "train.csv")
        table["frames_per_second"] *= 2
        table.to_csv(data / "train.csv", index=False)
    else:
        path = min((data / f"train_{change}").rglob("*.parquet"))
        table, column = pd.read_parquet(path), "x" if change == "tracking" else "stop_frame"
        table.loc[table[column].idxmax(), column] -= 1
        table.to_parquet(path)
    before = checkpoint.read_bytes()
    assert main(words) == 1
    assert message in capsys.readouterr().err.partition("checkpoint.pth")[2]
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize("column", ["arena_type", "mouse1_strain"])
def test_values_swapped_between_videos_count_as_other_data(tmp_path, column):
    mf.simulate_dataset(tmp_path / "data", videos_per_lab=2, test_videos_per_lab=1, seconds=20)
    table, found = pd.read_csv(path := tmp_path / "data/train.csv"), []
    for odd in (0, 1):
        table[column] = ["a" if row == odd else "b" for row in range(len(table))]
        table.to_csv(path, index=False)
        videos = mf.load_dataset(tmp_path / "data", "train")
        config = TrainConfig(model={"columns": ["arena_type", "agent_strain"]})
        loaded = load_labelled(videos, config, torch.device("cpu"), None, False)
        found.append(data_identity(loaded))
    changed = {name for name in found[0] if found[0][name] != found[1][name]}
    assert changed == {f"the row of video {video}" for video in table["video_id"][:2]}
