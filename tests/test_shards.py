"""The shard loader, against shards made by tarfile and webdataset. Also a torchrun script."""

import gzip
import io
import itertools
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import tarfile
import threading
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset as wds
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from mouse_feats.batching import kp_decoder, load_asset, vertices_decoder
from mouse_feats.batching.decoders import _decode_file
from mouse_feats.batching.shard_reader import read_shard
from mouse_feats.batching.shard_stream import _deal
from mouse_feats.batching.shard_writer import write_shards
from mouse_feats.batching.shards import shard_loader
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.training import process_group


def write_tar(path, members, **options):
    with tarfile.open(path, "w", **options) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def numbered(folder, sizes, broken=()):
    "Shards of the given sizes, with no index; sample n has the field `cls` n."
    folder.mkdir(exist_ok=True)
    numbers = itertools.count()
    for shard, size in enumerate(sizes):
        members = {
            f"{n}.cls": b"?" if n in broken else b"%d" % n for n in itertools.islice(numbers, size)
        }
        write_tar(folder / f"part-{shard}.tar", members)
    return folder


def epoch(loader):
    return [batch["cls"].tolist() for batch in loader]


def flat(lists):
    return list(itertools.chain(*lists))


def encoded(array, kind="npy"):
    file = io.BytesIO()
    np.save(file, array) if kind == "npy" else Image.fromarray(array).save(file, kind)
    return file.getvalue()


def note_worker(batch):
    return batch | {"pid": os.getpid(), "draw": (torch.rand(1).item(), np.random.rand())}  # noqa: NPY002


def run_rank(folder, context):
    seen = {}
    for name, persistent in (("uneven", False), ("single", True)):
        loader = shard_loader(
            folder / name,
            8,
            num_workers=2,
            transform=note_worker,
            persistent_workers=persistent,
            multiprocessing_context=context,
        )
        seen[name] = []
        for _ in range(2):
            batches = []
            for batch in loader:
                dist.all_reduce(torch.ones(1))  # as DDP does: a rank with an extra step would hang
                batches.append((batch["cls"].tolist(), batch["pid"]))
            seen[name].append(batches)
    (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_two_real_ranks_with_two_workers_each(tmp_path, monkeypatch, context):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if context not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {context} on this system")
    total = 401  # 200 and 201 a rank: 25 batches and 26, unless they are evened out
    numbered(tmp_path / "uneven", [300, 100, 1])
    write_shards(({"cls": b"%d" % n} for n in range(total)), tmp_path / "single")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch += ["--local-addr", "127.0.0.1"]
    subprocess.run([*launch, __file__, tmp_path, context], check=True, timeout=400)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for name in ("uneven", "single"):
        orders = []
        for first, second in zip(ranks[0][name], ranks[1][name], strict=True):
            assert len(first) == len(second) == 26
            assert len({pid for _, pid in first + second}) == 4
            orders.append(flat(numbers for numbers, _ in first + second))
            assert sorted(orders[-1]) == list(range(total))
            assert np.mean(np.abs(np.diff(orders[-1])) == 1) < 0.06  # chance is about 0.02
        assert np.mean(np.equal(*orders)) < 0.05


@settings(max_examples=500)
@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 6))
def test_ranks_get_equally_many_batches_and_every_sample(total, size, world):
    dealt = [_deal(total, size, rank, world, True, True) for rank in range(world)]
    steps = -(-total // (size * world))
    for span, sizes in dealt:
        assert len(sizes) == steps
        assert sum(sizes) == len(span)
        assert all(1 <= each <= size for each in sizes)
    samples = flat(span for span, _ in dealt)
    assert set(samples) == set(range(total))
    assert len(samples) == max(total, steps * world)  # a repeat only where a batch would be empty


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=4).filter(lambda sizes: sum(sizes) >= 12),
    st.integers(2, 4),
    st.integers(1, 3),
    st.booleans(),
)
def test_any_shards_are_shared_exactly(tmp_path_factory, sizes, size, world, partial):
    folder = numbered(tmp_path_factory.mktemp("shards"), sizes)
    options = {"world_size": world, "partial_batches": partial, "sample_shuffle": 5}
    loaders = [shard_loader(folder, size, rank=rank, **options) for rank in range(world)]
    ranks = [epoch(loader) for loader in loaders]
    assert {len(batches) for batches in ranks} == {len(loader) for loader in loaders}
    assert len({len(batches) for batches in ranks}) == 1
    seen = flat(flat(ranks))
    left = 0 if partial else sum(sizes) % (size * world)
    assert len(seen) == len(set(seen)) == sum(sizes) - left


def test_fewer_samples_than_ranks(tmp_path):
    folder = numbered(tmp_path, [1])
    with pytest.warns(DataWarning, match="repeats one"):
        assert epoch(shard_loader(folder, 4, rank=0, world_size=2)) == [[0]]
    ranks = [epoch(shard_loader(folder, 4, rank=r, world_size=2, in_step=False)) for r in (0, 1)]
    assert ranks == [[], [[0]]]
    assert epoch(shard_loader(folder, 4, num_workers=2)) == [[0]]
    with pytest.raises(DataError, match="do not fill a batch"):
        epoch(shard_loader(folder, 4, partial_batches=False))


def test_seed_and_epoch_fix_the_order_and_the_workers_draws(tmp_path):
    folder = numbered(tmp_path, [9, 9, 9])

    def make(**options):
        return shard_loader(folder, 4, num_workers=2, transform=note_worker, **options)

    def run(loader):
        return [(batch["cls"].tolist(), batch["draw"]) for batch in loader]

    before, environment = torch.get_rng_state(), dict(os.environ)
    fresh, kept = make(), make(persistent_workers=True)
    epochs = [run(fresh), run(fresh)]
    assert [run(kept), run(kept)] == epochs
    assert len({x for _, draw in flat(epochs) for x in draw}) == 2 * 2 * 7
    next(iter(kept))
    kept.set_epoch(1)
    assert run(kept) == epochs[1]
    assert epoch(make(seed=1)) != [numbers for numbers, _ in epochs[0]]
    assert flat(epoch(shard_loader(folder, 4, shuffle=False))) == list(range(27))
    assert torch.equal(before, torch.get_rng_state())
    assert environment == dict(os.environ)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("total", [1, 10])
def test_endless_is_even_and_stops_on_break(tmp_path, workers, total):
    loader = shard_loader(numbered(tmp_path, [total]), 4, infinite=True, num_workers=workers)
    children = set(multiprocessing.active_children())
    batches = epoch(itertools.islice(loader, 10))
    assert np.bincount(flat(batches)).tolist() == [40 // total] * total
    assert set(multiprocessing.active_children()) <= children
    assert not [thread for thread in threading.enumerate() if "prefetch" in thread.name]
    with pytest.raises(TypeError, match="no length"):
        len(loader)


@given(
    st.lists(st.text("abé_ 9", min_size=1, max_size=60), min_size=1, max_size=4, unique=True),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from([0, 1, 511, 512, 513]),
    st.booleans(),
)
def test_reader_agrees_with_webdataset(tmp_path_factory, keys, form, size, zipped):
    keys = [key for key in keys if len(key.encode()) < 90]
    members = {f"{'d' * 110}/{k}.{end}": k.encode() * size for k in keys for end in ("a", "b.c")}
    path = write_tar(tmp_path_factory.mktemp("tar") / "a.tar", members, format=form)
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    with path.open("rb") as stream:
        files = wds.tariterators.tar_file_expander([{"url": str(path), "stream": stream}])
        assert list(read_shard(path)) == list(wds.tariterators.group_by_keys(files))


@pytest.mark.parametrize("needed", [True, False])
def test_every_cut_and_every_bad_header_is_noticed(tmp_path, needed):
    path = write_tar(tmp_path / "a.tar", {f"{n}.bin": b"x" * 600 for n in range(3)})
    whole = path.read_bytes()
    damaged = [whole[:cut] for cut in range(0, 3 * 1536 + 512, 128)]
    for at in (0, 1536, 3072):
        damaged += [whole[:at] + fill + whole[at + len(fill) :] for fill in (b"Z", bytes(512))]
    damaged += [gzip.compress(whole)[:-4], whole + whole, b"text" * 500]
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"a\.tar cannot be read"):
            list(read_shard(path, lambda suffix: needed))


@pytest.mark.parametrize("harm", ["cut", "missing", "shorter", "longer"])
def test_damage_behind_an_index(tmp_path, harm):
    shards = write_shards(({"cls": b"%d" % n} for n in range(12)), tmp_path, max_samples=4)
    if harm == "cut":
        shards[1].write_bytes(shards[1].read_bytes()[:2048])
    elif harm == "missing":
        shards[1].unlink()
    else:
        write_tar(shards[1], {f"x{n}.cls": b"0" for n in range(3 if harm == "shorter" else 5)})
    for workers in (0, 2):
        with pytest.raises(DataError, match=r"^The shard \S*shard-000001\.tar"):
            epoch(shard_loader(tmp_path, 2, num_workers=workers, shuffle=False))
    with pytest.warns(DataWarning, match="1 of 3 shards"):
        loaders = [shard_loader(tmp_path, 2, on_error="skip", rank=r, world_size=2) for r in (0, 1)]
    ranks = [epoch(loader) for loader in loaders]
    assert len(ranks[0]) == len(ranks[1])
    assert len(loaders[0].skipped_shards) == 1
    assert sorted(flat(flat(ranks))) == [0, 1, 2, 3, 8, 9, 10, 11]


@pytest.mark.parametrize("workers", [0, 2])
def test_undecodable_samples_are_counted_and_ranks_stay_in_step(tmp_path, workers, monkeypatch):
    start = BaseProcess.start

    def start_from_the_main_thread(process):  # a fork from any other can deadlock
        assert threading.current_thread() is threading.main_thread()
        start(process)

    monkeypatch.setattr(BaseProcess, "start", start_from_the_main_thread)
    folder = numbered(tmp_path, [16], broken=range(5))
    with pytest.raises(DataError, match=r"part-0\.tar, sample '\d': its cls"):
        epoch(shard_loader(folder, 2, num_workers=workers))
    options = {"num_workers": workers, "on_error": "skip"}
    loader = shard_loader(folder, 2, **options)
    with pytest.warns(DataWarning, match="Skipping"):
        assert sorted(flat(epoch(loader))) == list(range(5, 16))
    assert len(loader.skipped_samples) == 5
    with pytest.warns(DataWarning, match="Skipping"):
        assert len(epoch(shard_loader(folder, 2, rank=0, world_size=2, **options))) == 4
    hopeless = numbered(tmp_path / "hopeless", [4], broken=range(4))
    with pytest.raises(DataError, match="No sample can be decoded"):
        epoch(shard_loader(hopeless, 2, infinite=True, **options))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.permutations([f"{n}.{end}" for n in range(5) for end in ("cls", "txt", "json")]),
    st.booleans(),
    st.integers(1, 2),
)
def test_files_packed_in_any_order_keep_their_sample(tmp_path_factory, names, zipped, world):
    members = {name: name[0].encode() for name in names}
    members |= {f"{n}.json": b'{"n": %d}' % n for n in range(5)}
    path = write_tar(tmp_path_factory.mktemp("any") / "shard.tar", members)
    if zipped:
        path.write_bytes(gzip.compress(path.read_bytes()))
    for sample in read_shard(path):
        assert {end: sample[end] for end in ("cls", "txt", "json")} == {
            end: members[f"{sample['__key__']}.{end}"] for end in ("cls", "txt", "json")
        }
    loaders = [shard_loader(path, 3, rank=rank, world_size=world) for rank in range(world)]
    batches = [batch for loader in loaders for batch in loader]
    assert sorted(flat(batch["cls"].tolist() for batch in batches)) == list(range(5))
    assert all(batch["__key__"] == [str(n) for n in batch["cls"].tolist()] for batch in batches)


def test_a_key_that_comes_again(tmp_path):
    def packed(*names):
        with tarfile.open(tmp_path / "shard.tar", "w") as tar:
            for name in names:
                (tmp_path / name).write_text(name[0])
                tar.add(tmp_path / name, name)
        return shard_loader(tmp_path / "shard.tar", 8, shuffle=False)

    both = ["0.cls", "0.txt", "1.cls", "1.txt"]
    assert epoch(packed(*both, *both)) == [[0, 1, 0, 1]]  # two tars joined
    with pytest.raises(DataError, match=r"0\.cls twice"):  # a label added again by `tar -u`
        epoch(packed(*both, "0.cls"))


def test_fields_decode_to_what_was_stored(tmp_path):
    rng = np.random.default_rng(0)
    image = rng.integers(0, 256, (10, 20, 3), np.uint8)
    vertices, mask = rng.integers(0, 60_000, (10, 20), np.uint16), rng.random((10, 20)) < 0.5
    points = [[5, 5, 2], [20, 5, 1], [-1, 5, 1], [np.nan, 5, 1], [5, 5, np.nan], [0, np.inf, 1]]
    sample = {
        "png": image,
        "side.jpg": image[:8, :8, 0],
        "mask.png": mask,
        "body_vertices.png": vertices,
        "vertices.npy": vertices.astype(">i4"),
        "depth.npy": np.float32([1.5, 2]),
        "keypoints.npy": np.array(points),
        "labels.json": ["rear"],
    }
    write_shards([{"__key__": "a", **sample}], tmp_path)
    (batch,) = shard_loader(tmp_path, 1, rename={"labels": "actions"}, device="cpu")
    assert (batch.pop("__key__"), batch.pop("actions")) == (["a"], [["rear"]])
    side = batch.pop("side")
    assert (side.shape, side.dtype) == ((1, 3, 8, 8), torch.uint8)
    expected = {
        "image": torch.from_numpy(image).permute(2, 0, 1),
        "mask": torch.from_numpy(mask),
        "body_vertices": torch.from_numpy(vertices).long(),
        "vertices": torch.from_numpy(vertices).long(),
        "depth": torch.tensor([1.5, 2]),
        "keypoints": torch.tensor(
            [[0.25, 0.5, 1], [1, 0.5, 0], [0, 0.5, 0], [0, 0, 0], [0.25, 0.5, 0], [0, 0, 0]]
        ),
    }
    torch.testing.assert_close({k: v[0] for k, v in batch.items()}, expected, rtol=0, atol=0)
    (batch,) = shard_loader(tmp_path, 1, fields=["image"], channels_last=True)
    assert set(batch) == {"__key__", "image"}
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)


@given(
    arrays(st.sampled_from(["?", "u1", ">i2", "<f4", ">f8"]), array_shapes(min_dims=0, min_side=0)),
    st.booleans(),
)
def test_arrays_decode_as_numpy_loads_them(array, transposed):
    data = encoded(array.T if transposed else array)
    np.testing.assert_array_equal(_decode_file("x.npy", data).numpy(), np.load(io.BytesIO(data)))
    with pytest.raises(ValueError, match=r"size|EOF"):
        _decode_file("x.npy", data[:-1])


def test_optional_unstacked_and_replaced_fields(tmp_path):
    picture = encoded(np.zeros((10, 20, 3), np.uint8), "PNG")
    members = {"a.png": picture, "a.keypoints.json": b"[[2, 5, 1]]", "a.x.npy": encoded([1])}
    members |= {"a.mask.png": picture}
    members |= {"b.png": picture, "b.keypoints.json": b"broken", "b.x.npy": encoded([1, 2])}
    path = write_tar(tmp_path / "a.tar", members)
    (better := tmp_path / "better.json").write_text('{"b": [[10, 1.25, 1]]}')
    options = {"fields": ["keypoints", "x"], "keypoints_file": better, "shuffle": False}
    (batch,) = shard_loader(path, 2, optional=["mask"], unstacked=["x"], **options)
    expected = torch.tensor([[[0.1, 0.5, 1]], [[0.5, 0.125, 1]]])
    torch.testing.assert_close(batch["keypoints"].cpu(), expected)
    assert [x.tolist() for x in batch["x"]] == [[1], [1, 2]]
    assert batch["mask"][0].shape == (10, 20)
    assert batch["mask"][1] is None
    with pytest.raises(DataError, match=r"unstacked.*0: a, 1: b"):
        list(shard_loader(path, 2, **options))
    with pytest.raises(DataError, match="sample 'b' has no field 'mask'"):
        list(shard_loader(path, 2, fields=["mask"]))
    with pytest.raises(DataError, match="'x' is taken"):
        list(shard_loader(path, 2, fields=["image", "x"], rename={"image": "x"}))


def test_nothing_is_unpickled_and_paths_are_only_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = pickle.dumps([1])
    members = {"a.pkl": stored, "a.pth": stored, "a.x.npy": encoded(np.array([{}]))}
    path = write_tar(tmp_path / "odd [1] {a,b}.tar", members)
    (batch,) = shard_loader(path, 1, fields=["pkl", "pth"])
    assert batch["pkl"] == batch["pth"] == [stored]
    with pytest.raises(DataError, match=r"x\.npy cannot be decoded"):
        list(shard_loader(path, 1))
    with pytest.raises(DataError, match="no shard at"):
        shard_loader("pipe:echo > ran", 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"keypoints": "cm"},
        {"batch_size": 0},
        {"num_workers": -1},
        {"on_error": "ignore"},
        {"rank": 2, "world_size": 2},
    ],
)
def test_bad_arguments_are_named(tmp_path, options):
    with pytest.raises(DataError, match=next(iter(options))):
        shard_loader(numbered(tmp_path, [1]), **{"batch_size": 1} | options)


@pytest.mark.parametrize("colour", [255, 60, (255, 255, 255), (200, 0, 0)])
def test_a_jpeg_mask_leaves_out_the_specks_of_compression(colour):
    mask = np.zeros((16, 24), bool)
    mask[2:10, 4:12] = True
    stored = io.BytesIO()
    pixels = np.multiply.outer(mask, colour).astype(np.uint8)
    Image.fromarray(pixels).save(stored, "JPEG", quality=90)
    assert _decode_file("mask.jpg", stored.getvalue()).tolist() == mask.tolist()


@pytest.mark.parametrize("name", ["transform", "gpu_transform"])
@pytest.mark.parametrize(("step", "cause"), [(lambda batch: None, "gave None"), ([], "must be")])
def test_a_transform_that_makes_no_batch_is_refused(tmp_path, name, step, cause):
    write_shards([{"cls": 1}], tmp_path)
    with pytest.raises(DataError, match=f"^{name} {cause}"):
        list(shard_loader(tmp_path, 1, **{name: step}))


def test_a_pattern_passes_over_the_index_and_labels_and_text_come_back(tmp_path):
    write_shards([{"cls": np.int64(-3), "txt": "Mäuse"}], tmp_path)
    (batch,) = shard_loader(tmp_path / "*", 1)
    assert (batch["cls"].tolist(), batch["txt"]) == ([-3], ["Mäuse"])


def test_a_keypoints_file_that_replaces_nothing_is_reported(tmp_path):
    write_shards([{"__key__": "a", "png": np.zeros((4, 4), np.uint8)}], tmp_path / "shards")
    (tmp_path / "points.json").write_text('{"a.png": [[1, 1, 1]]}')
    with pytest.warns(DataWarning, match="points.json replaces nothing"):
        shard_loader(
            tmp_path / "shards", 1, keypoints="pixels", keypoints_file=tmp_path / "points.json"
        )


def failing(batch):
    raise KeyError("mine")


@pytest.mark.parametrize("name", ["transform", "gpu_transform"])
@pytest.mark.parametrize("infinite", [False, True])
def test_a_transform_that_raises_leaves_no_worker(tmp_path, name, infinite):
    children = set(multiprocessing.active_children())
    options = {"num_workers": 2, "infinite": infinite, name: failing}
    with pytest.raises(KeyError, match="mine") as kept:
        list(shard_loader(numbered(tmp_path, [40]), 2, **options))
    assert kept.tb is not None
    assert set(multiprocessing.active_children()) <= children


# How a camera stores an upright picture, for each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.T,
    6: np.rot90,
    7: lambda a: a.T[::-1, ::-1],
    8: lambda a: np.rot90(a, -1),
}


def tagged(upright, orientation, kind):
    (tags := Image.Exif())[0x0112] = orientation
    picture = Image.fromarray(STORED[orientation](upright).copy())
    picture.save(file := io.BytesIO(), kind, exif=tags, quality=100)
    return file.getvalue()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
@pytest.mark.parametrize("opened", [False, True])
def test_every_orientation_comes_upright(tmp_path, orientation, kind, opened):
    mask = np.zeros((24, 16), bool)
    mask[16:, :8] = True
    grey = np.uint8(255 * mask)
    files = {kind: tagged(grey, orientation, kind), "mask.png": tagged(grey, orientation, "png")}
    files["vertices.png"] = tagged(np.uint16(mask * 999), orientation, "png")
    (path := tmp_path / f"photo.{kind}").write_bytes(files[kind])
    np.testing.assert_array_equal(load_asset(path)[0] > 128, mask)
    if opened:
        files = {k.replace("webp", "png"): Image.open(io.BytesIO(v)) for k, v in files.items()}
    sample = files | {"plain_mask.png": mask, "keypoints.json": [[4, 18, 1]]}
    write_shards([sample], tmp_path / "out")
    (batch,) = shard_loader(tmp_path / "out", 1, device="cpu")
    for got in (batch["image"][:, 0] > 128, batch["mask"], batch["plain_mask"], batch["vertices"]):
        np.testing.assert_array_equal(got[0] > 0, mask)
    (alone,) = shard_loader(tmp_path / "out", 1, fields=["keypoints"])
    assert batch["keypoints"].tolist() == alone["keypoints"].tolist() == [[[0.25, 0.75, 1]]]


@pytest.mark.parametrize("entry", ["mask.png", "body_vertices.npy"])
@pytest.mark.parametrize("opened", [False, True])
def test_labels_that_fit_only_the_sideways_picture_are_refused(tmp_path, entry, opened):
    photo = tagged(np.zeros((6, 4), np.uint8), 6, "jpeg")
    sample = {"jpg": Image.open(io.BytesIO(photo)) if opened else photo}
    sample[entry] = np.ones((4, 6), np.uint8)
    with pytest.raises(DataError, match="fits the picture as stored"):
        list(shard_loader(write_shards([sample], tmp_path), 1))


def posed(folder, points, ours, **options):
    "Two samples a shard, of a picture 64 wide and 32 high."
    picture = np.zeros((32, 64), np.uint8)
    samples = ({"png": picture, "keypoints.npy": np.array(one, float)} for one in points)
    write_shards(samples, folder, max_samples=2, **options)
    if not ours:
        (folder / "index.json").unlink()
    return folder


def points_in(path, **options):
    return flat(b["keypoints"].tolist() for b in shard_loader(path, 3, shuffle=False, **options))


FRACTIONS = np.array([[[k / 8, 0.5, 2], [0.25, 1.125, 1], [np.nan, 9999, 0]] for k in range(6)])
FRACTIONS[0, :2] = [[1 / 128, 1 / 64, 1]] * 2  # within the first pixel
SERVED = [[[k / 8, 0.5, 1], [0.25, 1, 0], [0, 0, 0]] for k in range(6)]
SERVED[0][:2] = [[1 / 128, 1 / 64, 1]] * 2


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("scale", [(1, 1, 1), (64, 32, 1)])
def test_both_units_load_alike_on_every_rank(tmp_path, ours, scale):
    folder = posed(tmp_path, FRACTIONS * scale, ours)
    assert points_in(folder, num_workers=1) == SERVED
    assert flat(points_in(folder, rank=rank, world_size=6) for rank in range(6)) == SERVED


def test_each_of_our_folders_has_its_own_unit(tmp_path):
    folders = [posed(tmp_path / "a", FRACTIONS, True), posed(tmp_path / "b", FRACTIONS, False)]
    folders.append(posed(tmp_path / "c", FRACTIONS * (64, 32, 1), True))
    assert points_in(folders) == SERVED * 3
    indexes = [json.loads((tmp_path / name / "index.json").read_text()) for name in "ac"]
    stamps = [(index["keypoints"], index["format_version"]) for index in indexes]
    assert stamps == [("normalized", 2), ("pixels", 1)]


def test_a_recorded_unit_is_not_judged_again_and_an_index_without_one_is_pixels(tmp_path):
    folder = posed(tmp_path, [[[0.5, 0.5, 1]]], True, keypoints="pixels")
    assert points_in(folder) == [[[1 / 128, 1 / 64, 1]]]
    assert points_in(folder, keypoints="normalized") == [[[0.5, 0.5, 1]]]
    index = json.loads((folder / "index.json").read_text())
    del index["keypoints"]
    (folder / "index.json").write_text(json.dumps(index))
    assert points_in(folder) == [[[1 / 128, 1 / 64, 1]]]


@pytest.mark.parametrize("xs", [[1], [1.5], [0.5, 40], [0.5] * 9 + [40], [0.5] * 2 + [40] * 8])
def test_an_ambiguous_unit_is_refused_until_it_is_given(tmp_path, xs):
    with pytest.warns(DataWarning, match="recorded as pixels"):
        folder = posed(tmp_path, [[[x, 0, 1]] for x in xs], False)
    with pytest.raises(DataError, match=r'ambiguous.*keypoints="normalized"'):
        shard_loader(folder, 1)
    assert shard_loader(folder, 1, fields=["image"]).num_samples == len(xs)
    assert points_in(folder, keypoints="pixels") == [[[x / 64, 0, 1]] for x in xs]
    assert points_in(folder, keypoints="normalized") == [[[min(x, 1), 0, x <= 1]] for x in xs]


def seen_at(*xy):
    return [[x, y, 1] for x, y in xy]


INSIDE = seen_at((0.5, 0.5), (0.25, 0.375), (0.75, 0.125))
IN_PIXELS = seen_at((32, 16), (16, 12), (48, 4))


@pytest.mark.parametrize(
    ("unit", "points"),
    [
        *[("normalized", [[*INSIDE[:2], [x, 0.4, 1]]] * 3) for x in (-3, 1.5, 2.1, 4.5)],
        ("normalized", [INSIDE] * 3 + [[*INSIDE[:2], [40, 0.4, 1]]]),
        ("normalized", [INSIDE] * 5 + [seen_at((2.1, 0.5), (2.2, 0.4), (2.3, 0.4))]),
        *[("pixels", [[*IN_PIXELS[:2], [x, x, 1]]] * 3) for x in (0.5, 1, 1.5)],
        *[("pixels", [[IN_PIXELS[0], [x, x, 1], [x, x, 1]]] * 3) for x in (0, -1, 1)],
        *[("pixels", [IN_PIXELS] + [[[x, x, 1]] * 3] * 3) for x in (0, -1)],
        ("pixels", [IN_PIXELS] * 5 + [seen_at((0.5, 0.5), (0.2, 0.9), (0, 0))]),
    ],
)
@pytest.mark.parametrize("ours", [True, False])
def test_a_few_stray_points_do_not_change_the_unit(tmp_path, unit, points, ours):
    folder = posed(tmp_path, points, ours)
    loaded = points_in(folder)
    assert loaded[0][0] == [0.5, 0.5, 1]
    assert loaded == points_in(folder, keypoints=unit)


@pytest.mark.parametrize(
    "points",
    [
        *[[INSIDE] * a + [IN_PIXELS] * b for a, b in [(1, 2), (2, 1), (1, 40), (40, 1)]],
        [INSIDE[:1]] + [IN_PIXELS[:1]] * 2,
        [[*INSIDE[:2], IN_PIXELS[0]]] * 3,
    ],
)
def test_mixed_units_are_refused_in_shards_and_warned_of_in_a_file(tmp_path, points):
    folder = posed(tmp_path / "shards", points, False, keypoints="pixels")
    with pytest.raises(DataError, match="ambiguous"):
        shard_loader(folder, 1)
    path = tmp_path / "better.json"
    path.write_text(json.dumps({f"{k:09d}": one for k, one in enumerate(points)}))
    with pytest.warns(DataWarning, match="better.json are read as pixels"):
        shard_loader(folder, 1, keypoints_file=path)
    assert points_in(folder, keypoints_file=path, keypoints="normalized")[0][0] == [0.5, 0.5, 1]


@pytest.mark.parametrize("stored", [[16, 16, 1], [0.25, 0.5, 1]])
@pytest.mark.parametrize("better", [[48, 8, 1], [0.75, 0.25, 1]])
def test_replacement_keypoints_have_their_own_unit(tmp_path, stored, better):
    folder = posed(tmp_path / "shards", [[stored]] * 2, False)
    (path := tmp_path / "better.json").write_text(json.dumps({"000000001": [better]}))
    assert points_in(folder, keypoints_file=path) == [[[0.25, 0.5, 1]], [[0.75, 0.25, 1]]]


def test_the_decoders_in_a_plain_webdataset_pipeline(tmp_path):
    points = np.array([[0, 1, 2], [-0.5, 0, 1], [0, 1.5, 1], [0.5, 0.5, -1], [np.nan, 0, 1]], ">f8")
    vertices = np.arange(6, dtype=np.uint16).reshape(2, 3).T
    members = {"a.keypoints.npy": encoded(points), "a.vertices.npy": encoded(vertices)}
    decode = wds.decode(
        wds.handle_extension("keypoints.npy", kp_decoder),
        wds.handle_extension("vertices.npy", vertices_decoder),
    )
    with write_tar(tmp_path / "a.tar", members).open("rb") as stream:
        files = wds.tariterators.tar_file_expander([{"url": "a.tar", "stream": stream}])
        (sample,) = decode(wds.tariterators.group_by_keys(files))
    expected = np.column_stack([points[:, :2], [1, 0, 0, 0, 0]]).astype("f4")
    np.testing.assert_array_equal(sample["keypoints.npy"].numpy(), expected, strict=True)
    np.testing.assert_array_equal(sample["vertices.npy"].numpy(), np.int32([vertices]), strict=True)


@pytest.mark.parametrize("decoder", [kp_decoder, vertices_decoder])
@pytest.mark.parametrize("bad", [[[2**31]], [[0.5]], [[np.nan]], [1], [[{}]], [["a", "b", "c"]]])
def test_the_decoders_refuse_what_they_would_change(decoder, bad):
    with pytest.raises(DataError):
        decoder(encoded(np.array(bad)))


if __name__ == "__main__":
    with process_group("cpu"):
        run_rank(Path(sys.argv[1]), sys.argv[2])
