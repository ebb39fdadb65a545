"""The prefetcher gives the loader's batches, stays one ahead, and leaves nothing running."""

import collections
import copy
import dataclasses
import gc
import itertools
import multiprocessing
import threading
import types
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from mouse_feats.batching.prefetch import DataPrefetcher, _dense_parts


class Pair(NamedTuple):
    x: torch.Tensor
    name: str


@dataclasses.dataclass(frozen=True)
class Box:
    pair: Pair


def running():
    threads = {t for t in threading.enumerate() if t.name.startswith("prefetch")}
    return threads | set(multiprocessing.active_children())


def fail_at_two(batch):
    if batch[0] == 2:
        raise KeyError("two")
    return batch


leaves = st.none() | st.text(max_size=2) | st.integers(0, 9).map(torch.tensor)
nests = st.recursive(
    leaves,
    lambda x: st.lists(x, max_size=3) | st.tuples(x, x) | st.dictionaries(st.integers(), x),
    max_leaves=6,
)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(nests, max_size=4))
def test_every_pass_gives_the_loaders_batches(batches):
    prefetcher = DataPrefetcher(batches, device="cpu")
    assert repr(list(prefetcher)) == repr(list(prefetcher)) == repr(batches)


def test_nested_tensors_move_and_the_original_is_untouched():
    batch = {"a": [Box(Pair(torch.ones(2, 3, 4, 4), "n"))], "b": torch.ones(2)}
    (moved,) = DataPrefetcher([batch], channels_last=True, device="meta")
    pair = moved["a"][0].pair
    assert (pair.x.is_meta, pair.name, moved["b"].is_meta) == (True, "n", True)
    assert pair.x.stride() == (48, 1, 12, 3)
    assert not batch["a"][0].pair.x.is_meta


class NamedDict(dict):
    def __init__(self, name, x):
        super().__init__(x=x)
        self.name = name


class NamedList(list):
    def __init__(self, name, x):
        super().__init__([x])
        self.name = name


class NamedTuple2(tuple):
    def __new__(cls, name, x):
        self = super().__new__(cls, [x])
        self.name = name
        return self


class KeysAsAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class AnswersAnything(dict):
    __getattr__ = dict.get


class Wrapper(collections.abc.MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


@pytest.mark.parametrize(
    ("make", "get"),
    [
        (lambda x: NamedDict("n", x), lambda b: b.name and b["x"]),
        (lambda x: NamedList("n", x), lambda b: b.name and b[0]),
        (lambda x: NamedTuple2("n", x), lambda b: b.name and b[0]),
        (lambda x: KeysAsAttributes(x=x), lambda b: b.x is b["x"] and b.x),
        (lambda x: AnswersAnything(x=x), lambda b: b.x),
        (lambda x: Wrapper(x=x), lambda b: b["x"]),
        (lambda x: collections.defaultdict(list, x=x), lambda b: b["new"] == [] and b["x"]),
        (lambda x: collections.OrderedDict(x=x), lambda b: b["x"]),
        (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
        (lambda x: collections.UserList([x]), lambda b: b[0]),
        (lambda x: collections.deque([x], 1), lambda b: b.maxlen and b[0]),
        (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
        (lambda x: x.sort(), lambda b: b.values),
        (lambda x: Box(Pair(x, "n")), lambda b: b.pair.x),
        (Graph, lambda b: b.x),
    ],
)
def test_a_batch_keeps_its_class(make, get):
    batch = make(torch.ones(2))
    ((moved,),) = DataPrefetcher([[batch]], channels_last=True, device="meta")
    assert type(moved) is type(batch)
    assert (get(moved).is_meta, get(batch).is_meta) == (True, False)
    assert any(part is get(moved) for part in _dense_parts(moved, {}))


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    clips = [torch.ones(2, 1), torch.ones(3, 1)]
    packed = torch.nn.utils.rnn.pack_sequence(clips, enforce_sorted=False)
    (moved,) = DataPrefetcher([packed], channels_last=True, device="meta")
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_passes_and_only_its_dense_parts_meet_the_stream(layout):
    dense = torch.full((1, 1, 2, 2), 7.0)
    (batch,) = DataPrefetcher([[dense.to_sparse(layout=layout)]], channels_last=True, device="cpu")
    assert torch.equal(batch[0].to_dense(), dense)
    parts = list(_dense_parts(batch, {}))
    assert {part.layout for part in parts} == {torch.strided}
    assert parts[0].data_ptr() == batch[0].values().data_ptr()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("then", ["same", "new", "bare"])
@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        itertools.chain,
        lambda xs: map(int, xs),
        lambda xs: zip(xs, xs, strict=True),
        lambda xs: iter(range(len(xs))),
        lambda xs: (x for x in xs),
        lambda xs: iter(DataLoader(xs, None)),
    ],
)
def test_breaks_over_an_iterator_lose_nothing(wrap, then, size):
    source = wrap(list(range(10)))
    first = DataPrefetcher(source, device="cpu")
    seen = list(itertools.islice(first, size))
    for _ in range(10):
        readers = {"same": first, "new": DataPrefetcher(source, device="cpu"), "bare": source}
        seen += itertools.islice(readers[then], size)
    assert seen == list(wrap(list(range(10))))


def test_an_iterator_is_moved_and_transformed_and_its_error_waits_for_its_turn():
    source = (torch.ones(1 // n) for n in (1, 0))
    prefetcher = DataPrefetcher(source, lambda x: x.repeat(2), device="meta")
    batch = next(iter(prefetcher))
    assert (batch.is_meta, batch.shape) == (True, (2,))
    with pytest.raises(ZeroDivisionError):
        list(prefetcher)


def test_exactly_one_batch_is_readied_while_this_one_is_in_use():
    ready = [threading.Event() for _ in range(4)]
    batches = iter(DataPrefetcher(range(4), lambda k: ready[k].set() or k, device="cpu"))
    next(batches)
    assert ready[1].wait(30)
    batches.close()
    assert not ready[2].is_set()


def test_the_rest_is_the_loaders():
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [epoch, epoch]

    prefetcher = DataPrefetcher(Epochs(), device="cpu")
    prefetcher.set_epoch(7)
    assert (len(prefetcher), list(copy.deepcopy(prefetcher))) == (2, [7, 7])
    assert not hasattr(prefetcher, "sampler")
    endless = DataPrefetcher(itertools.count(), device="cpu")
    assert endless
    with pytest.raises(TypeError):
        len(endless)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("how", ["break", "step", "transform", "loader"])
def test_nothing_is_left_running(workers, how):
    before, seen = running(), []
    collate = fail_at_two if how == "loader" else None
    loader = DataLoader(range(50), num_workers=workers, collate_fn=collate)
    prefetcher = DataPrefetcher(loader, fail_at_two if how == "transform" else None, device="cpu")

    def train():
        for batch in prefetcher:
            if how == "break" and batch[0] == 2:
                break
            seen.append(int(fail_at_two(batch)[0]))

    if how == "break":
        train()
    else:
        with pytest.raises(KeyError, match="two") as kept:
            train()
        assert kept.tb is not None  # a traceback that is still held keeps no worker
    assert seen == [0, 1]
    assert running() <= before


def test_the_loaders_own_error_arrives_after_its_batches():
    error, seen = OSError("gone"), []

    class Loader:
        def __iter__(self):
            yield from range(3)
            raise error

    with pytest.raises(OSError, match="gone") as caught:
        seen.extend(DataPrefetcher(Loader(), device="cpu"))
    assert (caught.value, seen) == (error, [0, 1, 2])


def test_a_pass_after_an_unfinished_one_is_whole_with_persistent_workers():
    loader = DataLoader(range(6), num_workers=1, persistent_workers=True)
    prefetcher = DataPrefetcher(loader, device="cpu")
    unfinished = iter(prefetcher)
    next(unfinished)
    assert [int(batch) for batch in prefetcher] == list(range(6))


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [iter, list])
def test_batches_from_the_side_stream_are_whole(wrap):
    loader = wrap(torch.full((4, 3, 512, 512), k, dtype=torch.uint8) for k in range(100))
    batches = DataPrefetcher(loader, lambda x: x.float() * 2, channels_last=True, device="cuda")
    ends = torch.stack([torch.stack(batch.aminmax()) for batch in batches])
    assert ends.tolist() == [[2 * k, 2 * k] for k in range(100)]


def collecting(batch):
    gc.collect()
    return batch[0]


@pytest.mark.gpu
def test_a_forked_worker_survives_an_old_batch_in_the_garbage():
    gc.disable()
    try:
        cycle = list(DataPrefetcher([torch.ones(9)], device="cuda"))
        cycle.append(cycle)
        del cycle
        loader = DataLoader(
            range(3), num_workers=1, collate_fn=collecting, multiprocessing_context="fork"
        )
        assert list(loader) == [0, 1, 2]
    finally:
        gc.enable()
