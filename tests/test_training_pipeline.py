import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mouse_feats.core.errors import DataError
from mouse_feats.training import StepState, TrainPipeline, masked_mean


@given(st.lists(st.tuples(st.floats(-100, 100), st.sampled_from([0, 0, 0.25, 1, 3])), max_size=8))
def test_masked_mean_is_a_weighted_average_that_ignores_what_is_masked(pairs):
    numbers, weights = np.array(pairs, dtype=float).reshape(-1, 2).T
    hidden = np.resize([np.nan, np.inf], len(numbers))
    values = torch.tensor(np.where(weights > 0, numbers, hidden), requires_grad=True)
    mean = masked_mean(values, torch.tensor(weights))
    mean.backward()
    expected = np.average(numbers, weights=weights) if weights.any() else 0
    assert mean.item() == pytest.approx(expected, abs=1e-9)
    np.testing.assert_allclose(values.grad, weights / (weights.sum() or 1))


def test_a_broadcast_mask_counts_every_element_that_it_covers():
    values = torch.arange(6).reshape(2, 3)
    assert masked_mean(values, torch.tensor([[False], [True]])) == 4
    with pytest.raises(DataError, match=r"shape \[2, 3\] does not broadcast"):
        masked_mean(values[:, :1], torch.ones(2, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_full(dtype):
    assert masked_mean(torch.full((70_001,), 3, dtype=dtype), torch.tensor(True)) == 3


class Two(TrainPipeline):
    def forward_a(self, batch, state):
        return {"state": state}, {k: torch.tensor(v) for k, v in batch.get("losses", {}).items()}

    def forward_b(self, batch, state):
        return {"b": True}, {}


def test_forward_dispatches_and_passes_the_state():
    pipeline = Two({})
    assert pipeline({"source_name": ["b", "b"]})[0] == {"b": True}
    outputs, _ = pipeline({"source_name": "a"}, 3, 1, 0.5, False, True)
    assert outputs["state"] == StepState(3, 1, 0.5, include_loss=False, metrics_only=True)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({}, "source_name"),
        ([1, 2], "source_name"),
        ({"source_name": []}, "source_name"),
        ({"source_name": torch.zeros(2)}, "source_name"),
        ({"source_name": ("a", "b")}, "mixes the sources a, b"),
        ({"source_name": "zzz"}, "no source 'zzz'. Choose from: a, b"),
    ],
)
def test_bad_sources(batch, message):
    with pytest.raises(DataError, match=message):
        Two({})(batch)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({"x": [1.0, 3.0], "y": [5.0, 5.0]}, {"x": 2, "y": 5, "loss": 7, "weight": 2}),
        ({"x": [1.0], "metric_m": [9.0]}, {"x": 1, "metric_m": 9, "loss": 1, "weight": 1}),
        ({"x": [1.0], "loss": [4.0]}, {"x": 1, "loss": 4, "weight": 1}),
        ({"metric_m": [9.0]}, {"metric_m": 9}),
    ],
)
def test_the_default_batch_loss(losses, expected):
    pipeline, batch = Two({}), {"source_name": "a", "losses": losses}
    assert pipeline.process_entire_batch(batch, *pipeline(batch), StepState()) == expected


@pytest.mark.parametrize("grad", [True, False])
def test_phases_switch_modes_and_nothing_else(grad):
    pipeline = Two({"drop": nn.Dropout()})
    with torch.set_grad_enabled(grad):
        for phase in ("train", "val_aug", "pretrain", "train_2", "eval", "test"):
            pipeline.set_phase(phase)
            assert (pipeline.phase, pipeline.networks.drop.training) == (phase, "train" in phase)
            assert torch.is_grad_enabled() == grad
    assert [pipeline.eval().phase, pipeline.train().phase] == ["test", "train"]
    pipeline.set_phase("pretrain")
    assert [pipeline.train().phase, pipeline.eval().phase] == ["pretrain", "val"]
