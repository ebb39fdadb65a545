import math
import statistics
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mouse_feats.core.errors import DataError
from mouse_feats.training import AverageMeter, AverageMeterDict


def filled(values, **options):
    meter = AverageMeter("m", **options)
    for value in values:
        meter.update(value)
    return meter


@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.integers(1, 6))
def test_means_are_right_whatever_is_kept(values, keep):
    meter = filled(values, keep=keep)
    assert (len(meter), meter.last()) == (len(values), values[-1])
    assert meter.avg() == pytest.approx(statistics.mean(values), abs=1e-8)
    held = min(keep, len(values))
    for n in range(1, held + 1):
        assert meter.avg(n) == pytest.approx(statistics.mean(values[-n:]), abs=1e-8)
    assert meter.values == values[-keep:]
    if len(values) <= keep:
        assert meter.avg(held + 1) == meter.avg(1000) == meter.avg()
    for n in (-1, 0, held + 1, 1000)[: 4 if len(values) > keep else 2]:
        with pytest.raises(DataError, match="cannot average"):
            meter.avg(n)


def test_non_finite_values_reach_the_mean_until_a_reset():
    meter = filled([1, math.inf, 2])
    assert (meter.avg(), meter.avg(1)) == (math.inf, 2)
    meter.update(-math.inf)
    assert math.isnan(meter.avg())
    meter.reset()
    assert (len(meter), str(meter)) == (0, "m nan (nan)")
    meter.update(4)
    assert meter.avg() == 4


def test_a_tensor_is_neither_held_nor_followed():
    leaf = torch.ones(1, requires_grad=True)
    loss = leaf * 2
    meter, alive = filled([loss]), weakref.ref(leaf)
    loss += 1
    del leaf, loss
    assert alive() is None
    assert meter.last() == 2


def test_a_device_is_read_only_when_the_meter_is_full():
    unreadable = torch.ones((), device="meta")
    meter = filled([unreadable] * 4, keep=5)
    assert len(meter) == 4
    with pytest.raises(RuntimeError, match="meta"):
        meter.update(unreadable)


def test_a_dict_of_meters():
    meters = AverageMeterDict()
    assert len(meters) == 0
    meters.add("a", ":.1f")
    meters.update({"a": 1, "b": torch.tensor(0)})
    meters.update("a", 0)
    assert (len(meters), meters.avg("a"), meters.avg("a", 1), meters.last("b")) == (1, 0.5, 0, 0)
    assert meters.to_str() == "a 0.0 (0.5), b 0.000 (0.000)"
    assert meters.avg() == meters.avg(50) == {"a": 0.5, "b": 0}
    assert meters.last() == meters.avg(1) == meters.avg(n=1) == {"a": 0, "b": 0}
    meters.get("b").update(val=0)
    meters.update("b", val=3)
    assert meters.get("b").values == [0, 0, 3]
    meters.reset()
    assert {name: len(meter) for name, meter in meters.items()} == {"a": 0, "b": 0}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda meters: meters.add("a"), "already"),
        (lambda meters: meters.add("b", ":d"), "no format"),
        (lambda meters: meters.get("b"), "no meter 'b'"),
        (lambda meters: meters.update("a", 1, val=2), "Give one of them"),
        (lambda meters: meters.update("a"), "a name and a value"),
        (lambda meters: meters.update("a", torch.ones(2)), r"shape \[2\]"),
        (lambda meters: AverageMeter("b", keep=0), "at least 1"),
    ],
)
def test_misuse(call, message):
    meters = AverageMeterDict()
    meters.add("a")
    with pytest.raises(DataError, match=message):
        call(meters)


@pytest.mark.parametrize("value", [None, "high", [1.0, 2.0]])
def test_what_is_no_number_is_refused_by_name(value):
    with pytest.raises(DataError, match="Meter 'm' takes one number"):
        filled([value])


def test_a_fractional_count_is_refused():
    with pytest.raises(DataError, match="cannot average"):
        filled([1, 2]).avg(1.5)


def test_names_can_be_looked_for():
    (meters := AverageMeterDict()).add("a")
    assert "a" in meters
    assert "b" not in meters
