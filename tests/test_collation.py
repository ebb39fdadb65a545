import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from torch.utils.data import default_collate

from mouse_feats.batching import batching, collate, collate_eval
from mouse_feats.core.errors import DataError

DTYPES = st.sampled_from(["uint8", "int64", "float16", "float64", "bool"])


def numbers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(0, 9, shape).astype(dtype)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), DTYPES)
def test_collate_agrees_with_numpy(counts, dtype):
    tops = [numbers((2, 3), dtype, i) for i in range(len(counts))]
    cats = [numbers((2, n, 3), dtype, i) for i, n in enumerate(counts)]
    batch = collate(
        {
            "a": torch.from_numpy(a) if i % 2 else a,
            "i": i,
            "cat": {"b": b},
            "non": {"c": b, "d": str(i)},
        }
        for i, (a, b) in enumerate(zip(tops, cats, strict=True))
    )
    assert list(batch) == ["a", "i", "b", "c", "d"]
    assert_array_equal(batch["a"].numpy(), np.stack(tops), strict=True)
    assert_array_equal(batch["b"].numpy(), np.concatenate(cats, 1), strict=True)
    assert batch["d"] == [str(i) for i in batch["i"].tolist()]
    for tensor, array in zip(batch["c"], cats, strict=True):
        assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3)[:, ::-1],
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.frombuffer(b"abcdef", np.uint8).reshape(2, 3),
        np.ones((2, 3), [("x", "f4"), ("flag", "u1")])["x"],
    ],
)
def test_arrays_that_torch_cannot_share_are_copied(array):
    batch = collate([{"a": array, "cat": {"b": array}, "non": {"c": array}}])
    assert batch["a"][0].tolist() == batch["b"].tolist() == batch["c"][0].tolist() == array.tolist()


INTS, FLOATS = st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)
KINDS = [INTS, FLOATS, st.booleans(), INTS.map(np.int64), FLOATS.map(np.float64)]
KINDS += [st.floats(-9, 9).map(np.float32), st.integers(0, 255).map(np.uint8)]


@settings(derandomize=True)
@given(st.one_of(*(st.lists(kind, min_size=1, max_size=4) for kind in KINDS)))
def test_numbers_of_one_kind_are_collated_as_torch_does(values):
    got = collate({"x": value} for value in values)["x"]
    torch.testing.assert_close(got, default_collate(values), rtol=0, atol=0)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.one_of(*KINDS, st.integers()), max_size=3), st.integers() | FLOATS, st.data())
def test_mixed_numbers_are_exact_or_refused(others, number, data):
    values = data.draw(st.permutations([*others, number]))
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    floats = any(isinstance(value, float) for value in plain)
    whole = [value for value in plain if isinstance(value, int)]
    if all(-(2**63) <= n < 2**63 and not (floats and int(float(n)) != n) for n in whole):
        assert collate({"x": value} for value in values)["x"].tolist() == plain
    else:
        with pytest.raises(DataError, match="cannot hold exactly"):
            collate({"x": value} for value in values)


@pytest.mark.parametrize(
    "value", [[[0.1, 2**70]], np.ma.masked_equal([1, 2], 2), np.ma.masked, np.datetime64(1, "ns")]
)
def test_what_no_tensor_holds_is_refused_or_listed_unchanged(value):
    for others in ([], [{"x": 1}]):
        with pytest.raises(DataError, match="'x' in sample 0 has type"):
            collate([{"x": value}, *others])
    assert collate([{"non": {"x": value}}])["x"][0] is value


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_mask_of_numbers(dtype):
    features, mask, _ = collate_eval([(np.ones((n, 1, 1)), n) for n in (1, 2)], mask_dtype=dtype)
    assert (features.dtype, mask.dtype) == (torch.float64, dtype)
    assert (1 - mask).tolist() == [[0, 1], [0, 0]]


ROW = np.zeros((2, 3))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"k": ROW}, {}, "'k' is missing from sample 1"),
        ({}, {"non": {"k": 1}}, "'k' is missing from sample 0"),
        ({"k": ROW}, {"k": ROW, "cat": {"k": ROW}}, "'k' is used twice in sample 1"),
        ({"cat": {"k": ROW}, "non": {"k": 1}}, {}, "'k' is used twice in sample 0"),
        ({"k": ROW}, {"non": {"k": ROW}}, "'k' is under 'non' in sample 1"),
        ({"k": ROW}, {"k": ROW.T}, r"'k' in sample 1 has shape \[3, 2\]"),
        ({"k": ROW}, {"k": ROW.astype("f4")}, "'k' in sample 1 is torch.float32"),
        ({"k": ROW}, {"k": torch.tensor(ROW, device="meta")}, "'k' in sample 1 .* on meta"),
        ({"k": ROW}, {"k": [1, 2]}, "'k' in sample 1 has type list"),
        ({"k": np.array(["a"])}, {"k": ROW}, "'k' in sample 0 has type <U1"),
        ({"cat": {"k": ROW}}, {"cat": {"k": ROW.T}}, "'k' in sample 1 has shape"),
        ({"cat": {"k": ROW}}, {"cat": {"k": ROW[..., None]}}, "'k' in sample 1 has shape"),
        ({"cat": {"k": ROW[0]}}, {"cat": {"k": ROW[0]}}, "'k' in sample 0 .* no dimension 1"),
        ({}, {"cat": ROW}, "'cat' in sample 1"),
        ({}, ROW, "Sample 1"),
    ],
)
def test_an_error_names_the_key_and_the_sample(first, second, message):
    with pytest.raises(DataError, match=message):
        collate([first, second])


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 3)), min_size=1, max_size=4), DTYPES)
def test_collate_eval_agrees_with_numpy_padding(sizes, dtype):
    clips = [numbers((*size, 2), dtype, i) for i, size in enumerate(sizes)]
    features, mask, ids = collate_eval([(clip, f"v{i}") for i, clip in enumerate(clips)])
    frames, regions = np.max(sizes, 0)
    padded = [np.pad(c, [(0, frames - len(c)), (0, regions - c.shape[1]), (0, 0)]) for c in clips]
    assert_array_equal(features.numpy(), np.stack(padded), strict=True)
    assert mask.tolist() == [[t < len(clip) for t in range(frames)] for clip in clips]
    assert ids == [f"v{i}" for i in range(len(clips))]


def test_collate_eval_keeps_the_device_and_gradients():
    features, mask, _ = collate_eval([(torch.ones(2, 1, 3, device="meta"), 0)])
    assert features.device.type == mask.device.type == "meta"
    clip = torch.ones(2, 1, 3, requires_grad=True)
    collate_eval([(clip, 0), (torch.ones(4, 2, 3), 1)])[0].sum().backward()
    assert torch.equal(clip.grad, torch.ones(2, 1, 3))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([], "no samples"),
        ([ROW], "Sample 0 is not a pair"),
        ([(ROW, 0)], "sample 0 has shape"),
        ([(np.ones((1, 1, 2)), 0), (np.ones((1, 1, 3)), 1)], "sample 1 has shape"),
    ],
)
def test_collate_eval_refuses(batch, message):
    with pytest.raises(DataError, match=message):
        collate_eval(batch)


@given(st.integers(0, 20), st.integers(1, 8))
def test_slices_cover_everything_and_none_is_empty(count, size):
    parts = [part.tolist() for part in batching(torch.arange(count), size)]
    assert [item for part in parts for item in part] == list(range(count))
    assert all(parts)
    assert all(len(part) == size for part in parts[:-1])


@pytest.mark.parametrize("size", [0, -1, 1.5, True, None])
def test_a_bad_slice_size_is_refused_at_the_call(size):
    with pytest.raises(DataError, match="batch_sz"):
        batching(torch.arange(3), size)


def test_batching_is_a_layer_and_a_function_in_any_import_order():
    script = """
import itertools, sys
import mouse_feats.batching
assert "torch" not in sys.modules
ways = [
    "import mouse_feats as mf; batching = mf.batching",
    "from mouse_feats import batching",
    "from mouse_feats.batching import batching, collate",
    "import mouse_feats.batching.collation; batching = mouse_feats.batching",
]
for order in itertools.permutations(ways):
    for name in [name for name in sys.modules if name.startswith("mouse_feats")]:
        del sys.modules[name]
    for way in order:
        scope = {}
        exec(way, scope)
        assert list(scope["batching"]([1, 2, 3], batch_sz=2)) == [[1, 2], [3]], order
from mouse_feats.batching import DatasetConfig, Sample, load_asset
assert "lightning" not in sys.modules
sys.modules["lightning"] = None  # as if it were not installed
from mouse_feats.batching import DataModule
data = DataModule(train_config=DatasetConfig(datapath="."), load_fn=lambda path: 7)
assert [batch["asset"] for batch in data.train_dataloader()] == [[7]]
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
