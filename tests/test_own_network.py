"""A user's network and features in our pipeline. All the mice are simulated."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import mouse_feats as mf
from mouse_feats.data.simulate import simulate_recording

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
QUIET = {"progress": False}
WINDOWS = {"frames_in_window": 31, "window_len_seconds": 3}
SMALL = {"steps": 60, "lr": 0.02, "batch_size": 8, "features_config": WINDOWS, **QUIET}


class GRU(nn.Module):
    """It keeps time first, has a layer that it never uses, and takes only its training length."""

    def __init__(self, n_features, n_actions):
        super().__init__()
        self.head, self.unused = nn.Linear(16, n_actions), nn.Linear(3, 3)
        self.enter, self.gru = nn.LazyLinear(16), nn.GRU(16, 8, bidirectional=True)
        self.position, self.drop = nn.Parameter(torch.zeros(31, 16)), nn.Dropout(0.1)

    def forward(self, x):
        x = self.drop(self.enter(x).relu()) + self.position
        return self.head(self.gru(x.transpose(0, 1))[0]).transpose(0, 1)


def place(batch):
    assert "labels" not in batch
    return batch["agent_x"][..., :2]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, parts = tmp_path_factory.mktemp("data"), ["nose", "ear_left", "tail_base"]
    how = {
        "seconds": 30,
        "fps": 10,
        "bodyparts": parts,
        "labeled": ["chase"],
        "rates": {"chase": 6},
    }
    for split, ids in (("train", range(1, 5)), ("test", [9])):
        mf.write_dataset(root, [simulate_recording(seed=k, video_id=k, **how) for k in ids], split)
    return root


@pytest.fixture(scope="module")
def folder(data):
    mf.train(data, data / "run", network=GRU, features=place, folds=2, **SMALL)
    return data / "run"


def test_it_learns_reloads_and_is_reported(data, folder, tmp_path):
    run = mf.load_run(folder, network=GRU, features=place)
    assert run.scores.mean_f1 > 0.6
    assert (
        mf.score(data, mf.predict(run, data, split="train", **QUIET), split="train").mean_f1
        == run.scores.mean_f1
    )
    mf.predict(run, data, tmp_path / "bouts.csv", **QUIET)
    report = mf.report(data, tmp_path / "bouts.csv", tmp_path / "r.html", run=folder, **QUIET)
    assert "2 custom networks (GRU" in report.methods
    assert "2 custom features" in report.methods
    assert mf.embed(run, data, **QUIET).filter(like="embedding_").shape == (2 * 150, 16)


def test_missing_spare_or_other_code_is_named(data, folder, cli):
    for code, said in [
        ({}, r"own network \(GRU\) and features.*load_run\(folder, network=..., features=...\)"),
        ({"network": GRU}, "your own features, and"),
        ({"network": nn.Linear, "features": place}, "does not make the GRU"),
        ({"network": GRU(1, 1), "features": place}, "Pass a function"),
    ]:
        with pytest.raises(mf.DataError, match=said):
            mf.load_run(folder, **code)
    with pytest.raises(mf.DataError, match=r"here \[\d+, 31, 2\]"):
        mf.predict(mf.load_run(folder, network=GRU, features=lambda b: b["agent_x"]), data)
    with pytest.raises(mf.DataError, match="trained without network="):
        mf.load_run(Path(__file__).parent / "released/0.1.0/run", network=GRU)
    cli(f"predict {folder} {data}", "a run stores no code")


def test_faulty_code_is_refused_before_anything_is_written(data, tmp_path):
    one = nn.LazyLinear(1)
    for code, said in [
        ({"network": lambda f, a: None}, "must return an nn.Module"),
        ({"network": lambda f, a: nn.Linear(f, a + 1)}, r"here \[2, 31, 1\]"),
        ({"network": lambda f, a: one, "folds": 2}, "same weights twice"),
        ({"features": lambda batch: batch["agent_x"].numpy()}, "a ndarray"),
        ({"features": lambda batch: batch["agent_x"].mT}, r"\[B, T, k\]"),
    ]:
        with pytest.raises(mf.DataError, match=said):
            mf.train(data, tmp_path / "run", **code, **SMALL)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("network", [None, nn.Linear])
def test_a_feature_of_any_scale_is_learnt_from_and_stays_at_its_frame(tmp_path, network):
    """The label is a matter of the frame's number, which only the user's feature tells."""
    made = []
    for k in range(1, 6):
        one = simulate_recording(
            seed=k, video_id=k, seconds=30, fps=10, labeled=["mouse1,self,rear"]
        )
        bouts = {"agent_id": 1, "target_id": 1, "action": "rear"}
        bouts |= {"start_frame": range(20, 300, 50), "stop_frame": range(40, 300, 50)}
        made.append(mf.Recording(one.row, one.tracks, type(one.bouts)(bouts)))
    videos = mf.write_dataset(tmp_path, made)

    def phase(batch):
        inside = ((batch["frame_times"] + 0.5) % 50 - 30).abs() < 10
        return 1e-5 * inside[..., None].expand(-1, -1, 40)

    model = {"width": 16, "depth": 1, "members": 1}
    run = mf.train(
        videos[:4], tmp_path / "run", network=network, features=phase, model=model, **SMALL
    )
    assert mf.score(videos[4:], mf.predict(run, videos[4:], **QUIET)).mean_f1 > 0.93


def test_an_embedding_is_the_input_of_the_last_linear_layer(data, tmp_path):
    def clock(batch):
        return batch["frame_times"][..., None]

    class Last(nn.Module):
        def __init__(self, n_features, n_actions):
            super().__init__()
            self.head = nn.Linear(1, n_actions)

        def forward(self, x):
            return self.head(input=x[..., -1:].flatten(0, 1)).unflatten(0, x.shape[:2])

    run = mf.train(data, tmp_path, network=Last, features=clock, **SMALL | {"steps": 1})
    table, network = mf.embed(run, data, hz=None, **QUIET), run.networks[0]
    frames = table["embedding_0"] * float(network.std[-1]) + float(network.mean[-1])
    np.testing.assert_allclose(frames, table["frame"], atol=1e-2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_network_is_saved_resumed_and_reloaded(data, tmp_path):
    def make(n_features, n_actions):
        return torch.jit.script(nn.Sequential(nn.Linear(n_features, 8), nn.Linear(8, n_actions)))

    first, again = (mf.train(data, tmp_path, network=make, resume=True, **SMALL) for _ in "12")
    for run in (again, mf.load_run(tmp_path, network=make)):
        torch.testing.assert_close(run.networks[0].state_dict(), first.networks[0].state_dict())


def test_a_run_starts_another_of_its_own_kind_only(data, folder, tmp_path):
    how = SMALL | {"steps": 1, "lr": 1e-9, "init": folder}
    run = mf.train(data, tmp_path / "a", network=GRU, features=place, **how)
    first = mf.load_run(folder, network=GRU, features=place).networks[0].members[0]
    torch.testing.assert_close(run.networks[0].members[0].state_dict(), first.state_dict())
    with pytest.raises(mf.DataError, match="can start no other"):
        mf.train(data, tmp_path / "b", **how | {"init": run})


class Killed(BaseException):
    pass


def test_resuming_is_exact_and_needs_the_same_code(data, folder, tmp_path):
    calls = iter(range(130))

    def dying(batch):
        if next(calls, None) is None:
            raise Killed
        return place(batch)

    how = {"network": GRU, "folds": 2, "save_every": 10, "resume": True, **SMALL}
    with pytest.raises(Killed):
        mf.train(data, tmp_path, features=dying, **how)
    assert (tmp_path / "fold_2/checkpoint.pth").exists()
    with pytest.raises(mf.DataError, match="your own network and features"):
        mf.train(data, tmp_path, **how)
    mf.train(data, tmp_path, features=place, **how)
    weights = (torch.load(run / "weights.pt") for run in (tmp_path, folder))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.slow
def test_under_torchrun_it_is_killed_resumed_and_reloaded(data, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, __file__, data, tmp_path]
    assert subprocess.run([*command, "die"], capture_output=True, timeout=200).returncode
    assert not (tmp_path / "run.json").exists()
    assert (tmp_path / "fold_1/checkpoint.pth").exists()
    subprocess.run(command, check=True, timeout=200)
    run = mf.load_run(tmp_path, network=GRU, features=place)
    assert run.scores.mean_f1 > 0.6
    bouts = mf.predict(run, data, **QUIET)
    assert "GRU" in mf.report(data, bouts, tmp_path / "report.html", **QUIET).methods


if __name__ == "__main__":
    import os

    def mortal(batch):
        if sys.argv[3:] and Path(sys.argv[2], "fold_1/checkpoint.pth").exists():
            os._exit(9)
        return place(batch)

    how = {"network": GRU, "features": mortal, "folds": 2, "save_every": 20, "resume": True}
    mf.train(*sys.argv[1:3], **how, **SMALL)
