"""Transforms, folders of frames, stored features and video writing."""

import base64
import io
import itertools
import re
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from types import MappingProxyType

import av
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

from mouse_feats import video
from mouse_feats.core.errors import DataError
from mouse_feats.video import transforms
from mouse_feats.video.transforms import choose_run, pick_frames

quick = settings(max_examples=100, deadline=None, derandomize=True, database=None)
kinds = pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
GENERATORS = [np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed]
AWKWARD = ["a b [1]", "мышь 鼠", "-i", "100%d"] + ["pipe:1"] * (sys.platform != "win32")


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def images(folder, names, size=(6, 8)):
    "Image n of `names` is a flat grey of 10 n."
    folder.mkdir(exist_ok=True)
    for n, name in enumerate(names):
        Image.fromarray(np.full(size, 10 * n, np.uint8)).save(folder / name)
    return folder


def numbers(frames):
    return [round(frame.mean() / 10) for frame in frames]


def decoded(path):
    with av.open(io.BytesIO(path.read_bytes())) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def test_every_name_loads_without_torch_numba_or_tensorboard():
    code = (
        "import sys, mouse_feats.video as v\n"
        "assert all([callable(getattr(v, name)) for name in 2 * v.__all__])\n"
        "assert not {'torch', 'numba', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@kinds
@pytest.mark.parametrize("seeded", GENERATORS)
def test_random_crops_reach_every_position_and_follow_their_generator(kind, seeded):
    clip = kind(np.arange(4 * 4 * 5).reshape(4, 4, 5, 1))

    def corners(crop, size):
        generator = seeded(1)
        return [int(crop(clip, size, generator)[0, 0, 0, 0]) for _ in range(80)]

    assert set(corners(video.random_crop, 3)) == {0, 1, 2, 5, 6, 7}
    assert set(corners(video.random_temporal_crop, 2)) == {0, 20, 40}
    assert corners(video.random_crop, 3) == corners(video.random_crop, 3)
    cut = video.random_crop(clip, (2, 3))
    assert type(cut) is type(clip)
    assert_array_equal(cut - cut[0, 0, 0, 0], clip[:, :2, :3])
    assert video.random_temporal_crop(clip, 6)[:, 0, 0, 0].tolist() == [0, 20, 40, 60, 0, 20]


@kinds
@pytest.mark.parametrize(
    ("before", "after"), [((), ()), ((), (3,)), ((2,), (1,)), ((2,), (3,)), ((0,), (3,))]
)
def test_frames_and_clips_keep_their_other_axes(kind, before, after):
    frames = kind(noise(*before, 10, 15, *after))
    for change, size, sides in [
        (video.resize_frame, 4, (4, 6)),
        (video.resize_frame, [20, 7], (20, 7)),
        (video.center_crop, 4, (4, 4)),
    ]:
        out = change(frames, size)
        assert (out.shape, out.dtype) == ((*before, *sides, *after), frames.dtype)


@pytest.mark.parametrize("size", [5, 13, (40, 9)])
@pytest.mark.parametrize(("dtype", "slack"), [(np.uint8, 1), (np.int16, 1), (np.float64, 1e-3)])
def test_pillow_and_torch_resize_alike(size, dtype, slack):
    clip = noise(2, 21, 30, 3).astype(dtype)
    ours, theirs = video.resize_frame(clip, size), video.resize_frame(torch.tensor(clip), size)
    assert_allclose(ours.astype(float), theirs.double(), atol=slack)


@pytest.mark.parametrize("change", ["center_crop", "random_crop", "resize_frame"])
def test_bad_sizes_and_layouts_are_refused(change):
    sizes = [0, -1, 2.5, "8", (1, 2, 3), True] + [7, (6, 9)] * change.endswith("crop")
    for size in sizes:
        with pytest.raises(DataError):
            getattr(video, change)(noise(6, 8, 3), size)
    with pytest.raises(DataError, match="channels last"):
        getattr(video, change)(noise(2, 3, 6, 8), 2)


@quick
@given(
    st.integers(0, 6),
    st.integers(-1, 12),
    st.none() | st.integers(-1, 20),
    st.none() | st.integers(1, 9),
    st.integers(1, 3),
)
def test_picked_frames_are_those_of_a_repeated_list(length, start, end, window, repeats):
    whole = list(range(length)) * repeats
    if not 0 <= start < (len(whole) if end is None else end) <= len(whole):
        with pytest.raises(DataError):
            choose_run(length, start, end, window, repeats)
        return
    part = whole[start:end]
    count = window or len(part)
    runs = [part[at : at + count] for at in range(len(part) - count + 1)]
    run = choose_run(length, start, end, window, repeats, np.random.default_rng(0))
    picked = pick_frames(run, length, 1, "The video")
    assert picked.tolist() in (runs or [(part * count)[:count]])


@kinds
@quick
@given(min_size=st.integers(0, 30), axis=st.sampled_from([0, 1, -1]))
def test_repeating_equals_doubling_by_hand(kind, min_size, axis):
    matrix = doubled = noise(3, 4)
    segments, expected = [[0, 1, 2, 3]], [[0, 1, 2, 3]]
    while (length := doubled.shape[axis]) <= min_size:
        q, r = (length, 0) if axis == 0 else (0, length)
        expected += [[a + q, b + r, c + q, d + r] for a, b, c, d in expected]
        doubled = np.concatenate([doubled, doubled], axis)
    out, count = video.repeat_tensor(kind(matrix), None, min_size, axis, segments)
    assert_array_equal(out, doubled)
    assert (count, segments) == (doubled.size // matrix.size, expected)


@pytest.mark.parametrize(
    "options",
    [{}, {"repeat_times": 0}, {"min_size": 3, "axis": 1}, {"min_size": 3, "axis": 2}],
)
def test_impossible_repeats_are_refused(options):
    with pytest.raises(DataError):
        video.repeat_tensor(np.zeros((2, 0)), **options)


@pytest.mark.parametrize("many", [10**6, 10**7, 10**15, 10**30])
def test_requests_larger_than_memory_are_refused_before_any_is_taken(tmp_path, monkeypatch, many):
    monkeypatch.setattr(transforms, "free_host_memory", lambda: 10**8)
    folder = images(tmp_path / "frames", ["0.png"])
    film = video.write_video(noise(2, 16, 16, 3), tmp_path / "film.mp4", fps=1)
    held = {"a": np.zeros((2, 1000))}
    file = video.save_features(tmp_path / "f.h5", held)
    for request in [
        lambda: video.load_video(film, repeat_times=many),
        lambda: video.load_video(film, window=many),
        lambda: video.load_video(film, fps=min(many, 10**8)),
        lambda: video.load_video(film, resize=many),
        lambda: video.load_video_ffmpeg(film, fps=min(many, 10**8)),
        lambda: video.load_video_opencv(film, resize=many),
        lambda: video.load_frames(folder, window=many),
        lambda: video.load_frames(folder, repeat_times=many),
        lambda: video.load_frames(folder, window=100, resize=3000),
        lambda: video.load_frames_opencv(folder, resize=many, crop=2),
        lambda: video.load_features(file, "a", repeat_times=many),
        lambda: video.load_features(held, "a", repeat_times=many),
        lambda: video.resize_frame(noise(2, 2, 3), many),
        lambda: video.resize_frame(torch.zeros(2, 2, 3), many),
        lambda: video.random_temporal_crop(noise(2, 1000), many),
        lambda: video.random_temporal_crop(torch.zeros(2, 1000), many),
        lambda: video.repeat_tensor(noise(1000), many),
        lambda: video.repeat_tensor(torch.zeros(1, 1000), min_size=many),
        lambda: video.repeat_tensor(noise(1, 1), many, segments=[[0, 0, 0, 0]]),
    ]:
        tracemalloc.start()
        try:
            with pytest.raises(DataError, match="memory"):
                request()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 6e6


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "pattern",
    [
        "{}.png",
        "{:06}.jpg",
        "cam2_{:02}.JPEG",
        "frame{}_cage.png",
        "{}_cam1.png",
        "2024-01-05 f{} 640x480.v1.jpg",
        "f{0}_{0}33ms.png",
        "{0}_of_{0}.png",
    ],
)
def test_numbered_images_load_in_order_among_other_files(tmp_path, pattern, first):
    folder = images(tmp_path / "[v] 1", [pattern.format(n + first) for n in range(12)])
    for other in ["notes.txt", "3.json", "cover.jpg", "preview2.png", "._1.png", "._2.png"]:
        (folder / other).write_text("no")
    assert video.get_video_length("[v] 1", tmp_path) == 12
    frames = video.load_frames(video_dir=folder)
    assert (frames.shape, frames.dtype) == ((12, 256, 341, 3), np.uint8)
    assert numbers(frames) == list(range(12))
    assert numbers(video.load_frames(folder, start=10, window=5, resize=4)) == [10, 11, 10, 11, 10]


@pytest.mark.parametrize(
    ("start", "end", "window"), [(0, None, None), (2, 7, 12), (1, 3, 5), (4, 8, 13)]
)
def test_repeated_and_looped_images_are_those_picked(tmp_path, start, end, window):
    folder = images(tmp_path, ["0.png", "1.png", "2.png"])
    frames = video.load_frames(folder, None, start, end, window, 3, resize=None)
    expected = itertools.islice(itertools.cycle(([0, 1, 2] * 3)[start:end]), window or 9)
    assert numbers(frames) == list(expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("0.png 1.png 3.png", "missing image 2"),
        ("2.png 3.png", "missing image 1"),
        ("1.png 01.jpg 2.png", "image 1 twice"),
        ("a1.png a2.png b1.png b2.png", "mixes series"),
        ("cover.png", "no numbered"),
        ("f1_a.png f3_a.png", "missing image 2"),
        ("f1_a.png f2_a.png f1_b.png f2_b.png", "mixes series"),
        ("1_walk.png 2_walk.png 3_run.png", "rename"),
        ("1_a.png 2_b.png 3_c.png", "rename"),
        ("f1_a.png f2_a.png f3_a.png thumb1.png thumb2.png", "mixes series"),
        ("f1_cam1.png f2_cam1.png f1_cam2.png f2_cam2.png", "which number"),
        ("f1_cam1.png f2_cam1.png f3_cam1.png f1_cam2.png", "which number"),
        ("1_3.png 2_2.png 3_1.png", "which number"),
        ("f1_33ms.png f3_99ms.png", "which number"),
    ],
)
def test_a_broken_series_is_refused(tmp_path, names, message):
    images(tmp_path, names.split())
    for read in (video.get_video_length, lambda folder: video.load_frames(folder, end=1)):
        with pytest.raises(DataError, match=message):
            read(tmp_path)


@pytest.mark.parametrize("stem", ["{}", "frame{}"])
def test_masks_beside_the_frames_are_passed_over(tmp_path, stem):
    images(tmp_path, [f"{stem.format(n)}{tail}.png" for tail in ("", "_mask") for n in range(3)])
    assert numbers(video.load_frames(tmp_path)) == [0, 1, 2]


@pytest.mark.parametrize("crop", [None, 4, 20, 99, (99, 6)])
@pytest.mark.parametrize("end", [None, 4, 6, 7, 10**12, float("inf")])
def test_the_drop_in_loaders_cut_an_end_and_a_crop_to_fit(tmp_path, end, crop):
    film = video.write_video(noise(6, 16, 24, 3), tmp_path / "video.mp4", fps=1)
    for n, frame in enumerate(whole := decoded(film)):
        Image.fromarray(frame).save(tmp_path / f"{n:05}.png")
    h, w = np.minimum(crop or 99, (16, 24))
    cut = whole[:, 8 - h // 2 : 8 + h // 2, 12 - w // 2 : 12 + w // 2]
    expected = cut[2 : min(end or 6, 6)]
    assert_array_equal(video.load_frames_opencv(str(tmp_path), 2, end, crop), expected)
    assert_array_equal(video.load_video_ffmpeg(str(film), 2, end, None, crop), expected)
    assert_array_equal(video.load_video_opencv(film, True, 0.5, crop), cut)
    assert_array_equal(video.load_video_opencv(film, False, 0.5, crop), cut[::2])


def test_the_drop_in_loaders_crop_after_resizing_and_refuse_a_start_past_the_end(tmp_path):
    film = video.write_video(noise(2, 6, 8, 3), tmp_path / "video.mp4", fps=1)
    folder = images(tmp_path / "frames", ["0.png", "1.png"])
    for load, source in [(video.load_video_ffmpeg, film), (video.load_frames_opencv, folder)]:
        assert load(source, crop=14, resize=12).shape == (2, 12, 14, 3)
        for wrong in [{"start": 2, "end": 9}, {"end": float("nan")}, {"end": "1"}, {"crop": 0}]:
            with pytest.raises(DataError):
                load(source, **wrong)


def test_features_come_from_any_mapping_as_a_copy(tmp_path):
    rows = np.arange(12.0).reshape(4, 3)
    np.savez(tmp_path / "f.npz", **{"7": rows})
    path = video.save_features(tmp_path / "f.h5", {7: rows})
    with np.load(tmp_path / "f.npz") as npz, h5py.File(path) as file:
        tensor = torch.tensor(rows, requires_grad=True)
        held = [{7: rows}, {"7": rows.tolist()}, MappingProxyType({7: tensor}), npz, dict(file)]
        for features, key in itertools.product(held, [7, "7"]):
            assert_array_equal(
                video.load_features(features, key, 3, 11, 3), np.tile(rows, (3, 1))[3:11]
            )
            assert not np.shares_memory(video.load_features(features, key), rows)
            with pytest.raises(DataError, match="video '8' is not among"):
                video.load_features(features, 8)
    with pytest.raises(DataError, match="Give numbers"):
        video.load_features({"a": ["x"]}, "a")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_damaged_or_foreign_image_is_named_and_read_only_if_asked_for(tmp_path, suffix):
    path = images(tmp_path, [f"0.{suffix}"]) / f"1.{suffix}"
    Image.fromarray(noise(64, 64, 3)).save(path)
    whole = path.read_bytes()
    for content, message in [(whole, "is 64 x 64"), (whole[:-500], "cannot"), (b"", "cannot")]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=f"1.{suffix} {message}"):
            video.load_frames(tmp_path)
        assert len(video.load_frames(tmp_path, end=1)) == 1


def test_sixteen_bit_images_are_scaled_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], np.uint16)).save(tmp_path / "0.png")
    assert video.load_frames(tmp_path, resize=None)[0, 0, :, 1].tolist() == [0, 64, 255]


def test_length_of_a_file_or_of_its_folder(tmp_path):
    path = video.write_video(noise(5, 16, 16, 3), images(tmp_path, ["1.png"]) / "video.mp4", 10)
    assert video.get_video_length(path) == video.get_video_length(tmp_path) == 5
    with pytest.raises(DataError, match="absent"):
        video.get_video_length("absent", tmp_path)


def test_feature_slices_equal_slices_of_the_repeated_array(tmp_path):
    rows = noise(4, 2, 3).astype(np.float16)
    pairs = iter([(7, torch.tensor(rows)), ("лаб/a b", rows[:, 0, 0])])
    path = video.save_features(tmp_path / "f.h5", pairs)
    with h5py.File(path) as file:
        for start, end in itertools.combinations(range(13), 2):
            out = video.load_features(file, 7, start, end, repeat_times=3)
            assert_array_equal(out, np.concatenate([rows] * 3)[start:end], strict=True)
    with path.open("rb") as binary:
        assert_array_equal(video.load_features(binary, "лаб/a b"), rows[:, 0, 0])
    with pytest.raises(DataError, match="closed"):
        video.load_features(file, 7)


def test_plain_hdf5_opens_and_only_the_slice_is_read(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file.create_dataset("a", (10**12, 4), ">f4", chunks=(8, 4), compression="gzip")[5] = 3
        file["alias"] = h5py.SoftLink("/a")
    out = video.load_features(tmp_path / "f.h5", "alias", 4, 6)
    assert torch.from_numpy(out).tolist() == [[0] * 4, [3] * 4]


def test_only_numbers_inside_the_file_are_read(tmp_path):
    other = str(video.save_features(tmp_path / "other.h5", {"a": np.ones(4)}))
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(other, "a", (4,))
    with h5py.File(path := tmp_path / "f.h5", "w") as file:
        file["link"], file["group"] = h5py.ExternalLink(other, "a"), h5py.ExternalLink(other, "/")
        file["soft"], file["loop"] = h5py.SoftLink("/group/a"), h5py.SoftLink("/loop")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("raw", (4,), "u1", external=[(other, 0, 4)])
        file["text"], file["scalar"] = ["a", "b"], 1.0
    for message, names in {
        "another file": "link group/a soft virtual raw",
        "not an array": "text scalar /",
        "not in the file": "loop absent text/a",
    }.items():
        for name in names.split():
            with pytest.raises(DataError, match=message):
                video.load_features(path, name)


def test_newer_damaged_and_missing_feature_files_are_refused(tmp_path):
    path = video.save_features(tmp_path / "f.h5", {"a": noise(100, 100)})
    whole = path.read_bytes()
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] += 1
    with pytest.raises(DataError, match="Upgrade"):
        video.load_features(path, "a")
    for name, content in {"empty": b"", "text": b"a,b", "cut": whole[:-10]}.items():
        (tmp_path / name).write_bytes(content)
    for name in ["empty", "text", "cut", "absent", ""]:
        with pytest.raises(DataError, match="cannot be read as HDF5"):
            video.load_features(tmp_path / name, "a")


@pytest.mark.parametrize("bad", [("a", [2]), ("a/b", [2]), ("", [2]), ("b", ["x"]), ("b", 1)])
def test_a_failed_save_leaves_the_old_features(tmp_path, bad):
    path = video.save_features(tmp_path / "f.h5", {"old": [5]})
    with pytest.raises(DataError):
        video.save_features(path, [("a", [1]), bad])
    assert list(tmp_path.iterdir()) == [path]
    assert video.load_features(path, "old").tolist() == [5]


@pytest.mark.parametrize("size", [(1, 1), (33, 47), (720, 1280)])
def test_mp4_is_what_browsers_play_and_keeps_its_colours(tmp_path, size):
    colours = np.array([[200, 30, 30], [30, 200, 30], [30, 30, 200]], np.uint8)
    frames = (np.broadcast_to(colour, (*size, 3)) for colour in colours)
    path = video.write_video(frames, tmp_path / "a.mp4", 29.97)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with av.open(path) as file:
        stream = file.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.format.name) == ("h264", "yuv420p")
        assert (codec.height, codec.width) == tuple(side + side % 2 for side in size)
        assert stream.average_rate == Fraction(2997, 100)
    assert_allclose(decoded(path)[:, -1, -1].astype(int), colours, atol=4)


@pytest.mark.parametrize("fps", [1, 10, 30])
def test_gif_keeps_every_grey_and_its_duration(tmp_path, fps):
    frames = noise(6, 15, 21)
    shown = video.animate(torch.tensor(frames / 255, requires_grad=True), fps, tmp_path / "a.gif")
    with Image.open(shown.path) as gif:
        read = [(np.array(f.convert("L")), f.info["duration"]) for f in ImageSequence.Iterator(gif)]
        assert gif.info["loop"] == 0
    assert_array_equal([frame for frame, _ in read], frames)
    assert sum(ms for _, ms in read) == pytest.approx(6000 / fps, abs=10)


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
@pytest.mark.parametrize("name", AWKWARD)
def test_names_are_literal_and_the_clip_is_inline(tmp_path, monkeypatch, name, suffix):
    monkeypatch.chdir(tmp_path)
    html = video.animate(noise(3, 8, 8, 3), 5, name + suffix)._repr_html_()
    (path,) = tmp_path.iterdir()
    assert (path.name, len(decoded(path))) == (name + suffix, 3)
    assert base64.b64decode(re.search('base64,(.*?)"', html)[1]) == path.read_bytes()


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_a_failed_encoding_leaves_the_old_file(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}").write_text("old")
    good = noise(8, 8, 3)
    bad = [good[:4], good * 1.0, good * np.nan, good.astype(int), good.T]
    requests = [([good, frame], 5) for frame in bad] + [([], 5)]
    for frames, fps in requests + [([good], fps) for fps in (0, -1, np.nan, 10**4, None)]:
        with pytest.raises(DataError, match=path.name):
            video.write_video(frames, path, fps)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_bfloat16_features_are_stored_exactly(tmp_path):
    values = torch.tensor([[0.1, -3e30]], dtype=torch.bfloat16)
    path = video.save_features(tmp_path / "f.h5", {"a": values})
    assert video.load_features(path, "a").tolist() == values.tolist()


def test_one_bare_segment_is_refused():
    with pytest.raises(DataError, match="segments must be a list of"):
        video.repeat_tensor(np.ones((3, 2)), 2, segments=[0, 0, 1, 1])
