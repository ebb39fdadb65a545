"""Checkpoints and resuming, in one process. Run as a script, this file is one of two ranks."""

import argparse
import copy
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

from mouse_feats.core.errors import DataError
from mouse_feats.core.randomness import RandomState
from mouse_feats.training import LoopConfig, TrainPipeline, fit
from mouse_feats.training.checkpoints import load_model, save_model


@pytest.fixture(autouse=True)
def _no_trace():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with RandomState().kept():
        yield
    signal.signal(signal.SIGINT, handler)


def same(a, b):
    assert_close(a, b, rtol=0, atol=0, check_device=False)  # DataParallel moves to a GPU


def stepped(width=2, kind=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))
    optimizer = kind(model.parameters(), lr=0.1)
    model(torch.randn(4, 2)).pow(3).sum().backward()
    optimizer.step()
    return model, optimizer


def state(model, optimizer):
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


def test_wrappers_at_any_depth_leave_no_mark(tmp_path):
    (model, optimizer), (other, its) = stepped(), stepped()
    inner = nn.Sequential(nn.DataParallel(model[0]), model[1])
    save_model(tmp_path, nn.DataParallel(inner), optimizer, np.int64(7))
    assert list(torch.load(tmp_path / "model.pth")["model"]) == list(model.state_dict())
    assert load_model(tmp_path, nn.Sequential(other[0], nn.DataParallel(other[1])), its) == 7
    same(state(other.cpu(), its), state(model.cpu(), optimizer))


@pytest.mark.slow
def test_compiled_models_load_as_bare_ones(tmp_path):
    (model, optimizer), (other, its) = stepped(), stepped()
    compiled = torch.compile(nn.Sequential(torch.compile(model[0]), model[1]))
    save_model(tmp_path, compiled, optimizer, 1)
    load_model(tmp_path, other, its)
    same(state(other, its), state(model, optimizer))


def test_settings_schedule_and_scaler_come_back(tmp_path):
    args = argparse.Namespace(
        experiment_path=tmp_path / "new", n=np.float32(2), loop=LoopConfig(), kind=torch.half
    )
    parts = []
    for scale in (8.0, 2.0):
        model, optimizer = stepped()
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [int(scale)])
        parts.append({"scheduler": schedule, "scaler": torch.amp.GradScaler("cpu", scale)})
    save_model(args, model, optimizer, 1, **parts[0])
    load_model(args, model, optimizer, **parts[1])
    assert [*parts[1]["scheduler"].milestones.elements(), parts[1]["scaler"].get_scale()] == [8, 8]
    assert torch.load(tmp_path / "new/model.pth", weights_only=True)["args"] == {
        "experiment_path": str(tmp_path / "new"),
        "n": 2,
        "loop": LoopConfig().model_dump(),
        "kind": "torch.float16",
    }


def test_odd_tensors_come_back(tmp_path):
    models = nn.Module(), nn.Module()
    for fill, model in enumerate(models):
        for dtype in (torch.bfloat16, torch.bool, torch.complex64):
            full = torch.full((2, 4), fill).to(dtype)
            for view in (full[0, 0], full[:0], full.T, full[0, ::2], full[:1, 0]):
                model.register_buffer(f"b{len(model._buffers)}", view)
    save_model(tmp_path, models[1], None, 0)
    load_model(tmp_path, models[0], None)
    same(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("stride", [211, pytest.param(13, marks=pytest.mark.slow)])
def test_no_flipped_bit_or_cut_loads_anything_wrong(tmp_path, stride):
    saved, target, path = stepped(), stepped(), tmp_path / "model.pth"
    save_model(tmp_path, *saved, 3)
    good, before, refused = path.read_bytes(), state(*target), []
    for at in range(0, len(good), stride):
        flipped = good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :]
        for content in (flipped, good[:at]):
            path.write_bytes(content)
            try:
                assert load_model(tmp_path, *target) == 3
            except DataError as error:
                refused.append(str(error))
                same(state(*target), before)
            else:  # padding, or a field of the archive that nothing reads
                same(state(*target), state(*saved))
                target = stepped()
                before = state(*target)
    assert len(refused) > 1.2 * len(good) / stride
    assert not any("pickled" in message for message in refused)


def test_pickled_objects_are_refused_and_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": Touches()}, tmp_path / "model.pth")
    with pytest.raises(DataError, match="pickled Python objects"):
        load_model(tmp_path, *stepped())
    assert not (tmp_path / "ran").exists()


def test_refusals_change_nothing(tmp_path):
    class Fussy:
        def __init__(self, value):
            self.value = value

        def state_dict(self):
            return self.value

        def load_state_dict(self, value):
            assert value == self.value, "not mine"

    save_model(tmp_path, *stepped(), 1, per_rank={"part": Fussy(1)})
    with pytest.raises(DataError, match="cannot hold a object"):
        save_model(tmp_path, *stepped(), 2, per_rank={"part": Fussy(object())})
    torch.save({"format": "mouse_feats.checkpoint", "format_version": 99}, tmp_path / "next.pth")
    for target, options, message in [
        (stepped(3), {}, r"0.weight was \[2, 2\] and is now \[3, 2\]"),
        (stepped(kind=torch.optim.RMSprop), {}, "optimizer was 'Adam' and is now 'RMSprop'"),
        ((stepped()[0], stepped(3)[1]), {}, "optimizer holds other parameters"),
        (stepped(), {"random_state": True}, "saved with no random state"),
        (stepped(), {"per_rank": {"part": Fussy(2)}}, "does not fit the part"),
        (stepped(), {"file_name": "none.pth"}, "cannot be read"),
        (stepped(), {"file_name": "next.pth"}, "Upgrade"),
    ]:
        before = state(*target)
        with pytest.raises(DataError, match=message):
            load_model(tmp_path, *target, **options)
        same(state(*target), before)
    with pytest.raises(DataError, match="experiment_path"):
        save_model(argparse.Namespace(), *stepped(), 1)


class Noisy(TrainPipeline):
    "Draws from every global generator, and calls `hook` with the step that it is taking."

    def __init__(self, hook):
        layers = nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 1)
        super().__init__({"net": nn.Sequential(*layers)})
        self.hook = hook

    def forward_toy(self, batch, state):
        self.hook(state.step + 1)
        target = random.random() + np.random.rand()  # noqa: NPY002
        return {}, {"error": (self.networks.net(batch["x"]) - target) ** 2}


ROWS = [{"source_name": "toy", "x": x} for x in torch.arange(60.0).sin().reshape(5, 4, 3)]
EPOCHS = {
    "sequence": lambda epoch: [ROWS[i] for i in torch.randperm(5)],
    "generator": lambda epoch: (row | {"x": row["x"] + torch.rand(3)} for row in ROWS),
    "loader": lambda epoch: torch.utils.data.DataLoader(ROWS, batch_size=None, shuffle=True),
}


def run(out, hook=lambda step: None, *, seed=0, kind="loader", resume=True, data=(1, 2), **changes):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)  # noqa: NPY002
    settings = {"steps": 7, "accumulate": 2, "log_every": 1, "validate_every": 2, "save_every": 2}
    result = fit(
        pipeline := Noisy(hook),
        EPOCHS[kind],
        LoopConfig(**settings | changes),
        device="cpu",
        out=out,
        resume=resume,
        identity={"videos": data},
        validate=lambda pipeline, *_: {"bias": pipeline.networks.net[3].bias + random.random()},
        progress=False,
    )
    return pipeline.state_dict(), result


def send(number, at):
    return lambda step: step == at and signal.raise_signal(number)


def crash(at):
    return lambda step: 1 / (step - at)


def curves(out):
    events = EventAccumulator(str(out / "events")).Reload()
    tags = "training/loss", "validation/bias"
    return [[(event.step, event.value) for event in events.Scalars(tag)] for tag in tags]


@pytest.mark.parametrize("kind", EPOCHS)
def test_a_run_stopped_at_every_step_is_the_unbroken_run(tmp_path, capsys, kind):
    expected = run(tmp_path / "whole", kind=kind)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    for at in range(1, 8):
        number = signal.SIGINT if at % 2 else signal.SIGTERM
        with pytest.raises(KeyboardInterrupt if at % 2 else SystemExit) as stop:
            run(tmp_path / "run", send(number, at), seed=at - 1, kind=kind)
        assert at % 2 or stop.value.code == 143
        assert f"step {at} of 7, and saved" in capsys.readouterr().err
        assert [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)] == handlers
    same(run(tmp_path / "run", seed=9, kind=kind), expected)
    assert curves(tmp_path / "run") == curves(tmp_path / "whole")


def test_events_after_the_checkpoint_are_dropped(tmp_path):
    expected = run(tmp_path / "whole")
    with pytest.raises(ZeroDivisionError):
        run(tmp_path / "run", crash(6), save_every=3)
    (events,) = (tmp_path / "run/events").iterdir()
    events.rename(events.with_name("events.out.tfevents.9999999999.fast-clock"))
    taken = []
    same(run(tmp_path / "run", taken.append, seed=1, inspect_every=1), expected)
    assert (taken[0], curves(tmp_path / "run")) == (4, curves(tmp_path / "whole"))


def test_other_data_or_settings_are_refused_unless_starting_afresh(tmp_path):
    run(tmp_path)
    for events in (tmp_path / "events").iterdir():
        events.rename(events.with_name("events.out.tfevents.0000000001.earlier"))
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(DataError, match=r"steps was 7 and is now 8, data.videos was \[1, 2\] and"):
        run(tmp_path, steps=8, data=[1])
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, crash(1), resume=False, steps=8)
    assert not any(path.exists() for path in files)
    with pytest.raises(DataError, match="no folder to resume from"):
        run(None)
    with pytest.raises(DataError, match="not JSON"):
        run(tmp_path, data=object())


def test_training_in_a_thread_leaves_signals_alone(tmp_path):
    seen = set()
    with ThreadPoolExecutor() as pool:
        pool.submit(run, tmp_path, lambda _: seen.add(signal.getsignal(signal.SIGINT))).result()
    assert seen == {signal.default_int_handler}


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=90), world_size=2, rank=rank
    )
    expected = run(folder / "whole", seed=rank)
    with pytest.raises(SystemExit, match="143"):
        run(folder / "run", send(signal.SIGTERM, 3 if rank else None), seed=rank)
    taken = []
    same(run(folder / "run", taken.append, seed=5), expected)
    assert taken[0] == 4
    dist.destroy_process_group()


@pytest.mark.slow
def test_a_signal_to_one_rank_saves_both(tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path]) for r in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    with pytest.raises(DataError, match="number of processes was 2 and is now 1"):
        run(tmp_path / "run")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
