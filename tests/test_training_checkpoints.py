"""A checkpoint gives back what was saved, and loads wherever `load_state_dict` does."""

import collections
import copy
import enum

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from mouse_feats.core.errors import DataError
from mouse_feats.training import load_model, save_model


class Holder(nn.Module):
    def __init__(self, held=None):
        super().__init__()
        self.held = [held]

    def get_extra_state(self):
        return self.held[0]

    def set_extra_state(self, state):
        self.held[0] = state


def described(item):
    "Every type and value in `item`, in a form that `==` compares."
    if isinstance(item, np.ndarray | np.generic):
        fields = item.dtype.names
        content = [described(item[name]) for name in fields] if fields else repr(item.tolist())
        return item.dtype, item.shape, isinstance(item, np.ndarray), content
    if isinstance(item, set | frozenset):
        return type(item), sorted(map(repr, item))
    if type(item) in (dict, list, tuple):
        return type(item), list(map(described, item.items() if type(item) is dict else item))
    return type(item), repr(item)


def round_trip(folder, item):
    save_model(folder, Holder(item), None, 0)
    load_model(folder, fresh := Holder(), None)
    assert described(fresh.held[0]) == described(item)


KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
LEAVES = KEYS | st.floats() | st.complex_numbers() | st.sets(KEYS) | st.frozensets(KEYS)
LEAVES |= arrays.arrays(arrays.nested_dtypes(max_leaves=2), arrays.array_shapes(min_dims=0))


def containers(items):
    keys = KEYS | st.tuples(KEYS)
    return st.lists(items) | st.tuples(items, items) | st.dictionaries(keys, items)


@given(st.recursive(LEAVES, containers, max_leaves=6))
def test_any_nesting_comes_back(tmp_path_factory, item):
    round_trip(tmp_path_factory.mktemp("nested"), item)


def test_each_type_comes_back(tmp_path):
    items = [np.float16(1), np.float64(0.1), np.bool_(True), np.str_("a"), np.datetime64("2020")]
    items += [np.zeros((0, 3)), np.arange(6).reshape(2, 3).T, np.longdouble(1) / 3, {np.int8(1): 2}]
    items += [b"", bytearray(b"a"), -(7**900), ("mouse_feats.packed", "builtins.set", ())]
    items += [collections.Counter("aab"), collections.OrderedDict(b=1), collections.deque([1], 3)]
    items += [collections.defaultdict(list, a=[1]), torch.Size([2]), torch.device("cpu")]
    items += [torch.bfloat16, nn.Parameter(torch.ones(1)), torch.ones(1, requires_grad=True)]
    round_trip(tmp_path, items)


class Special(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "item",
    [
        np.array([None]),
        np.ma.masked_array([1], [True]),
        collections.namedtuple("Pair", "a b")(1, 2),
        collections.defaultdict(lambda: 1),
        enum.IntEnum("Side", "left").left,
        torch.ones(1).as_subclass(Special),
        nn.UninitializedParameter(),
    ],
    ids=lambda item: type(item).__name__,
)
def test_what_would_come_back_otherwise_is_refused(tmp_path, item):
    with pytest.raises(DataError, match=r"cannot hold|no values yet"):
        save_model(tmp_path, Holder({"a": item}), None, 0)
    assert not list(tmp_path.iterdir())


class Old(nn.Module):
    _version = 3

    def __init__(self):
        super().__init__()
        self.register_buffer("percent", torch.tensor(50.0))


class New(nn.Module):
    _version = 4

    def __init__(self):
        super().__init__()
        self.register_buffer("share", torch.tensor(0.0))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] == 3:
            state[f"{prefix}share"] = state.pop(f"{prefix}percent") / 100
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def doubling():
    def hook(module, state, prefix, *_):
        state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]

    (layer := nn.Linear(4, 2)).register_load_state_dict_pre_hook(hook)
    return layer


def saved_and_fresh():
    used = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), PerChannelMinMaxObserver(ch_axis=1))
    used(torch.randn(5, 3))
    lazy = nn.LazyLinear(4), nn.LazyBatchNorm1d(), PerChannelMinMaxObserver(ch_axis=1)
    return (
        nn.Sequential(*used, Old(), nn.Linear(4, 2), Holder(torch.ones(2))),
        nn.Sequential(*lazy, New(), doubling(), Holder(torch.zeros(1))),
    )


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_model_loads_as_torch_loads_it(tmp_path, wrapped):
    saved, fresh = saved_and_fresh()
    (expected := saved_and_fresh()[1]).load_state_dict(saved.state_dict())
    assert expected[3].share == 0.5
    optimizers = [torch.optim.SGD(model.parameters()) for model in (saved, fresh)]
    save_model(tmp_path, saved, optimizers[0], 0)
    target = nn.Sequential(*map(nn.DataParallel, fresh)) if wrapped else fresh
    load_model(tmp_path, target, optimizers[1])
    torch.testing.assert_close(fresh.cpu().state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_failed_load_undoes_sizes_and_hooks_too(tmp_path):
    saved, fresh = saved_and_fresh()
    save_model(tmp_path, saved.append(nn.Linear(1, 1)), None, 0)
    before = copy.deepcopy(fresh[2:].state_dict())
    with pytest.raises(DataError, match=r"6\.weight is gone"):
        load_model(tmp_path, fresh, None)
    torch.testing.assert_close(fresh[2:].state_dict(), before, rtol=0, atol=0)
    assert fresh[:2](torch.randn(5, 7)).shape == (5, 4)  # still lazy, so any width will do
