"""The reader and `load_video`, on videos whose frames show their own number."""

import functools
import hashlib
import itertools
import math
import multiprocessing
import os
import pickle
import platform
import shutil
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.video.reformatter import VideoReformatter
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image
from torch.utils.data import DataLoader

from mouse_feats.core.errors import DataError
from mouse_feats.video.loaders import load_video
from mouse_feats.video.reader import VideoReader

N = 60
COLOURS = [[255, 0, 0], [0, 255, 0], [0, 0, 255], [128, 128, 128]]
NTSC = Fraction(30000, 1001)


def picture(n, size):
    """A grid of 4 by 4: twelve bits of `n`, above a row of known colours."""
    bits = np.repeat((n >> np.arange(12) & 1)[:, None] * 255, 3, axis=1)
    grid = np.concatenate([bits, COLOURS]).astype(np.uint8).reshape(4, 4, 3)
    rows, columns = (np.arange(side) * 4 // side for side in size)
    return np.ascontiguousarray(grid[rows][:, columns])


def cells(clip):
    rows, columns = (np.arange(1, 8, 2) * side // 8 for side in clip.shape[1:3])
    return clip[:, rows][:, :, columns].reshape(len(clip), 16, 3)


def numbers(clip):
    return ((cells(np.asarray(clip))[:, :12, 1] > 127) @ (1 << np.arange(12))).tolist()


def h264(extra=""):
    return "libx264", {"x264-params": f"keyint=12:scenecut=0:bframes=3:b-adapt=0{extra}"}


def hevc(extra):
    common = "log-level=none:pools=none:keyint=12:min-keyint=12:scenecut=0:bframes=4:b-adapt=0"
    return "libx265", {"preset": "ultrafast", "x265-params": f"{common}:{extra}"}


CODECS = {
    "h264": h264(),
    "h264_open": h264(":open-gop=1:keyint=10"),
    "h264_refresh": h264(":intra-refresh=1:ref=1:b-pyramid=none"),
    "h264_one_key": h264(":keyint=infinite"),
    "h264_interlaced": h264(":interlaced=1"),
    "hevc": hevc("open-gop=0"),
    "hevc_open": hevc("open-gop=1"),
    "hevc_untimed": hevc("vui-timing-info=0"),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "mpeg2": ("mpeg2video", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "mjpeg": ("mjpeg", {}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8", "crf": "20"}),
    "raw": ("rawvideo", {}),
    "ffv1": ("ffv1", {"g": "12"}),
}


def encode(
    path, codec="h264", n=N, rate=30, size=(48, 64), *, ticks=None, pixels=None, mux=(), **extra
):
    """Write `n` numbered frames, or one at each of `ticks`, which count in 1 / `rate` seconds."""
    name, options = CODECS[codec]
    if name not in av.codecs_available:
        pytest.skip(f"this PyAV has no {name}")
    with av.open(str(path), "w", options=dict(mux)) as container:
        sound = container.add_stream("aac", rate=8000, layout="mono") if "sound" in extra else None
        stream = container.add_stream(name, rate=rate, options=dict(options))
        coder = stream.codec_context
        coder.height, coder.width = size
        coder.pix_fmt = pixels or ("yuvj420p" if name == "mjpeg" else "yuv420p")
        coder.thread_count, scaler = 1, VideoReformatter()
        matrix = {"dst_colorspace": "ITU709"} if "bt709" in extra else {}
        if matrix:
            coder.colorspace = 1
        if "aspect" in extra:
            coder.sample_aspect_ratio = extra["aspect"]
        if "turn" in extra:
            stream.set_display_rotation(extra["turn"], hflip=extra.get("mirror", False))
        for k, tick in enumerate(range(n) if ticks is None else ticks):
            frame = av.VideoFrame.from_ndarray(picture(k, size), "rgb24")
            frame = scaler.reformat(frame, format=coder.pix_fmt, threads=1, **matrix)
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            samples = np.zeros((1, 8000 * extra["sound"]), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(sound.encode(silence) + sound.encode())
    return path


def plain(path):
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count, scaler = 1, VideoReformatter()
        for frame in container.decode(video=0):
            yield scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()


UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([1, 1, 2, 5, 17], N - 1)]).tolist()
CONTAINERS = {
    "h264": "mp4 mov mkv avi ts flv h264",
    "h264_open": "mp4 mkv avi ts",
    "h264_refresh": "mp4 mkv ts",
    "h264_one_key": "mp4 ts",
    "h264_interlaced": "mp4 ts",
    "hevc": "mp4 mkv",
    "hevc_open": "mp4 mkv ts",
    "mpeg4": "mp4 avi mkv",
    "mpeg2": "ts mpg",
    "mjpeg": "avi mov mkv",
    "vp9": "webm mp4",
    "ffv1": "mkv avi",
}
KINDS = {
    **{f"{c}.{suffix}": {"codec": c} for c, each in CONTAINERS.items() for suffix in each.split()},
    **{f"uneven.{suffix}": {"ticks": UNEVEN} for suffix in ("mp4", "mkv", "ts")},
    **{f"late.{suffix}": {"ticks": range(307, 307 + N)} for suffix in ("mp4", "mkv", "ts")},
    **{f"long_sound.{suffix}": {"sound": 4} for suffix in ("mp4", "mkv", "ts")},
    "uneven.webm": {"codec": "vp9", "ticks": UNEVEN},
    "uneven.avi": {"codec": "mjpeg", "ticks": UNEVEN},
    "bt709.mp4": {"bt709": True},
    "ntsc.mkv": {"rate": NTSC},
    "faststart.mp4": {"mux": {"movflags": "faststart"}},
    "fragments.mp4": {"mux": {"movflags": "frag_keyframe+empty_moov"}},
    "no_edit_list.mp4": {"mux": {"use_editlist": "0"}},
    "live.mkv": {"mux": {"live": "1"}},
    "grey.mp4": {"pixels": "gray"},
    "grey.avi": {"codec": "ffv1", "pixels": "gray"},
    "grey_16_bits.mkv": {"codec": "ffv1", "pixels": "gray16le"},
    "ten_bits.mkv": {"codec": "ffv1", "pixels": "yuv420p10le"},
    "odd.mp4": {"size": (45, 67), "pixels": "yuv444p"},
    "odd.webm": {"codec": "vp9", "size": (45, 67)},
    "odd.avi": {"codec": "mjpeg", "size": (45, 67)},
    "grey_odd.mkv": {"codec": "ffv1", "size": (33, 35), "pixels": "gray"},
}


QUICK = [
    "h264.mp4",
    "h264.avi",
    "hevc_open.ts",
    "mpeg4.avi",
    "uneven.mkv",
    "late.ts",
    "odd.webm",
    "grey_odd.mkv",
]


def sample(values, quick=QUICK):
    """All of `values` as parameters, of which only those in `quick` are not flagged slow."""
    return [v if v in quick else pytest.param(v, marks=pytest.mark.slow) for v in values]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Make one of `KINDS`, or a video of the given options, once."""
    folder = tmp_path_factory.mktemp("videos")

    @functools.cache
    def make(name="h264.mp4", **options):
        return encode(folder / name, **(options or KINDS[name]))

    return make


def check_random_access(reader, expected):
    count = len(expected)
    assert len(reader) == count
    assert tuple(reader.size) == expected.shape[1:3]
    for n in [*reversed(range(count)), *np.random.default_rng(0).permutation(count)[:20]]:
        assert_array_equal(reader[n], expected[n], f"frame {n} came as {numbers([reader[n]])}")
    assert_array_equal(reader[:], expected, strict=True)
    assert_array_equal(np.stack(list(reader.frames())), expected)


# Frame n is the nth frame


@pytest.mark.parametrize("codec", ["h264", "h264_open", "hevc_open", "mpeg4"])
def test_the_samples_are_as_hard_as_they_claim(video, codec):
    with av.open(str(video(f"{codec}.mp4"))) as container:
        packets = [(p.pts, p.is_keyframe) for p in container.demux(video=0) if p.size]
    assert packets != sorted(packets)
    assert 3 < sum(key for _, key in packets) < 10
    leading = any(key and after < at for (at, key), (after, _) in itertools.pairwise(packets))
    assert leading == (codec != "h264")


@pytest.mark.parametrize("kind", sample(KINDS))
def test_every_frame_is_exact(video, kind):
    expected = np.stack(list(plain(video(kind))))
    assert numbers(expected) == list(range(N))
    check_random_access(VideoReader(video(kind)), expected)
    assert_array_equal(load_video(video(kind), fps=None), expected, strict=True)


@pytest.mark.parametrize("kind", sample(kind for kind in KINDS if kind != "h264.h264"))
def test_times_and_rate_are_those_written(video, kind):
    reader, rate = VideoReader(video(kind)), float(KINDS[kind].get("rate", 30))
    ticks = np.array(KINDS[kind].get("ticks", range(N)))
    assert reader.times == pytest.approx((ticks - ticks[0]) / rate, abs=0.0011)
    if not kind.startswith("uneven"):
        assert reader.fps == pytest.approx(rate, abs=0.005)


@pytest.mark.parametrize("codec", ["h264", "h264_open", "hevc_open", "mpeg4"])
@pytest.mark.parametrize("hidden", sample([1, 5, 12, 17], [17]))
def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path, codec, hidden):
    path = encode(tmp_path / "cut.mp4", codec, ticks=range(-hidden, N - hidden))
    expected = np.stack(list(plain(path)))
    assert numbers(expected) == list(range(hidden, N))
    check_random_access(VideoReader(path), expected)


@pytest.mark.parametrize("suffix", sample(["ts", "mkv"], ["ts"]))
@pytest.mark.parametrize(("codec", "skipped"), [("h264", 5), ("h264_open", 9), ("hevc_open", 11)])
def test_a_recording_that_joins_a_stream_midway(video, tmp_path, codec, skipped, suffix):
    path = tmp_path / f"joined.{suffix}"
    with av.open(str(video(f"{codec}.ts"))) as source, av.open(str(path), "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in [p for p in source.demux(video=0) if p.size][skipped:]:
            packet.stream = stream
            copy.mux(packet)
    check_random_access(VideoReader(path), np.stack(list(plain(path))))


@pytest.mark.slow
def test_timestamps_that_start_again(tmp_path):
    path = encode(tmp_path / "twice.ts", mux={"mpegts_flags": "initial_discontinuity"})
    path.write_bytes(path.read_bytes() * 2)
    check_random_access(VideoReader(path), np.stack(list(plain(path))))


def test_frames_that_share_a_timestamp(tmp_path):
    path = encode(tmp_path / "fast.mkv", "mjpeg", rate=2500)  # Matroska counts milliseconds
    check_random_access(VideoReader(path), np.stack(list(plain(path))))


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_very_short_videos(tmp_path, n, suffix):
    path = encode(tmp_path / f"short.{suffix}", n=n)
    assert numbers(VideoReader(path)[::-1]) == list(range(n))[::-1]
    assert VideoReader(path).fps == pytest.approx(30, abs=0.5)
    assert numbers(load_video(path)) == [0]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_rotation_is_as_a_player_shows_it(tmp_path, turn, mirror):
    path = encode(tmp_path / "phone.mp4", n=15, turn=turn, mirror=mirror)
    upright = np.rot90(np.stack(list(plain(path))), turn // 90, axes=(1, 2))
    upright = upright[:, :, ::-1] if mirror else upright
    check_random_access(VideoReader(path), upright)
    small = VideoReader(path, resize=(32, 40))[:]
    assert small.shape == (15, 32, 40, 3)
    assert np.abs(cells(small).astype(int) - cells(upright)).mean() < 5
    height, width = upright.shape[1:3]
    middle = upright[:, height // 2 - 5 : height // 2 + 5, width // 2 - 10 : width // 2 + 10]
    assert_array_equal(load_video(path, fps=None, crop=(10, 20)), middle)


@pytest.mark.parametrize("suffix", ["mp4", "mov"])
@pytest.mark.parametrize(("turn", "expected"), [(0, 4 / 3), (90, 3 / 4), (180, 4 / 3)])
def test_the_shape_of_a_pixel_turns_with_the_picture(tmp_path, suffix, turn, expected):
    path = encode(tmp_path / f"wide.{suffix}", n=3, turn=turn, aspect=Fraction(4, 3))
    assert VideoReader(path).pixel_aspect == pytest.approx(expected)
    assert VideoReader(encode(tmp_path / f"square.{suffix}", n=3, turn=turn)).pixel_aspect == 1


@pytest.mark.parametrize(
    ("codec", "suffix", "stated"),
    [
        ("mjpeg", "mjpeg", False),
        ("hevc_untimed", "hevc", False),
        ("hevc", "hevc", True),
        ("h264", "h264", True),
        ("mjpeg", "avi", True),
        ("mjpeg", "mkv", True),
        ("hevc_untimed", "mp4", True),
    ],
)
def test_a_guessed_rate_is_told_from_a_stated_one(tmp_path, codec, suffix, stated):
    reader = VideoReader(encode(tmp_path / f"film.{suffix}", codec, n=10, rate=30))
    assert (reader.states_rate, reader.fps == 30) == (stated, stated)


@pytest.mark.parametrize("resize", [None, 32])
@pytest.mark.parametrize("kind", ["h264.mp4", "mjpeg.avi", "odd.webm", "bt709.mp4"])
def test_colours_are_rgb_and_arrays_suit_torch(video, kind, resize):
    clip = VideoReader(video(kind), resize=resize)[3:6]
    assert np.abs(cells(clip)[:, 12:].astype(int) - COLOURS).max() < 15
    assert torch.from_numpy(clip).dtype == torch.uint8
    assert clip.flags.writeable


def test_tags_that_are_not_utf_8(tmp_path):
    path = encode(tmp_path / "tagged.mkv", n=3)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "L\xfcvf".encode("cp1252")))
    assert numbers(VideoReader(path)[:]) == [0, 1, 2]


def flat_video(path, yuv, **tags):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=25, width=64, height=48)
        frame = av.VideoFrame(64, 48, "yuv420p")
        for plane, value in zip(frame.planes, yuv, strict=True):
            plane.update(bytes([value]) * plane.buffer_size)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)
        container.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize(("color_range", "grey"), [(1, (30 - 16) * 255 / 219), (2, 30)])
def test_limited_and_full_range_are_told_apart(tmp_path, color_range, grey):
    path = flat_video(tmp_path / "a.mp4", (30, 128, 128), color_range=color_range)
    assert np.abs(VideoReader(path)[0].astype(int) - grey).max() < 2


@pytest.mark.parametrize("colorspace", [8, 10, 14], ids=["YCgCo", "BT.2020 constant", "ICtCp"])
def test_a_colour_space_that_ffmpeg_cannot_convert_names_the_file(tmp_path, colorspace):
    path = flat_video(tmp_path / "a.mp4", (100, 90, 180), colorspace=colorspace)
    with pytest.raises(DataError, match=r"colours of .*a\.mp4 cannot be turned to RGB"):
        VideoReader(path)[0]


def test_frames_that_carry_a_cameras_exif(tmp_path):
    """PyAV before 18.1.1 raises on side data of a kind that it has no name for."""
    exif, path = Image.Exif(), tmp_path / "camera.mjpeg"
    exif[ExifTags.Base.Make] = "a camera"
    with path.open("wb") as file:
        for n in range(5):
            Image.fromarray(picture(n, (48, 64))).save(file, "JPEG", exif=exif)
    assert numbers(VideoReader(path)[:]) == [0, 1, 2, 3, 4]


POSITION = st.integers(-N, N - 1)
BOUND = st.none() | POSITION
INDEX = st.one_of(
    POSITION,
    st.lists(POSITION, max_size=6),
    st.builds(slice, BOUND, BOUND, st.sampled_from([None, 1, 2, 7, 25, -1, -13])),
)


@settings(max_examples=20)
@given(st.sampled_from(["h264_open.mp4", "hevc_open.ts", "h264.avi"]), st.lists(INDEX, max_size=5))
def test_indexing_is_numpys_whatever_came_before(video, kind, indices):
    reader, expected = VideoReader(video(kind)), np.stack(list(plain(video(kind))))
    for index in indices:
        got = reader[index]
        assert_array_equal(got, expected[index], strict=True)
        got[...] = 0  # the caller's to change


@pytest.mark.parametrize("index", [N, -N - 1, [0, N]])
def test_a_frame_that_is_not_there(video, index):
    reader = VideoReader(video())
    with pytest.raises((DataError, IndexError), match=str(N)):
        reader[index]
    assert numbers(reader[-2:]) == [N - 2, N - 1]


def test_indexing_does_not_disturb_a_loop(video):
    reader = VideoReader(video())
    seen = [numbers([frame, reader[40]]) for frame in reader.frames()]
    assert seen == [[n, 40] for n in range(N)]


REAL = ["small_robot_3_frame", "small_robot", "centered_pair_low_quality", "clip", "two_mice"]


def digest(frame):
    return hashlib.sha1(np.ascontiguousarray(frame)).digest()


@pytest.mark.parametrize("name", REAL[:3])
def test_the_start_of_real_videos(shared, name):
    path = shared / f"data/videos/{name}.mp4"
    expected = [digest(frame) for frame in itertools.islice(plain(path), 40)]
    reader = VideoReader(path)
    for n in np.random.default_rng(0).permutation(len(expected))[:5]:
        assert digest(reader[n]) == expected[n], n


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_every_frame_of_real_videos(shared, name):
    assert {path.stem for path in (shared / "data/videos").glob("*.mp4")} == set(REAL)
    path = shared / f"data/videos/{name}.mp4"
    expected, reader = [digest(frame) for frame in plain(path)], VideoReader(path)
    assert len(reader) == len(expected)
    with av.open(str(path)) as container:
        keys = [n for n, p in enumerate(container.demux(video=0)) if p.is_keyframe]
    for n in [max(key + shift, 0) for key in keys for shift in (1, 0, -1)][::-1]:
        assert digest(reader[n]) == expected[n], n
    for start in np.random.default_rng(0).permutation(range(0, len(expected), 37)):
        stop = min(start + 37, len(expected))
        assert [digest(frame) for frame in reader[start:stop]] == expected[start:stop], start


# Other processes


def test_a_used_reader_pickles_with_its_options(video):
    reader = VideoReader(video(), resize=32, crop=(30, 40))
    expected = reader[20:30]
    assert_array_equal(pickle.loads(pickle.dumps(reader))[20:30], expected, strict=True)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("resize", [None, 32])
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_of_a_reader_that_was_in_use(video, method, resize):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    reader = VideoReader(video("h264_open.mp4"), resize=resize)
    assert numbers(reader[5:9]) == [5, 6, 7, 8]
    order = [9, 10, *np.random.default_rng(0).permutation(N).tolist()]
    loader = DataLoader(
        reader, 4, sampler=order, num_workers=2, multiprocessing_context=method, timeout=120
    )
    assert numbers(torch.cat(list(loader))) == order
    assert numbers(reader[9:]) == list(range(9, N))


# load_video


@pytest.mark.parametrize("kind", sample(["h264.mp4", "late.mp4", "late.ts", "h264.mkv"]))
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 30]),
        ({"fps": 30}, range(N)),
        ({"fps": 5}, range(0, N, 6)),
        ({"fps": 7.5}, range(0, N, 4)),
        ({"fps": 0.1}, [0]),
        ({"fps": None, "start": 0.7}, range(21, N)),
        ({"fps": None, "end": 0.7}, range(21)),
        ({"fps": None, "end": 2}, range(N)),
        ({"fps": None, "start": 1 / 30, "end": 2 / 30}, [1]),
        ({"fps": 10, "start": 0.1, "end": 0.4}, [3, 6, 9]),
        ({"fps": 10, "start": 1.5}, range(45, N, 3)),
        ({"fps": 2, "repeat_times": 3}, [0, 15, 30, 45] * 3),
        ({"fps": 2, "repeat_times": 3, "start": 3, "end": 9}, [45, 0, 15, 30, 45, 0]),
        ({"fps": 2, "repeat_times": 2, "start": 6}, [30, 45]),
        ({"fps": None, "repeat_times": 2, "end": 62}, [*range(N), 0, 1]),
    ],
)
def test_which_frames_are_loaded(video, kind, options, expected):
    assert numbers(load_video(video(kind), **options)) == list(expected)


@pytest.mark.parametrize("suffix", sample(["mp4", "mkv"], ["mp4"]))
def test_no_drift_at_29_97(video, suffix):
    path = video(f"long.{suffix}", n=3000, rate=NTSC, size=(32, 32))  # 100.1 s, 3 frames of drift
    for fps, start, count in [(1, 0, 101), (5, 0, 501), (30, 90, 303), (0.3, 0, 31)]:
        got = np.array(numbers(load_video(path, fps=fps, start=start)))
        assert len(got) == count
        assert np.abs(got - (start + np.arange(count) / fps) * float(NTSC)).max() < 1.001
    assert numbers(load_video(path, fps=float(NTSC) / 10)) == list(range(0, 3000, 10))


def test_a_higher_rate_repeats_frames(video):
    got = numbers(load_video(video(), fps=90))
    assert len(got) == 3 * N
    assert got[::3] == list(range(N))
    assert got == sorted(got)


@pytest.mark.parametrize("kind", ["uneven.mp4", "uneven.mkv", "uneven.avi"])
def test_a_variable_rate_is_resampled_by_time(video, kind):
    got = numbers(load_video(video(kind), fps=10))
    assert len(got) > UNEVEN[-1] // 3
    for k, n in enumerate(got):  # no other frame lies between the one given and its moment
        assert [-math.inf, *UNEVEN][n] < 3 * k < [*UNEVEN, math.inf][n + 1]
    within = [n for n, tick in enumerate(UNEVEN) if UNEVEN[10] <= tick < UNEVEN[30]]
    span = {"start": UNEVEN[10] / 30, "end": UNEVEN[30] / 30}
    assert numbers(load_video(video(kind), fps=None, **span)) == within


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"fps": 3}, [0, 10, 20, 30, 40, 50]),
        ({"fps": None, "start": 1, "end": 1.2}, [30, 31, 32, 33, 34, 35]),
        ({"fps": 2, "repeat_times": 2, "start": 1, "end": 6}, [15, 30, 45, 0, 15]),
    ],
)
def test_a_window_reaches_every_position(video, options, frames):
    def draw():
        generator = np.random.default_rng(0)
        clips = (load_video(video(), window=4, generator=generator, **options) for _ in range(20))
        return [tuple(numbers(clip)) for clip in clips]

    assert set(drawn := draw()) == {tuple(frames[k : k + 4]) for k in range(len(frames) - 3)}
    assert draw() == drawn


def test_a_window_loops_a_short_video(video):
    got = numbers(load_video(video(), fps=2, window=11))
    assert got == [(got[0] + 15 * k) % N for k in range(11)]
    assert numbers(load_video(video(), fps=None, window=N)) == list(range(N))


def test_a_window_of_a_huge_repeat_is_small(video):
    got = numbers(load_video(video(), fps=None, window=3, repeat_times=10**9))
    assert got == [(got[0] + k) % N for k in range(3)]


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"resize": 24}, (24, 32)),
        ({"resize": 96}, (96, 128)),
        ({"resize": (31, 17)}, (31, 17)),
        ({"crop": 48}, (48, 48)),
        ({"resize": 96, "crop": (90, 121)}, (90, 121)),
    ],
)
def test_sizes(video, options, size):
    clip = load_video(video(), fps=2, **options)
    assert clip.shape == (4, *size, 3)
    assert numbers(clip) == [0, 15, 30, 45]
    assert tuple(VideoReader(video(), **options).size) == size


def test_the_crop_is_central_and_follows_the_resize(video):
    whole = load_video(video(), resize=24)
    assert_array_equal(load_video(video(), resize=24, crop=(10, 20)), whole[:, 7:17, 6:26])


def test_a_folder_holding_a_video(video, tmp_path):
    folder = tmp_path / "day [1]"
    folder.mkdir()
    (folder / "notes.txt").write_text("quiet")
    with pytest.raises(DataError, match="day"):
        load_video(folder)
    shutil.copy(video("h264.mkv"), folder / "video.mkv")
    for arguments in [(folder,), ("day [1]", tmp_path), ("video.mkv", str(folder))]:
        assert numbers(load_video(*arguments)) == [0, 30]


@pytest.mark.parametrize(
    "options",
    [
        *({"start": start} for start in (2, 50, -1, math.nan, math.inf)),
        *({"end": end} for end in (2.5, 0, -1, math.nan)),
        *({"fps": fps} for fps in (0, -1, math.nan, math.inf, 1e13, "5")),
        *({"window": window} for window in (0, -1, 2.5)),
        *({"repeat_times": times} for times in (0, -1, 1.5)),
        *({"resize": resize} for resize in (0, -4, (10, 0), (1, 2, 3))),
        *({"crop": crop} for crop in (0, 49, (10, 65))),
        {"start": 1, "end": 0.5},
        {"resize": 24, "crop": 25},
        {"repeat_times": 2, "end": 5},
        {"repeat_times": 2, "start": 4},
        {"repeat_times": 2, "start": 0.5},
    ],
    ids=str,
)
def test_requests_that_make_no_sense(video, options):
    with pytest.raises(DataError):
        load_video(video(), **options)


@pytest.mark.parametrize("options", [{"repeat_times": 10**13}, {"window": 10**13}], ids=str)
def test_requests_too_large_for_memory(video, options):
    with pytest.raises(DataError, match="memory"):
        load_video(video(), **options)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="about glibc's heap")
def test_a_frame_reuses_the_pages_of_earlier_ones(tmp_path):
    script = """
import itertools, resource, sys, mouse_feats as mf
frames = iter(mf.VideoReader(sys.argv[1]))
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for frame in itertools.islice(frames, 40): pass
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    path = encode(tmp_path / "large.mp4", n=80, size=(1024, 1024))
    faults = int(subprocess.check_output([sys.executable, "-c", script, path]))
    assert faults < 40 * 768 / 4  # a picture fills 768 pages


def test_pictures_too_large_for_memory(video):
    with pytest.raises(DataError, match="memory"):
        load_video(video(), fps=10_000, resize=8000)  # 5 TB


# Bad files and literal paths


def refused(path):
    for read in (lambda: VideoReader(path)[:], lambda: load_video(path, fps=None)):
        with pytest.raises(DataError) as caught:
            read()
        assert path.name in str(caught.value)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "txt", "h264", "mjpeg"])
@pytest.mark.parametrize(
    "content",
    [None, b"", b"frame,x,y\n" * 500, bytes(5000), np.random.default_rng(0).bytes(5000)],
    ids=["missing", "empty", "text", "zeros", "noise"],
)
def test_files_that_are_not_video(tmp_path, suffix, content):
    path = tmp_path / f"bad.{suffix}"
    if content is not None:
        path.write_bytes(content)
    refused(path)


def test_sound_alone(tmp_path):
    refused(encode(tmp_path / "sound.mp4", n=0, sound=1))


CUT = "h264.mp4 faststart.mp4 fragments.mp4 mjpeg.mov h264.mkv ffv1.mkv vp9.webm h264.avi mjpeg.avi"


def packet_spans(path):
    with av.open(str(path)) as container:
        return [(p.pos, p.size) for p in container.demux(video=0) if p.size and p.pos is not None]


@pytest.mark.parametrize("frame", [1, 30, -1])
@pytest.mark.parametrize("kind", [*CUT.split(), "h264.ts", "h264.flv", "long_sound.mkv"])
def test_a_file_cut_within_a_frame(video, tmp_path, kind, frame):
    position, size = packet_spans(video(kind))[frame]
    path = tmp_path / kind
    path.write_bytes(video(kind).read_bytes()[: position + size // 2])
    refused(path)


@pytest.mark.parametrize("frame", [30, -1])
@pytest.mark.parametrize("kind", CUT.split())
def test_a_file_cut_between_frames(video, tmp_path, kind, frame):
    """Not MPEG-TS, which states no length: cut like this, it is a whole and shorter file."""
    path = tmp_path / kind
    path.write_bytes(video(kind).read_bytes()[: packet_spans(video(kind))[frame][0]])
    refused(path)


@pytest.mark.parametrize("kind", ["faststart.mp4", "h264.mkv", "vp9.webm", "mjpeg.avi"])
def test_a_download_whose_end_never_came(video, tmp_path, kind):
    data, path = video(kind).read_bytes(), tmp_path / kind
    path.write_bytes(data[: packet_spans(video(kind))[30][0]].ljust(len(data), b"\0"))
    refused(path)


@pytest.mark.parametrize(
    "kind",
    ["faststart.mp4", "h264.mkv", "mjpeg.mkv", "vp9.webm", "h264.avi", "mjpeg.avi", "h264.ts"],
)
def test_a_hole_never_shifts_later_frames(video, tmp_path, kind):
    data, path = bytearray(video(kind).read_bytes()), tmp_path / kind
    spans = packet_spans(video(kind))
    data[spans[26][0] : spans[30][0]] = bytes(spans[30][0] - spans[26][0])
    path.write_bytes(data)
    try:
        outcome = numbers([VideoReader(path)[50]])
    except DataError:
        outcome = "refused"
    assert outcome in ([50], "refused")


@pytest.mark.parametrize("kind", ["vp9.ivf", "raw.y4m", "h264.nut", "mjpeg.mjpeg", "mpeg2.mpg"])
def test_rarer_containers_cut_short(tmp_path, kind):
    path = encode(tmp_path / kind, kind.split(".")[0])
    assert numbers(VideoReader(path)[::-7]) == list(range(N))[::-7]
    os.truncate(path, path.stat().st_size * 5 // 9)
    refused(path)


def test_a_file_cut_after_it_was_opened(video, tmp_path):
    path = shutil.copy(video("h264.mkv"), tmp_path / "later.mkv")
    copy = pickle.dumps(VideoReader(path))
    os.truncate(path, packet_spans(path)[30][0])
    with pytest.raises(DataError, match="later"):
        pickle.loads(copy)[50]


NAMES = ["a b", "[1] (2) {3}", "мышь 鼠", "-i", "100%", "frame%03d", "a#b", "it's", "~"]
POSIX_NAMES = ["12:30", "file:other", "concat:other.mp4|other", "cache:other", "a?b*", "\udcff"]


@pytest.mark.parametrize("name", NAMES + POSIX_NAMES, ids=ascii)
def test_names_are_literal(video, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(video("three.mp4", n=3), "other.mp4")
    with pytest.raises(DataError):
        load_video(f"{name}.mp4")
    try:
        shutil.copy(video(), f"{name}.mp4")
    except OSError:
        pytest.skip("this file system has no such names")
    assert numbers(load_video(f"{name}.mp4")) == [0, 30]
    reader = VideoReader(f"{name}.mp4")
    monkeypatch.chdir(tmp_path.parent)
    assert numbers(pickle.loads(pickle.dumps(reader))[[59, 3]]) == [59, 3]


@pytest.mark.parametrize("suffix", ["mp4", "m3u8", "ffconcat"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{other}\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_is_not_followed(video, tmp_path, monkeypatch, text, suffix):
    monkeypatch.chdir(tmp_path)
    other, path = shutil.copy(video("h264.ts"), tmp_path / "other.ts"), tmp_path / f"list.{suffix}"
    path.write_text(text.format(other=other))
    refused(path)


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"),
    [
        ("y4m", "rawvideo", "yuv420p"),
        ("mjpeg", "mjpeg", "yuvj420p"),
        ("gif", "gif", "rgb8"),
        ("apng", "apng", "rgb24"),
        ("nut", "mpeg4", "yuv420p"),
        ("wmv", "wmv2", "yuv420p"),
        ("ivf", "libvpx", "yuv420p"),
    ],
)
def test_rarer_formats_read_whole_and_are_refused_cut(tmp_path, monkeypatch, suffix, codec, pixels):
    monkeypatch.setitem(CODECS, codec, (codec, {}))
    path = encode(tmp_path / f"whole.{suffix}", codec, n=15, rate=25, pixels=pixels)
    check_random_access(VideoReader(path), np.stack(list(plain(path))))
    cut = path.with_stem("cut")
    cut.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5 + 7])
    refused(cut)
