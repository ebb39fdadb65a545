"""Jobs too large for memory. Estimates are held against what a process is measured to take."""

import subprocess
import sys
import textwrap

import pytest
import torch

import mouse_feats as mf
from mouse_feats.behavior import footprint
from mouse_feats.data.simulate import simulate_recording

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
PRELUDE = """
import resource, sys, torch, mouse_feats as mf
from mouse_feats.behavior import footprint, train
from mouse_feats.cli import main
torch.set_num_threads(1)
def status(name):
    return 1024 * int(open("/proc/self/status").read().partition(name + ":")[2].split()[0])
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    made = [simulate_recording(seed=k, video_id=k, labeled=["sniff"]) for k in (1, 2, 3)]
    mf.train(mf.write_dataset(root, made), root / "run", steps=40, progress=False)
    return root


def child(folder, code):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)


@linux
@pytest.mark.parametrize("command", ["train", pytest.param("pretrain", marks=pytest.mark.slow)])
def test_under_a_limit_a_large_job_is_refused_and_a_small_one_runs(study, command):
    (study / "large.toml").write_text("batch_size = 4096")
    done = child(
        study,
        f"""
        limit = status("VmSize") + 3 * 10**9
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        usual = "{command} . --split train --steps 2 --device cpu --out {command}"
        print(main(f"{{usual}}_large --config large.toml".split()), main(usual.split()))
        """,
    )
    assert done.stdout.endswith("1 0\n"), done.stderr
    assert "error: Training needs at least" in done.stderr
    assert "batch_size (4,096)" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (study / f"{command}_large").exists()


@linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "train(batch_size=128",
        "pretrain(batch_size=128",
        "train(batch_size=2, model={'width': 512}",
        "train(batch_size=256, model={'width': 8, 'members': 1}",
    ],
)
def test_the_estimate_for_training_is_a_floor_but_not_far_below(study, call):
    done = child(
        study,
        f"""
        usual = dict(videos=".", out="peak", split="train", steps=2, overwrite=True, device="cpu")
        mf.train(**usual, batch_size=2)
        before = status("VmRSS")
        run = mf.{call}, **usual)
        print(footprint.training_bytes(run.config) / (status("VmHWM") - before))
        """,
    )
    assert 0.3 < float(done.stdout or 0) <= 1, done.stderr


def with_free(monkeypatch, count):
    monkeypatch.setattr(footprint, "free_host_memory", lambda: count)


def test_predict_is_refused_by_the_size_of_its_curves(study, tmp_path, monkeypatch):
    curves = 2 * 1800 * 4  # two behaviours, for a minute, in float32
    given = {"split": "train", "all_pairs": True, "progress": False}
    with_free(monkeypatch, curves - 1)
    with pytest.raises(mf.DataError, match=r"1,800 frames and 2 behaviours.*14.40 kB.*--all-pairs"):
        mf.predict(study / "run", study, tmp_path / "bouts.csv", **given)
    assert not [*tmp_path.iterdir()]
    with_free(monkeypatch, curves)  # far less than the first guess for all pairs
    assert len(mf.predict(study / "run", study, **given))


@pytest.mark.parametrize(("job", "way"), [("predict_proba", "probabilities="), ("embed", "hz")])
def test_a_table_is_refused_as_a_whole(study, monkeypatch, job, way):
    def call():
        return getattr(mf, job)(study / "run", study, split="train", progress=False)

    size = call().memory_usage().sum()
    with_free(monkeypatch, size)  # it is made from a copy in Arrow
    with pytest.raises(mf.DataError, match=f"The table of the first . of 3 videos.*{way}"):
        call()
    with_free(monkeypatch, 2 * size)
    assert call().memory_usage().sum() == size


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "fail", [lambda: bytearray(2**60), lambda: torch.empty(2**60, dtype=torch.uint8), on_a_gpu]
)
def test_a_failed_allocation_is_one_message(cli, study, monkeypatch, fail):
    monkeypatch.setattr(footprint, "free_host_memory", fail)
    cli(f"predict {study}/run {study} --split train --out b.csv", error="not enough memory")


def test_another_fault_keeps_its_traceback(cli, study, monkeypatch):
    monkeypatch.setattr(footprint, "free_host_memory", lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        cli(f"predict {study}/run {study} --split train --out b.csv")
