import contextlib
import copy
import io
import itertools
import json
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.dataset import load_dataset
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.lookup import (
    AugmentationsConfig,
    FeaturesConfig,
    FeaturesLookup,
    Vocabularies,
    kernel,
    requests,
)
from mouse_feats.lookup import lookup as lookup_module
from mouse_feats.lookup.finder import Finder
from mouse_feats.lookup.kernel import sample_numba
from mouse_feats.lookup.requests import Request
from mouse_feats.lookup.rows import row_width
from mouse_feats.lookup.store import Extent, TrackIndex, TrackStore
from mouse_feats.lookup.triton_kernel import answer_torch
from mouse_feats.lookup.windows import (
    WINDOW_KEYS,
    Queries,
    empty_windows,
    sample_torch,
    window_steps,
)

# A Triton kernel that fell back to torch would pass every test.
pytestmark = pytest.mark.filterwarnings("error:The Triton kernel")
INTERPRETED = ["triton"] if os.environ.get("TRITON_INTERPRET") == "1" else []  # see test_triton.py
BACKENDS = ["numba", "torch", *INTERPRETED]
ON_GPU = [pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("torch", "triton")]
PATHS = [("cpu", name) for name in BACKENDS] + ON_GPU
NOSE = FeaturesConfig(bodyparts=["nose"], window_len_seconds=2, frames_in_window=5)


def ramp(video_id, mice=(1, 2), frames=200, fps=10, **row):
    """x is the frame number and y is the mouse's id."""
    xy = np.zeros((frames, len(mice), 1, 2), np.float32)
    xy[..., 0, 0], xy[..., 0, 1] = np.arange(frames)[:, None], mice
    row = {"lab_id": "lab", "video_id": video_id, "frames_per_second": fps} | row
    return Recording(row, Tracks(xy, mice, ("nose",)))


def ask(size=1, **columns):
    columns = {"video_id": 10, "agent": 1, "target": 2, "frame": 100} | columns
    return {name: torch.tensor([value] * size) for name, value in columns.items()}


def answered(backend, store, video, frames, seconds, samples, dtype=torch.float32):
    """Windows of mouse 1 from a store that was built by hand."""
    finder = Finder(store.index, np.zeros((9, len(store.index.keys)), np.int64), store.device)
    ones = np.ones(len(frames), np.int64)
    out = empty_windows(store, len(frames), samples, dtype=dtype)
    request = Request([video * ones, ones, ones, np.array(frames)], seconds, samples)
    lookup_module._BACKENDS[backend](store, finder, request, out)
    return out


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    first = ramp(10, mouse1_sex="male", mouse2_sex="female", arena_shape="round")
    second = ramp(30, (1, 3), lab_id="other", behaviors_labeled=["mouse1,mouse4,sniff"])
    return write_dataset(tmp_path_factory.mktemp("ramps"), [second, first])


@pytest.fixture
def lookup(videos):
    return FeaturesLookup(videos, NOSE, AugmentationsConfig(), "cpu", seed=0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("device", "backend"), PATHS)
@pytest.mark.parametrize(("case", "seconds", "samples"), [("a", 3.0, 25), ("b", 0.7, 8)])
def test_matches_the_expected_windows(shared, device, backend, case, seconds, samples):
    root = shared / "expected" / "lookup"
    expected = np.load(root / "windows.npz")
    features = FeaturesConfig(window_len_seconds=seconds, frames_in_window=samples)
    lookup = FeaturesLookup(
        load_dataset(root), features, AugmentationsConfig(), device, backend=backend
    )
    batch = lookup.preprocess_batch({name: torch.tensor(expected[name]) for name in ask()}, False)
    for key in WINDOW_KEYS:
        assert batch[key].dtype == torch.float32
        tolerance = 0.001 if key.endswith("mask") else 0.01
        assert_allclose(batch[key].cpu(), expected[f"{case}/{key}"], rtol=0, atol=tolerance)


def interpolated(column, times):
    """Values and masks of one coordinate at `times`, by numpy alone."""
    frames, missing = np.arange(len(column)), np.isnan(column)
    values = 0 * times if missing.all() else np.interp(times, frames[~missing], column[~missing])
    return values, np.interp(times, frames, missing)


@pytest.mark.parametrize(
    ("device", "backends"),
    [
        pytest.param("cpu", BACKENDS, id="-".join(BACKENDS)),
        pytest.param("cuda", ["torch", "triton"], marks=pytest.mark.gpu),
    ],
)
@given(
    seed=st.integers(0, 2**32),
    lengths=st.lists(st.sampled_from([1, 2, 7, 60]), min_size=1, max_size=3),
    parts=st.sampled_from([1, 2, 5, 11, 15, 16, 17, 32, 35]),
    dropped=st.sampled_from([0, 0.3, 0.95]),
    seconds=st.floats(0, 5),
    samples=st.integers(1, 12),
    size=st.sampled_from([0, 1, 6]),
)
def test_all_paths_agree_with_numpy(
    device, backends, seed, lengths, parts, dropped, seconds, samples, size
):
    rng, names = np.random.default_rng(seed), tuple(f"p{k}" for k in range(parts))
    recordings = []
    for frames in lengths:
        xy = rng.uniform(-2000, 2000, (frames, 2, parts, 2)).astype(np.float32)
        xy[rng.random(xy.shape) < dropped] = np.nan
        row = {"lab_id": "lab", "video_id": int(rng.integers(2**50))}
        row["frames_per_second"] = rng.choice([10, 29.97, 120, rng.uniform(1, 240)])
        recordings.append(Recording(row, Tracks(xy, (2, 5), names)))
    order = rng.permutation(parts)
    features = FeaturesConfig(
        bodyparts=[names[k] for k in order], window_len_seconds=seconds, frames_in_window=samples
    )
    with tempfile.TemporaryDirectory() as root:
        lookup = FeaturesLookup(write_dataset(root, recordings), features, None, device)
    chosen = [recordings[k] for k in rng.integers(len(lengths), size=size)]
    slots, frames = rng.integers(2, size=(2, size)), rng.uniform(-10, 70, size)
    asked = {"video_id": [r.row["video_id"] for r in chosen], "frame": frames}
    asked["agent"], asked["target"] = np.array([2, 5])[slots]
    reach = np.linspace(-seconds / 2, seconds / 2, samples) if samples > 1 else np.zeros(1)

    wanted = {key: np.empty((size, samples, parts)) for key in WINDOW_KEYS}
    times = np.empty((size, samples))
    for b, recording in enumerate(chosen):
        xy = recording.tracks.xy
        times[b] = (frames[b] + reach * recording.row["frames_per_second"]).clip(0, len(xy) - 1)
        for who, axis, k in itertools.product(range(2), range(2), range(parts)):
            key = f"{('agent', 'target')[who]}_{'xy'[axis]}"
            both = interpolated(xy[:, slots[who, b], order[k], axis], times[b])
            wanted[key][b, :, k], wanted[f"{key}_mask"][b, :, k] = both
    half = [torch.float16, torch.bfloat16][seed % 2]
    for backend, dtype in itertools.product(backends, [torch.float32, half]):
        lookup.backend = backend
        batch = lookup.preprocess_batch(dict(asked), True, dtype=dtype)
        assert_allclose(batch["frame_times"].cpu(), times, rtol=0, atol=1e-9)
        assert batch["lab_id_idx"].shape == (size,)
        step = torch.finfo(dtype).eps if dtype == half else 0
        for key, values in wanted.items():
            assert batch[key].dtype == dtype
            slack = 1e-6 if "mask" in key else 2e-3
            assert_allclose(batch[key].float().cpu(), values, rtol=step, atol=slack)


@pytest.mark.parametrize("parts", [1, 3, 11, 16, 18])
@pytest.mark.parametrize(("size", "samples"), [(701, 25), (1, 17_001), (13_001, 1)])
@pytest.mark.parametrize(("pool", "guard"), [(False, 32), (True, 32), (False, 3)])
def test_threads_fill_all_of_the_output_and_nothing_else(
    set_threads, monkeypatch, pool, guard, parts, size, samples
):
    set_threads(3)
    if pool:
        monkeypatch.setattr(kernel, "_parallel_for", lambda: None)
    rng = np.random.default_rng(0)
    rows = rng.uniform(1, 999, (204, row_width(parts))).astype(np.float32).view(np.int32)
    index = TrackIndex([Extent(1, (1, 2), 100, 29.97)])
    store = TrackStore(torch.from_numpy(rows), index, [str(k) for k in range(parts)])
    centres, seconds = rng.uniform(0, 100, size), rng.uniform(1, 3, size)
    queries = Queries(rng.integers(2, size=(2, size)), centres, seconds, window_steps(samples))
    sample_torch(store, queries, wanted := empty_windows(store, size, samples))
    guarded = {
        k: torch.full((v.numel() + 2 * guard,), -7, dtype=v.dtype) for k, v in wanted.items()
    }
    found = {key: guarded[key][guard:-guard].view_as(value) for key, value in wanted.items()}
    sample_numba(store, queries, found)
    for key, value in guarded.items():
        assert (found[key] - wanted[key]).abs().max() < 1e-3
        assert (value[:guard] == -7).all()
        assert (value[-guard:] == -7).all()


@pytest.mark.parametrize(("device", "backend"), PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_frame_twenty_million_is_exact(device, backend, dtype):
    frames, centre = 20_000_100, 20_000_001
    rows = np.zeros((frames + 4, row_width(1)), np.int32)  # pages never touched take no memory
    rows.view(np.float32)[centre - 50 : centre + 50, 0] = 1000 + 7 * np.arange(-50, 50)
    index = TrackIndex([Extent(1, (1,), frames, 29.97)])
    store = TrackStore(torch.from_numpy(rows).to(device), index, ["a"])
    shifts = np.array([0, 0.37])
    out = answered(backend, store, 1, centre + shifts, 3, 25, dtype)
    reach = shifts[:, None] + np.linspace(-1.5, 1.5, 25) * 29.97
    assert_allclose(out["frame_times"].cpu() - centre, reach, rtol=0, atol=1e-6)
    slack = 1e-3 if dtype == torch.float32 else 0.501
    assert_allclose(out["agent_x"][..., 0].cpu(), 1000 + 7 * reach, rtol=0, atol=slack)


@pytest.mark.parametrize("backend", [pytest.param(b, marks=pytest.mark.slow) for b in BACKENDS])
def test_rows_beyond_two_to_the_31_words_are_reached(tmp_path, backend):
    far = 2**31 // row_width(1) + 8
    rows = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=(far + 14, row_width(1)))
    rows[far : far + 10].view(np.float32)[:, 0] = 10 * np.arange(10)
    index = TrackIndex([Extent(1, (1,), far, 2.0), Extent(2, (1,), 10, 2.0)])
    # The interpreter writes back all of a tensor's storage, but follows pointers past its end.
    store = TrackStore(torch.from_numpy(rows[:1] if backend == "triton" else rows), index, ["a"])
    out = answered(backend, store, 2, [4.5], 1, 3)
    assert out["target_x"].flatten().tolist() == [35, 45, 55]


@pytest.mark.parametrize("backend", BACKENDS)
def test_half_precision_is_reused_only_as_itself(lookup, backend):
    lookup.backend = backend
    full = lookup.preprocess_batch(ask(), False)
    half = lookup.preprocess_batch(ask(frame=50), False, out=full, dtype=torch.float16)
    again = lookup.preprocess_batch(ask(frame=70), False, out=half, dtype=torch.float16)
    assert again["agent_x"] is half["agent_x"]
    assert (full["agent_x"][0, 2], again["agent_x"][0, 2]) == (100, 70)
    with pytest.raises(DataError, match=r"Choose from: torch\.float32"):
        lookup.preprocess_batch(ask(), False, dtype=torch.int16)


def broken_build(*_):
    raise OSError("no compiler")


def swapped_roles(store, finder, request, out):
    video, agent, target, frame = request.columns
    return answer_torch(store, finder, request._replace(columns=[video, target, agent, frame]), out)


def wrong_codes(*given):
    return answer_torch(*given)[::-1]


def silent(store, finder, request, out):
    codes = answer_torch(store, finder, request, out)
    finder.fault.take(wait=True)
    return codes


def idle(store, finder, request, out):
    return answer_torch(store, finder, request, copy.deepcopy(out))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (broken_build, "no compiler"),
        (swapped_roles, "on agent_"),
        (wrong_codes, "_idx"),
        (silent, "whether the ids"),
        (idle, "on agent_x"),
    ],
)
def test_a_faulty_gpu_kernel_gives_way_to_torch(lookup, monkeypatch, kernel, message):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(lookup_module._BACKENDS, "triton", kernel)
    lookup.backend = "triton"
    with pytest.warns(RuntimeWarning, match=message):
        batch = lookup.preprocess_batch(ask(), False)
    assert lookup.backend == "torch"
    assert [batch[key][0, 2] for key in ("agent_x", "agent_y", "target_y")] == [100, 1, 2]


def test_a_gpu_kernel_is_checked_once_for_each_kind_of_batch(lookup, monkeypatch):
    sizes = []

    def kernel(store, finder, request, out):
        sizes.append(len(out["agent_x"]))
        return answer_torch(store, finder, request, out)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setitem(lookup_module._BACKENDS, "triton", kernel)
    lookup.backend = "triton"
    for size, dtype in [(1, torch.float32), (2, torch.float32), (3, torch.float16)]:
        lookup.preprocess_batch(ask(size), False, dtype=dtype)
    lookup.feats_config.frames_in_window = 7  # as prediction has another for each video
    lookup.preprocess_batch(ask(4), False)
    assert sizes == [33, 33, 1, 2, 33, 33, 3, 4]


@pytest.mark.parametrize(("device", "backend"), PATHS)
@given(seed=st.integers(0, 2**32), videos=st.integers(1, 40), size=st.sampled_from([1, 7, 30]))
def test_ids_find_what_a_dict_finds(device, backend, seed, videos, size):
    rng = np.random.default_rng(seed)
    ids = rng.choice(2**62, videos, replace=False).tolist()
    index = TrackIndex(
        [Extent(k, tuple(sorted({*rng.integers(9, size=3).tolist()})), 5, 1.0) for k in ids]
    )
    numbers = {key: number for number, key in enumerate(index.keys)}
    asked = np.array([[k, *rng.choice(index.extent(k).mice, 2)] for k in rng.choice(ids, size)])
    asked[rng.integers(size), rng.integers(3)] += seed % 3 - 1
    wanted = np.array([[numbers.get((k, mouse), -1) for mouse in mice] for k, *mice in asked])
    wanted[(wanted < 0).any(1)] = -1
    with pytest.raises(DataError) if (wanted < 0).any() else contextlib.nullcontext():
        if backend == "numba":
            assert_array_equal(index.find(asked[:, 0], asked.T[1:]).T, wanted)
        else:
            codes = np.tile(np.arange(len(index.keys)) + 1, (9, 1))  # each track's number, plus 1
            rows = torch.zeros(5 * len(index.keys) + 4, row_width(1), dtype=torch.int32)
            store = TrackStore(rows.to(device), index, ["a"])
            finder = Finder(index, codes, store.device)
            columns = *torch.tensor(asked.T.copy()).to(device), torch.ones(size).double().to(device)
            given = store, finder, Request(list(columns), 1, 2), empty_windows(store, size, 2)
            found = lookup_module._BACKENDS[backend](*given)
            assert_array_equal(torch.stack([found[0], found[-1]], 1).cpu() - 1, wanted)
            finder.check(wait=True)


@pytest.fixture(
    params=[("cpu", name) for name in BACKENDS[1:]]
    + [pytest.param(p.values, marks=p.marks) for p in ON_GPU],
    ids="-".join,
)
def resident(request, videos, monkeypatch):
    """A lookup that leaves ids on its device. On the CPU, tensors stand for ids on a GPU."""
    device, backend = request.param
    if device == "cpu":
        monkeypatch.setattr(requests, "_stays", lambda values, device: True)
    return FeaturesLookup(videos, NOSE, None, device, backend=backend)


@pytest.mark.parametrize("role", ["agent", "target"])
def test_a_device_id_gives_its_own_track_or_nan(resident, role):
    known = {10: [1, 2], 30: [1, 3, 4]}
    pairs = list(itertools.product([-1, 0, 10, 11, 30, 31, 2**32 + 10], range(-1, 7)))
    video, mouse = torch.tensor(pairs, device=resident.device).T
    asked = ask(len(pairs), target=1) | {"video_id": video, role: mouse}
    batch = resident.preprocess_batch(dict(asked), False)
    good = torch.tensor([m in known.get(v, []) for v, m in pairs])
    with pytest.raises(DataError, match=r"has no (video|mouse) .*earlier batch"):
        resident.check_ids()
    on_host = resident.preprocess_batch({k: v.cpu()[good].numpy() for k, v in asked.items()}, False)
    for key in on_host.keys() - asked.keys():
        assert torch.equal(batch[key].cpu()[good], on_host[key].cpu())
        bad = batch[key].cpu()[~good]
        assert (bad == 0).all() if key.endswith("_idx") else bad.isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": 3}, "10 has no mouse 3"),
        ({"frame": np.inf}, "finite"),
        ({"frame": np.nan}, "finite"),
    ],
)
def test_a_bad_device_batch_is_named_once_by_a_later_call(resident, change, message):
    asked = {name: value.to(resident.device) for name, value in ask(**change).items()}
    batch = resident.preprocess_batch(dict(asked), False)
    assert batch["agent_x"].isnan().all()
    for column in asked.values():
        column.zero_()  # as a loader that reuses its buffers would
    with pytest.raises(DataError, match=message):
        resident.preprocess_batch(ask(), False)
    empty = {name: value[:0] for name, value in asked.items()}
    assert resident.preprocess_batch(empty, False)["agent_x"].shape == (0, 5, 1)
    pickle.loads(pickle.dumps(resident)).check_ids()
    resident.check_ids()


def test_device_ids_are_never_read_before_they_arrive(videos):
    """Reading a `meta` tensor raises, as reading a GPU's would wait."""
    lookup = FeaturesLookup(videos, NOSE, AugmentationsConfig(), "meta")
    for moved in (["frame"], ["agent"], list(ask())):
        batch = ask(3) | {name: ask(3)[name].to("meta") for name in moved}
        assert lookup.preprocess_batch(batch, True)["agent_x"].shape == (3, 5, 1)
    with pytest.raises(NotImplementedError):
        lookup.check_ids()


@pytest.mark.gpu
def test_a_cuda_graph_replays_new_ids_and_reports_wrong_ones(videos):
    lookup = FeaturesLookup(videos, NOSE, None, "cuda", backend="triton")
    asked = {name: value.cuda() for name, value in ask(3).items()}
    lookup.preprocess_batch(dict(asked), False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        batch = lookup.preprocess_batch(dict(asked), False)
        with pytest.raises(DataError, match="A CUDA graph would replay"):
            lookup.preprocess_batch(ask(3), False)
    asked["frame"].fill_(50)
    asked["target"][1] = 3
    graph.replay()
    assert_array_equal(batch["agent_x"][:, 2, 0].cpu(), [50, np.nan, 50])
    with pytest.raises(DataError, match="10 has no mouse 3"):
        lookup.check_ids()


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(["none", "slice", "numpy"]))))
def test_nothing_that_is_still_held_is_overwritten(videos, calls):
    lookup, held = FeaturesLookup(videos, NOSE, None, "cpu"), []
    for k, (size, keep) in enumerate(calls[:40]):
        asked = {name: value.expand(size) for name, value in ask(frame=50 + k).items()}
        x = lookup.preprocess_batch(asked, False)["agent_x"][:, 2]
        if keep != "none":
            held.append((50 + k, x if keep == "slice" else x.numpy()))
        del x, asked
    assert all((x == frame).all() for frame, x in held)


@pytest.mark.parametrize(("device", "backend"), PATHS)
def test_a_batch_can_be_saved_and_its_fields_changed_one_by_one(videos, device, backend):
    batch = FeaturesLookup(videos, NOSE, None, device, backend=backend).preprocess_batch(
        ask(3), False
    )
    torch.save(batch, io.BytesIO())
    loss = ((weight := torch.ones(1, device=device, requires_grad=True)) * batch["agent_y"]).sum()
    batch["agent_x"] -= 1
    loss.backward()
    assert weight.grad == 15


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("side", ["cpu", "cuda"])
def test_a_gpu_is_not_waited_for(videos, backend, side):
    lookup = FeaturesLookup(videos, NOSE, AugmentationsConfig(), "cuda", backend=backend)
    asked = {name: value.to(side) for name, value in ask(9).items()}
    lookup.preprocess_batch(dict(asked), True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        lookup.preprocess_batch(dict(asked), True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_results_join_the_batch_that_was_given(lookup):
    batch = ask() | {"label": "kept"}
    assert lookup.preprocess_batch(batch, False) is batch
    mouse = ["strain", "color", "sex", "age", "condition"]
    codes = ["lab_id", "arena_shape", "arena_type", "tracking_method"]
    codes += [f"{who}_{field}" for who in ("agent", "target") for field in mouse]
    added = {*WINDOW_KEYS, "frame_times", *(f"{name}_idx" for name in codes)}
    assert set(batch) == {*ask(), "label"} | added
    assert batch["frame_times"].dtype == torch.float64


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("frame", "x"), [(-1e300, 0), (1e300, 199), (2**62, 199), (-(2**62), 0)])
def test_frames_far_outside_are_clamped(lookup, backend, frame, x):
    lookup.backend = backend
    batch = lookup.preprocess_batch(ask() | {"frame": [frame]}, True)
    assert (batch["agent_x"] == x).all()


@pytest.mark.parametrize("role", ["agent", "target"])
def test_an_id_gives_its_own_track_or_an_error(lookup, role):
    known = {10: [1, 2], 30: [1, 3, 4]}
    for video, mouse in itertools.product([-1, 0, 10, 11, 30, 31, 2**32 + 10], range(-1, 7)):
        asked = ask(video_id=video, **{"agent": 1, "target": 1, role: mouse})
        if mouse in known.get(video, []):
            y = lookup.preprocess_batch(asked, False)[f"{role}_y"]
            assert (y == (0 if mouse == 4 else mouse)).all()
        else:
            message = f"{video} has no mouse {mouse}\\." if video in known else f"no video {video}"
            with pytest.raises(DataError, match=message):
                lookup.preprocess_batch(asked, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": [np.nan]}, "finite"),
        ({"frame": [np.inf]}, "finite"),
        ({"frame": ["7"]}, "finite"),
        ({"frame": [1, 2]}, "1, 1, 1, 2 values"),
        ({"frame": 3}, r"shape \[\]"),
        ({"agent": [[1]]}, r"shape \[1, 1\]"),
        ({"agent": ["mouse1"]}, "integer ids"),
        ({"agent": [True]}, "integer ids"),
        ({"video_id": torch.tensor([10.0])}, "integer ids"),
        ({"target": None}, "no 'target'"),
    ],
)
def test_a_bad_batch_is_refused_and_left_alone(lookup, change, message):
    batch = {name: value for name, value in (ask() | change).items() if value is not None}
    before = set(batch)
    with pytest.raises(DataError, match=message):
        lookup.preprocess_batch(batch, False)
    assert set(batch) == before


def test_columns_may_be_strided_narrow_or_from_pandas(lookup):
    table = torch.tensor([[10, 1, 2, 50], [30, 3, 1, 60]], dtype=torch.int32)
    frame = pd.DataFrame(table.numpy(), columns=list(ask()), index=[7, 3])
    for batch in (dict(zip(ask(), table.T, strict=True)), dict(frame.items())):
        lookup.preprocess_batch(batch, False)
        assert batch["agent_x"][:, 2, 0].tolist() == [50, 60]
        assert batch["agent_y"][:, 2, 0].tolist() == [1, 3]


def test_a_mouse_that_is_only_labelled_is_all_missing(lookup):
    assert (lookup.mice(30), lookup.n_frames(30)) == ([1, 3, 4], 200)
    batch = lookup.preprocess_batch(ask(video_id=30, target=4), False)
    assert batch["target_x_mask"].all()
    assert batch["target_y_mask"].all()
    assert not batch["target_x"].any()
    assert not batch["agent_x_mask"].any()


def test_a_track_is_a_copy(lookup):
    xy, missing = lookup.track(30, 3)
    assert (xy.shape, missing.shape, missing.dtype) == ((200, 1, 2), (200, 1, 2), torch.bool)
    xy.zero_()
    assert lookup.track(30, 3)[0][9, 0].tolist() == [9, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_stretch_has_its_range_and_rate_and_is_shared(lookup, backend):
    lookup.backend = backend
    batch = lookup.preprocess_batch(ask(4000), True)
    factor = (batch["frame_times"][:, -1] - batch["frame_times"][:, 0]).numpy() / 20
    changed = factor[factor != 1]
    assert len(changed) / 4000 == pytest.approx(0.7, abs=0.03)
    assert_allclose(np.quantile(changed, [0, 0.25, 0.5, 1]), [0.8, 0.9, 1, 1.2], atol=0.015)
    assert (batch["frame_times"][:, 2] == 100).all()
    assert_array_equal(batch["agent_x"], batch["target_x"])
    assert_allclose(batch["agent_x"][..., 0], batch["frame_times"], atol=1e-4)


def test_stretch_follows_only_its_own_generator(videos, lookup):
    def times(lookup, is_train=True):
        return lookup.preprocess_batch(ask(20), is_train)["frame_times"].tolist()

    state, plain = torch.get_rng_state(), [[90, 95, 100, 105, 110]] * 20
    assert times(lookup, False) == plain
    first = times(lookup)
    assert plain != first != times(lookup)
    assert times(FeaturesLookup(videos, NOSE, AugmentationsConfig(), "cpu", seed=0)) == first
    lookup.generator.manual_seed(0)
    assert times(lookup) == first
    assert torch.equal(state, torch.get_rng_state())
    off = AugmentationsConfig(time_stretch_config=None)
    lookup.reset_configs(SimpleNamespace(features_config=NOSE, aug=off))
    assert times(lookup) == plain


def test_codes_keep_their_meaning_on_other_videos(videos, lookup):
    batch = lookup.preprocess_batch(ask(agent=2, target=1), False)
    names = ["lab_id", "arena_shape", "arena_type", "agent_sex", "target_sex"]
    assert [batch[f"{name}_idx"].item() for name in names] == [1, 1, 0, 1, 2]
    saved = json.dumps(Vocabularies.learn([{"lab_id": "a"}, {"lab_id": "other"}]).to_dict())
    other = FeaturesLookup(
        videos, NOSE, None, "cpu", vocabularies=Vocabularies.from_dict(json.loads(saved))
    )
    batch = other.preprocess_batch(ask(2, target=1) | {"video_id": [10, 30]}, False)
    assert batch["lab_id_idx"].tolist() == [0, 2]
    assert batch["agent_sex_idx"].tolist() == [0, 0]


@pytest.mark.parametrize(
    "values", [[], {"sex": "male"}, {"sex": ["a", "a"]}, {"sex": [[]]}, {"sex": [""]}, {"x": []}]
)
def test_damaged_vocabularies_are_refused(values):
    with pytest.raises(DataError):
        Vocabularies.from_dict(values)


def test_reset_configs_reads_nothing_and_refuses_other_parts(tmp_path):
    videos = write_dataset(tmp_path, [ramp(10)])
    features = FeaturesConfig(bodyparts=["nose", "tail"])
    lookup = FeaturesLookup(videos, features, None, "cpu")
    videos[0].tracking_path.unlink()
    features.frames_in_window = 3
    assert lookup.preprocess_batch(ask(), False)["agent_x"].shape == (1, 25, 2)
    lookup.reset_configs(SimpleNamespace(features_config=features, aug=None))
    for parts in (["nose"], ["tail", "nose"]):
        with pytest.raises(DataError, match="Make a new lookup"):
            lookup.reset_configs(
                SimpleNamespace(features_config=FeaturesConfig(bodyparts=parts), aug=None)
            )
    x = lookup.preprocess_batch(ask(), False)["agent_x"]
    assert x[0].tolist() == [[85, 0], [100, 0], [115, 0]]


def test_rows_with_a_root_serve_as_videos(videos):
    for rows in (videos.table, videos.table.to_dict("records"), list(videos.table.itertuples())):
        assert FeaturesLookup(rows, NOSE, None, "cpu", root=videos.root).mice(10) == [1, 2]
    with pytest.raises(DataError, match="No videos"):
        FeaturesLookup(videos[:0], NOSE, None, "cpu")


def handwritten(root, **columns):
    (folder := root / "train_tracking" / "lab").mkdir(parents=True)
    points = {"video_frame": [4, 0], "mouse_id": 1, "bodypart": "nose", "x": [8.0, 0], "y": 0.0}
    pd.DataFrame(points | columns).to_parquet(folder / "1.parquet")
    (root / "train.csv").write_text("lab_id,video_id,frames_per_second\nlab,1,10\n")
    return load_dataset(root)


@pytest.mark.parametrize(
    "columns",
    [{}, {"video_frame": [4.0, 0.0]}, {"mouse_id": 1.0}, {"mouse_id": 512}, {"mouse_id": 0}],
)
def test_any_file_that_the_reader_takes_is_stored(tmp_path, columns):
    lookup = FeaturesLookup(handwritten(tmp_path, **columns), NOSE, None, "cpu")
    assert lookup.track(1, columns.get("mouse_id", 1))[0][:, 0, 0].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    "columns",
    [
        {"video_frame": [-1, 0]},
        {"video_frame": [2**40, 0]},
        {"mouse_id": [1, None]},
        {"mouse_id": "left"},
        {"x": [np.inf, 0]},
    ],
)
def test_a_bad_file_is_named(tmp_path, columns):
    with pytest.raises(DataError, match=r"1\.parquet"):
        FeaturesLookup(handwritten(tmp_path, **columns), NOSE, None, "cpu")


def test_parts_that_no_video_has_get_a_warning(videos):
    with pytest.warns(DataWarning, match="Choose body parts from: nose"):
        FeaturesLookup(videos, FeaturesConfig(bodyparts=["snout"]), None, "cpu")


def test_memory_and_progress_are_reported(videos, capsys):
    lookup = FeaturesLookup(videos, FeaturesConfig(), None, "cpu", progress=True)
    assert lookup.nbytes == pytest.approx(5 * 200 * 96, rel=0.01)
    assert "0.10 MB" in repr(lookup)
    printed = capsys.readouterr()
    assert "Loading tracks" in printed.err
    assert not printed.out


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_a_batch_given_as_out_is_overwritten(lookup, backend):
    lookup.backend = backend
    first = lookup.preprocess_batch(ask(3), False)
    lookup.preprocess_batch(ask(3, frame=50), False)
    shorter = lookup.preprocess_batch(ask(2, frame=50), False, out=first)
    assert (len(shorter["agent_x"]), first["agent_x"][0, 2].item()) == (2, 100)
    loss = (torch.ones(1, requires_grad=True) * first["agent_x"]).sum()
    again = lookup.preprocess_batch(ask(3, frame=70), False, out=first)
    assert again["agent_x"] is first["agent_x"]
    assert again["agent_x"][0, 2] == again["frame_times"][0, 2] == 70
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda old: old["agent_y"].half(),
        lambda old: old["agent_y"][:1].expand(3, -1, -1),
        lambda old: old["agent_y"].requires_grad_(),
        lambda old: old["target_y"],
        lambda old: None,
    ],
)
def test_an_out_that_does_not_fit_is_not_used(lookup, change):
    old = lookup.preprocess_batch(ask(3), False)
    old["agent_y"] = change(old)
    new = lookup.preprocess_batch(ask(3, frame=50), False, out=old)
    assert [new[key][2, 2].item() for key in ("agent_x", "agent_y", "target_y")] == [50, 1, 2]
    assert old["agent_x"][2, 2] == 100


@pytest.mark.parametrize("backend", BACKENDS)
def test_inference_mode_comes_and_goes(videos, backend):
    with torch.inference_mode():
        lookup = FeaturesLookup(videos, NOSE, None, "cpu", backend=backend)
        inside = lookup.preprocess_batch(ask(), False)
    outside = lookup.preprocess_batch(ask(frame=50), False, out=inside)
    assert not outside["agent_x"].is_inference()
    assert (inside["agent_x"][0, 2], outside["agent_x"][0, 2]) == (100, 50)


def test_the_torch_path_keeps_to_its_device(videos):
    """`meta` stands in for a GPU: it has no values, but refuses tensors from the CPU."""
    lookup = FeaturesLookup(videos, NOSE, AugmentationsConfig(), "meta")
    batch = lookup.preprocess_batch(ask(3), True)
    assert {value.device.type for key, value in batch.items() if key not in ask()} == {"meta"}
    for backend in ("numba", "triton"):
        with pytest.raises(DataError, match="cannot run on meta"):
            lookup.backend = backend


def test_callers_on_several_threads_get_their_own_windows(lookup, set_threads):
    set_threads(2)

    def centres(frame):
        return lookup.preprocess_batch(ask(4000, frame=frame), False)["agent_x"][:, 2].unique()

    with ThreadPoolExecutor(3) as pool:
        assert [x.item() for x in pool.map(centres, range(12))] == list(range(12))


def test_copies_carry_on_alike(lookup):
    copies = [lookup, copy.deepcopy(lookup), pickle.loads(pickle.dumps(lookup))]
    first, *others = (each.preprocess_batch(ask(9), True) for each in copies)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_batch_and_its_out_must_be_dicts(lookup):
    for batch, out in [(pd.DataFrame(ask()), None), ([1], None), (ask(), torch.ones(1))]:
        with pytest.raises(DataError, match="must be a dict"):
            lookup.preprocess_batch(batch, False, out=out)


@pytest.mark.parametrize("rank", [0, 1])
def test_only_rank_zero_shows_progress_unasked(videos, lookup, monkeypatch, capsys, rank):
    monkeypatch.setattr(lookup_module, "get_rank", lambda: rank)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    FeaturesLookup(videos, lookup.feats_config, None, "cpu")
    assert ("Loading tracks" in capsys.readouterr().err) == (rank == 0)


def test_the_public_tables_describe_the_batches_and_cannot_change_them(videos, lookup):
    before = lookup.preprocess_batch(ask(), False)
    for each in (lookup, pickle.loads(pickle.dumps(lookup))):
        for table in (each.offset_arr, each.length_arr, each.fps_arr):
            table.zero_()
        each.video_categorical[10].clear()
        each.mouse_categorical[10, 2].clear()
        for name in ("track_lookup", "video_categorical", "mouse_categorical"):
            with pytest.raises(TypeError):
                getattr(each, name)[10] = 0
        for name in ("K", "float_dtype", "track_lookup", "offset_arr", "fps_arr"):
            with pytest.raises(AttributeError):
                setattr(each, name, 0)
        torch.testing.assert_close(each.preprocess_batch(ask(), False), before)
        assert set(each.track_lookup) == {(10, 1), (10, 2), (30, 1), (30, 3), (30, 4)}
        assert each.offset_arr.tolist() == [0, 200, 400, 600, 800]
        for (video_id, mouse), number in each.track_lookup.items():
            assert (each.length_arr[number], each.fps_arr[number]) == (200, 10)
            batch = each.preprocess_batch(ask(video_id=video_id, target=mouse), False)
            codes = each.video_categorical[video_id] | {
                f"target_{field}": code
                for field, code in each.mouse_categorical[video_id, mouse].items()
            }
            assert len(codes) == 9
            assert codes == {name: batch[f"{name}_idx"].item() for name in codes}


def test_meta_is_another_name_for_videos(videos, lookup):
    options = {"feats_config": NOSE, "aug_config": None, "device": "cpu", "root": videos.root}
    rows = pd.read_csv(videos.root / "train.csv")
    for given_as in ({"meta": rows}, {"meta": rows.to_dict("records")}, {"videos": rows}):
        assert FeaturesLookup(**given_as, **options).track_lookup == lookup.track_lookup
    for wrong in ({}, {"meta": rows, "videos": rows}):
        with pytest.raises(TypeError, match="meta"):
            FeaturesLookup(**wrong, **options)
