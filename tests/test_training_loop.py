"""The loop against plain PyTorch. Run as a script, this file is one rank of a two-process run."""

import math
import subprocess
import sys
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import make_dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from mouse_feats.core.errors import DataError
from mouse_feats.core.randomness import RandomState
from mouse_feats.training import (
    LoopConfig,
    TrainPipeline,
    fit,
    masked_mean,
    pprint_args,
    save_model,
)
from mouse_feats.training.steps import BatchStream


class Regression(TrainPipeline):
    def __init__(self, dropout=0.0):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 2))
        super().__init__({"net": net})
        self.states = []

    def forward_toy(self, batch, state):
        self.states.append((state.step, state.epoch, state.progress, self.phase))
        return {}, {"error": (self.networks.net(batch["x"]) - batch["y"]) ** 2}

    def process_entire_batch(self, batch, outputs, losses, state):
        return {"loss": masked_mean(losses["error"], batch["mask"]), "weight": batch["mask"].sum()}


def whole(step):
    "Eight rows with very unequal labels: none in the first two, and at step 2 none at all."
    random = torch.Generator().manual_seed(step)
    x, y = torch.randn(8, 5, generator=random).split([3, 2], dim=1)
    chance = torch.tensor([0, 0, 0.2, 0.5, 1, 1, 0.9, 0.3])[:, None] * (step != 2)
    return {"x": x, "y": y, "mask": torch.rand(8, 2, generator=random) < chance}


def pieces(count, rank=0, ranks=1):
    "An epoch is one step: `whole` cut into `count` batches for each rank."
    return lambda epoch: [
        {"source_name": "toy"} | {k: v.chunk(count * ranks)[i] for k, v in whole(epoch).items()}
        for i in range(rank, count * ranks, ranks)
    ]


SETTINGS = {"steps": 6, "lr": 0.05, "weight_decay": 0.1, "clip_norm": 1.5, "warmup": 0}


def train(pipeline, batches=None, *, device="cpu", out=None, validate=None, **settings):
    config = LoopConfig(**SETTINGS | settings)
    batches = batches or pieces(config.accumulate)
    return fit(pipeline, batches, config, device=device, out=out, validate=validate, progress=False)


@pytest.fixture(scope="module")
def plain():
    "The weights, losses, gradient norms and learning rates of the same run in plain PyTorch."
    pipeline = Regression()
    net = pipeline.networks.net
    groups = [
        {"params": [net[0].weight, net[3].weight], "weight_decay": 0.1},
        {"params": [net[0].bias, net[3].bias], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    log = {"loss": [], "grad_norm": [], "lr": []}
    for step in range(6):
        x, y, mask = whole(step).values()
        loss = ((net(x) - y)[mask] ** 2).sum() / max(mask.sum(), 1)
        optimizer.zero_grad()
        loss.backward()
        log["loss"].append(loss.item())
        log["grad_norm"].append(nn.utils.clip_grad_norm_(net.parameters(), 1.5).item())
        log["lr"].append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert max(log["grad_norm"]) > 1.5, "clipping must come into play"
    return pipeline.state_dict(), log


@pytest.mark.parametrize("accumulate", [1, 2, 4, 8])
def test_any_split_of_a_batch_trains_as_plain_pytorch_does(plain, accumulate):
    pipeline = Regression()
    result = train(pipeline, accumulate=accumulate)
    assert_close(pipeline.state_dict(), plain[0])
    means = {f"training/{name}": sum(plain[1][name]) / 6 for name in ("loss", "grad_norm")}
    assert result == pytest.approx(means, rel=1e-5)


def test_events_hold_the_means_since_the_last_log(plain, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def validate(pipeline, writer, step):
        assert (pipeline.phase, torch.is_grad_enabled()) == ("val", False)
        writer.add_scalar("own", 1, step)
        return {"f1": step / 8}

    result = train(Regression(), out=tmp_path, validate=validate, log_every=4, validate_every=3)
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    read = {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    loss, lr = plain[1]["loss"], plain[1]["lr"]
    assert read["training/loss"] == pytest.approx({4: sum(loss[:4]) / 4, 6: sum(loss[4:]) / 2})
    assert read["training/lr"] == pytest.approx({4: lr[3], 6: lr[5]})
    assert list(read["training/steps_per_second"]) == [4, 6]
    assert [(e.step, e.value) for e in events.Scalars("validation/f1")] == [(3, 0.375), (6, 0.75)]
    assert (result["validation/f1"], list(read["own"])) == (0.75, [3, 6])


def test_inspection_has_its_own_rate_and_the_last_batch_of_its_step(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    seen = []

    class Inspected(Regression):
        def forward_toy(self, batch, state):
            return {"step": state.step}, super().forward_toy(batch, state)[1]

        def to_inspect(self, batch, outputs):
            seen.append(outputs["step"])
            assert_close(batch["x"], whole(outputs["step"])["x"][4:])
            return self.networks.net[0], None, None

    train(Inspected(), out=tmp_path, accumulate=2, log_every=1, inspect_every=4)
    events = EventAccumulator(str(tmp_path / "events"), {"histograms": 0}).Reload()
    assert (seen, sorted(events.Tags()["histograms"])) == ([3, 5], ["bias", "weight"])
    assert [event.step for event in events.Histograms("weight")] == [4, 6]


def test_validation_does_not_change_the_weights():
    def validate(pipeline, writer, step):
        assert writer is None
        return {"noise": torch.rand(())}

    weights = []
    for every in (0, 1):
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            train(pipeline := Regression(dropout=0.5), validate=validate, validate_every=every)
        weights.append(pipeline.state_dict())
    assert_close(*weights, rtol=0, atol=0)


def test_stages_know_where_the_run_is_whatever_the_modes_before():
    pipeline = Regression().eval()
    with torch.no_grad():
        train(pipeline, lambda epoch: iter(pieces(2)(epoch)), steps=3)
        assert not torch.is_grad_enabled()
    assert pipeline.states == [(0, 0, 0, "train"), (1, 0, 0.5, "train"), (2, 1, 1, "train")]
    assert pipeline.phase == "val"


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize("warmup", [0, 0.3, 1])
@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_every_schedule_peaks_at_lr_and_wastes_no_step(steps, warmup, schedule):
    config = LoopConfig(steps=steps, lr=2, warmup=warmup, schedule=schedule)
    rates = [config.lr_at(step) for step in range(steps)]
    assert (max(rates), min(rates) > 0) == (2, True)


def test_a_stream_starts_anywhere_and_makes_no_earlier_batch():
    made = []

    class Lazy(Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            made.append(index)
            return index

    for batches in (lambda epoch: Lazy(), lambda epoch: iter(range(3))):
        for taken, expected in ((2, [2, 0]), (3, [0, 1])):
            stream = BatchStream(batches, torch.device("cpu"))
            place = {"epoch": 4, "taken": taken, "opened_with": RandomState().state_dict()}
            stream.load_state_dict(place)
            assert ([stream.take(), stream.take()], stream.epoch) == (expected, 5)
    assert made == [2, 0, 0, 1]


def spoilt(batches):
    "`batches` with NaN targets in epoch 3."
    return lambda e: [b | {"y": b["y"] * (math.nan if e == 3 else 1)} for b in batches(e)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_non_finite_loss_stops_before_it_reaches_the_weights(accumulate):
    pipeline = Regression()
    with pytest.raises(DataError, match="loss was nan at step 4 of 6"):
        train(pipeline, spoilt(pieces(accumulate)), accumulate=accumulate)
    assert all(weight.isfinite().all() for weight in pipeline.parameters())


@pytest.mark.parametrize(
    ("scalars", "message"),
    [
        (lambda error: {"loss": (error * 0).sqrt().sum()}, "gradient was nan at step 1"),
        (lambda error: {"loss": error}, "Correct loss"),
        (lambda error: {"total": error.sum()}, "Correct loss"),
        (lambda error: {"loss": error.sum(), "count": 3}, "Correct count"),
    ],
)
def test_bad_scalars(scalars, message):
    pipeline = Regression()
    pipeline.process_entire_batch = lambda batch, outputs, losses, state: scalars(losses["error"])
    with pytest.raises(DataError, match=message):
        train(pipeline, clip_norm=0)


def test_bad_arguments(tmp_path):
    once = iter(pieces(2)(0))
    with pytest.raises(DataError, match="Epoch 1 has no batches"):
        train(Regression(), lambda epoch: once)
    with pytest.raises(DataError, match="no parameter"):
        train(Regression().requires_grad_(False))
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="Logs cannot be written"):
        train(Regression(), out=tmp_path / "file")


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda y: y, "two dicts"),  # a batch of two would unpack as a pair
        (lambda y: (y, {"a": y}), "two dicts"),
        (lambda y: ({}, y), "two dicts"),
        (lambda y: ({}, {"a": y, "metric_b": 0.5}), "Correct metric_b"),
        (lambda y: ({}, {"a": y, "weight": y}), "Correct weight"),
        (lambda y: ({}, {"a": y.detach()}), "depends on no parameter"),
    ],
)
def test_a_malformed_step_is_explained(returned, message):
    pipeline = TrainPipeline({"net": nn.Linear(1, 1)})
    pipeline.forward_x = lambda *_: returned(pipeline.networks["net"](torch.ones(2, 1)))
    with pytest.raises(DataError, match=message):
        fit(pipeline, lambda _: [{"source_name": "x"}], LoopConfig(steps=1), device="cpu")


def test_a_bare_network_or_loader_is_explained():
    with pytest.raises(DataError, match="Wrap it in a TrainPipeline"):
        fit(nn.Linear(1, 1), lambda _: [], LoopConfig())
    with pytest.raises(DataError, match="function of the epoch"):
        fit(TrainPipeline({"net": nn.Linear(1, 1)}), [], LoopConfig())


@pytest.mark.parametrize(
    "make", [namedtuple, make_dataclass, lambda *a: make_dataclass(*a, slots=True)]
)
def test_settings_of_any_kind_are_saved_and_printed(tmp_path, capsys, make):
    args = make("Args", ["experiment_path", "lr"])(tmp_path, 0.5)
    save_model(args, nn.Linear(1, 1), None, 1)
    assert torch.load(tmp_path / "model.pth")["args"] == {
        "experiment_path": str(tmp_path),
        "lr": 0.5,
    }
    pprint_args(args)
    assert capsys.readouterr().out.split()[-2:] == ["lr", "0.5"]


def test_progress_goes_to_stderr(capsys):
    fit(Regression(), pieces(1), LoopConfig(steps=2), device="cpu", validate=lambda *_: {"f1": 1})
    printed = capsys.readouterr()
    assert printed.out == ""
    assert all(part in printed.err for part in ("2/2", "loss=", "val_f1=1"))


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=90), world_size=2, rank=rank
    )
    seen = {}
    for count in (1, 2):
        result = train(pipeline := Regression(), pieces(count, rank, 2), accumulate=count)
        seen[count] = pipeline.state_dict(), result["training/loss"]
    seen["mean"] = masked_mean(torch.tensor([1.0, 4.0]) + rank, torch.tensor([1, rank]))
    batches = pieces(1, rank, 2)
    with pytest.raises(DataError, match="at step 4"):
        train(Regression(), spoilt(batches) if rank else batches, out=folder / f"log{rank}")
    torch.save(seen, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_with_unequal_masks_train_as_one_process_does(plain, tmp_path):
    ranks = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path]) for r in range(2)]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        seen = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        assert seen["mean"] == pytest.approx((1 + 2 + 5) / 3)
        for count in (1, 2):
            assert_close(seen[count][0], plain[0])
            assert seen[count][1] == pytest.approx(sum(plain[1]["loss"]) / 6, rel=1e-5)
    assert [path.name for path in tmp_path.glob("log*")] == ["log0"]


@pytest.mark.gpu
@pytest.mark.parametrize(("mixed", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_cuda_follows_the_cpu_and_names_the_bad_step(plain, mixed, tolerance):
    result = train(Regression(), device="cuda", accumulate=2, mixed_precision=mixed)
    assert result["training/loss"] == pytest.approx(sum(plain[1]["loss"]) / 6, rel=tolerance)
    with pytest.raises(DataError, match="loss was nan at step 4 of 6"):
        train(Regression(), spoilt(pieces(1)), device="cuda", mixed_precision=mixed)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
