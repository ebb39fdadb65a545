"""`score`, `agree` and `report` run where torch cannot be imported. The data is simulated."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

OLD = Path(__file__).parent / "released/0.1.0"


@pytest.fixture
def python(tmp_path):
    """Run Python in a folder whose `torch.py` hides the real one, and raises."""
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))

    def run(*args, status=0):
        env = {**os.environ, "PYTHONPATH": path}
        done = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    assert "no torch here" in run("-c", "import torch", status=1)
    return run


def test_score(python):
    assert "Mean F1" in python("-m", "mouse_feats", "score", OLD / "data", OLD / "bouts.csv")


def test_agree(python, tmp_path):
    for rater, stop in (("a", 2), ("b", 4)):
        rows = "".join(f"cage{k},rear,1,{stop}\n" for k in range(3))
        (tmp_path / f"{rater}.csv").write_text(f"video,action,start_s,stop_s\n{rows}")
    said = python("-m", "mouse_feats", "agree", "a.csv", "b.csv", "--fps", "10")
    assert "Mean F1 0.500 on 3 videos (2 raters), 95% interval 0.500 to 0.500" in said


@pytest.mark.parametrize("with_run", [False, True])
def test_report(python, tmp_path, with_run):
    # The copy has no side file, so only the run can describe the model.
    copy = shutil.copy(OLD / "bouts.csv", tmp_path)
    bouts = [copy, "--run", OLD / "run"] if with_run else [OLD / "bouts.csv"]
    python("-m", "mouse_feats", "report", OLD / "data", *bouts, "--out", "r.html")
    assert "temporal convolutional network" in (tmp_path / "r.html").read_text("utf-8")


def test_measure(python):
    assert "Wrote animals.csv" in python("-m", "mouse_feats", "measure", OLD / "data", "--out", "m")
