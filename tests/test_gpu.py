"""Whole jobs on CUDA, beside the same on the CPU. Single parts are tested in their own files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import mouse_feats as mf
from mouse_feats.lookup.finder import Finder
from mouse_feats.lookup.requests import Request
from mouse_feats.lookup.rows import row_width
from mouse_feats.lookup.store import Extent, TrackIndex, TrackStore, allocate_rows
from mouse_feats.lookup.triton_kernel import answer_torch, answer_triton
from mouse_feats.lookup.windows import empty_windows
from mouse_feats.training.steps import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning", "error:The Triton kernel"),
]
GPU = "cuda"
SMALL = {"steps": 100, "lr": 0.02, "model": {"width": 32, "depth": 3, "members": 1}}
SMALL |= {"features_config": {"frames_in_window": 91, "window_len_seconds": 6}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu") / "data"
    mf.simulate_dataset(folder, videos_per_lab=3, test_videos_per_lab=1, seconds=40)
    return folder


def f1(run, data, device):
    return mf.score(data, mf.predict(run, data, device=device, progress=False)).mean_f1


@pytest.fixture(scope="module")
def on_cpu(data):
    run = mf.train(data, data.parent / "run", SMALL, device="cpu", progress=False)
    found = f1(run, data, "cpu")
    assert found > 0.5
    return found


@pytest.mark.parametrize("capability", [8, 7], ids=["bfloat16", "float16"])
def test_half_precision_learns_as_the_cpu_does(data, on_cpu, tmp_path, monkeypatch, capability):
    made = Trainer.__init__

    def as_on_that_card(self, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
            made(self, *arguments)
        assert self.scaler.is_enabled() == (capability < 8)

    monkeypatch.setattr(Trainer, "__init__", as_on_that_card)
    mf.train(data, tmp_path, SMALL, device=GPU, progress=False)
    assert (found := f1(tmp_path, data, GPU)) > on_cpu - 0.1
    assert f1(tmp_path, data, "cpu") == pytest.approx(found, abs=0.01)


@pytest.mark.parametrize("command", [mf.train, mf.pretrain])
def test_a_step_does_not_wait_for_the_gpu(data, tmp_path, monkeypatch, command):
    advance = Trainer.advance

    def watched(self):
        torch.cuda.set_sync_debug_mode("error" if self.step else "default")
        try:
            return advance(self)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "advance", watched)
    command(data, tmp_path, SMALL, steps=3, device=GPU, progress=False)
    assert (tmp_path / "run.json").exists()


@pytest.mark.parametrize(("first", "then"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
def test_a_run_resumes_on_either_device(data, tmp_path, monkeypatch, first, then):
    how = {"steps": 8, "save_every": 4, "mixed_precision": False, "progress": False}
    how |= {"model": SMALL["model"] | {"dropout": 0.1 * (first == then)}, "lr": 1e-3}
    advance, steps = Trainer.advance, []

    def cut_short(self):
        steps.append(self.step)
        return 1 / 0 if len(steps) == 6 else advance(self)

    whole = mf.train(data, tmp_path / "whole", SMALL, device=first, **how)
    monkeypatch.setattr(Trainer, "advance", cut_short)
    with pytest.raises(ZeroDivisionError):
        mf.train(data, tmp_path / "cut", SMALL, device=first, **how)
    resumed = mf.train(data, tmp_path / "cut", SMALL, device=then, resume=True, **how)
    assert steps[6:] == [4, 5, 6, 7]
    weights = (run.networks[0].cpu().state_dict() for run in (whole, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)


def test_torchrun_joins_a_group_with_nccl(data, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import sys, torch, mouse_feats as mf\n"
        "assert mf.init_distributed_mode().device == torch.device('cuda:0')\n"
        "assert torch.distributed.get_backend() == 'nccl'\n"
        f"mf.train(*sys.argv[1:], {SMALL}, steps=4, accumulate=2, folds=2)\n"
        "torch.distributed.destroy_process_group()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    subprocess.run([*torchrun, script, data, tmp_path / "run"], check=True, timeout=300)
    assert len(mf.load_run(tmp_path / "run").networks) == 2


def test_an_index_is_the_same_from_either_device(data, tmp_path):
    mf.train_similar(data, tmp_path / "run", steps=3, device=GPU, progress=False)
    found, video = [], mf.load_dataset(data, "test")[0].video_id
    for device in (GPU, "cpu"):
        index = tmp_path / f"{len(found)}.h5"
        mf.index_similar(tmp_path / "run", data, index, device=device, progress=False)
        found.append(mf.search_similar(index, video, 10, 12, top=5)["confidence"])
    assert_allclose(*found, atol=2e-3)


def test_a_data_module_pins_its_batches(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(3))
    config = mf.DatasetConfig.parse(datapath=str(tmp_path / "a.npy"), pin_memory=True)
    module = mf.DataModule(lambda samples: [{"x": s.asset} for s in samples], train_config=config)
    assert [batch["x"].is_pinned() for batch in module.train_dataloader()] == [True]


def test_a_store_larger_than_the_gpu_is_refused():
    with pytest.raises(mf.DataError, match=r"cuda:0 has .* free\. Keep it on the host"):
        allocate_rows((2**37, 4), torch.device("cuda:0"))


@pytest.mark.parametrize("answer", [answer_torch, answer_triton])
def test_rows_beyond_two_to_the_31_words_are_reached(answer):
    far = 2**31 // row_width(1) + 8
    if torch.cuda.mem_get_info()[0] < 10**10:
        pytest.skip("needs 10 GB on the GPU")
    rows = torch.zeros(far + 14, row_width(1), dtype=torch.int32, device=GPU)
    rows[far : far + 10].view(torch.float32)[:, 0] = 10 * torch.arange(10)
    store = TrackStore(
        rows, TrackIndex([Extent(1, (1,), far, 2.0), Extent(2, (1,), 10, 2.0)]), ["a"]
    )
    finder = Finder(store.index, np.zeros((9, 2), np.int64), store.device)
    request = Request([*np.array([[2], [1], [1]]), np.array([4.5])], 1, 3)
    answer(store, finder, request, out := empty_windows(store, 1, 3))
    assert out["target_x"].flatten().tolist() == [35, 45, 55]
