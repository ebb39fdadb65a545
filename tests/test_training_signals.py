"""Signals that also reach a loader's workers. Run as a script, this file is the training job."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from mouse_feats.batching import DataPrefetcher, shard_loader, write_shards
from mouse_feats.training import LoopConfig, TrainPipeline, fit, process_group

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Net(TrainPipeline):
    def forward_toy(self, batch, state):
        return {}, {"error": self.networks.net(batch["x"]).square()}


def rows(numbers):
    "With an array too large for a pipe, so that a worker dies in the middle of sending it."
    x = torch.tensor(numbers).float()[:, None].sin()
    return {"source_name": "toy", "x": x, "bulk": np.zeros(100_000)}


def from_shard(batch):
    return rows(batch["cls"].tolist())


def train(folder, kind, pause=lambda place: None):
    "The weights of a short run, which calls `pause` at each place where a signal might land."
    torch.manual_seed(0)
    net = Net({"net": nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout())})
    net.register_forward_hook(lambda *_: pause("step"))
    workers = 1 if kind == "prefetched" else 2  # with two, the next batch may have arrived early
    options = {"num_workers": workers, "persistent_workers": kind == "persistent"}
    options["multiprocessing_context"] = "spawn" if kind == "spawn" else "fork"
    loader = DataLoader(range(200), 4, collate_fn=rows, generator=torch.Generator(), **options)
    if kind == "persistent":
        next(iter(loader))  # its workers are older than `fit`
    if kind == "shards":
        loader = shard_loader(folder.parent / "shards", 4, transform=from_shard, **options)

    class InThread:
        def __iter__(self):
            return self.paused(iter(loader))

        def paused(self, rest):
            for batch in rest:
                yield batch
                pause("thread")  # and then it reads from a worker that has died

    def batches(epoch):
        for batch in DataPrefetcher(InThread(), device="cpu") if kind == "prefetched" else loader:
            pause("reading")
            yield batch

    def validate(pipeline, writer, step):
        for _ in DataLoader(range(40), 4, collate_fn=rows, num_workers=1):
            pause("validation" if step < 6 else "last validation")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return {}

    config = LoopConfig(steps=6, accumulate=2, validate_every=4)
    fit(net, batches, config, device="cpu", out=folder, resume=True, validate=validate)
    return net.state_dict()


def job(folder, kind, place):
    calls = itertools.count(1)

    def pause(here):
        if here == place and next(calls) == 4 and info.rank == 0:
            pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
            time.sleep(0.3)  # for the workers to fill their pipe
            (folder / "draft").write_text(" ".join(map(str, pids)))
            (folder / "draft").rename(folder / "waiting")
            while not (folder / "sent").exists():
                time.sleep(0.01)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with process_group("cpu", timeout=60) as info:
        train(folder / "run", kind, pause)


@contextlib.contextmanager
def waiting(folder, kind, place, **env):
    command = [sys.executable, __file__, folder, kind, place]
    process = subprocess.Popen(command, env=os.environ | env, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def pids_of(process, folder):
    while not (folder / "waiting").exists():
        assert process.poll() is None
        time.sleep(0.02)
    return [int(pid) for pid in (folder / "waiting").read_text().split()]


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "place", "how"),
    [
        ("fork", "step", "group"),
        pytest.param("fork", "reading", "workers first", marks=slow),
        pytest.param("fork", "step", "workers first", marks=slow),
        pytest.param("fork", "validation", "group", marks=slow),
        pytest.param("persistent", "last validation", "group", marks=slow),
        pytest.param("persistent", "step", "ctrl-c", marks=slow),
        pytest.param("spawn", "reading", "ctrl-c", marks=slow),
        pytest.param("spawn", "step", "group", marks=slow),
        pytest.param("shards", "reading", "group", marks=slow),
        pytest.param("prefetched", "thread", "group", marks=slow),
        pytest.param("shards", "step", "group", marks=slow),
    ],
)
def test_a_signal_to_all_saves_exactly_and_leaves_no_worker(tmp_path, kind, place, how):
    write_shards(({"cls": b"%d" % n} for n in range(200)), tmp_path / "shards")
    with waiting(tmp_path, kind, place) as process:
        pids = pids_of(process, tmp_path)
        assert len(pids) >= 2
        if how == "workers first":
            for pid in reversed(pids):
                with contextlib.suppress(ProcessLookupError):  # the loader may have ended it
                    os.kill(pid, signal.SIGTERM)
                time.sleep(0.03)
        else:
            os.killpg(process.pid, signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)
        (tmp_path / "sent").touch()
        assert process.wait(30) == (-signal.SIGINT if how == "ctrl-c" else 143)
        assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]
    assert torch.load(tmp_path / "run/checkpoint.pth")["global_step"] >= 1
    kind = "shards" if kind == "shards" else "fork"
    with torch.random.fork_rng([]):
        resumed, whole = (train(tmp_path / name, kind) for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@slow
@pytest.mark.parametrize("place", ["reading", "validation"])
def test_two_ranks_with_workers_save_together(tmp_path, place):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    env = dict(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    with (
        waiting(tmp_path, "fork", place, RANK="0", **env) as first,
        waiting(tmp_path, "fork", place, RANK="1", **env) as second,
    ):
        pids_of(first, tmp_path)
        for rank in (second, first):  # as torchrun does
            os.killpg(rank.pid, signal.SIGTERM)
        (tmp_path / "sent").touch()
        assert [rank.wait(60) for rank in (first, second)] == [143, 143]
    saved = torch.load(tmp_path / "run/checkpoint.pth")
    step = 1 if place == "reading" else 4
    assert saved["global_step"] == step
    assert [rank["place in the data"]["taken"] for rank in saved["ranks"]] == [2 * step] * 2


@slow
def test_a_worker_that_dies_with_no_stop_requested_is_an_error(tmp_path, capfd):
    with waiting(tmp_path, "fork", "step") as process:
        os.kill(pids_of(process, tmp_path)[1], signal.SIGKILL)
        (tmp_path / "sent").touch()
        assert process.wait(60) == 1
    assert "DataLoader worker" in capfd.readouterr().err


if __name__ == "__main__":
    job(Path(sys.argv[1]), *sys.argv[2:])
