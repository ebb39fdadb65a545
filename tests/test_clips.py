"""Clips and rendered videos, checked from the pixels that PyAV alone decodes."""

import re
import shutil

import av
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from mouse_feats.cli import main
from mouse_feats.core.errors import DataError
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.dataset import Dataset
from mouse_feats.data.drawing import AGENT_COLOR, TARGET_COLOR, draw_skeleton, skeleton_edges
from mouse_feats.data.simulate import simulate_dataset
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.review.clips import cut_clips, read_clips

FEW = {"videos_per_lab": 1, "test_videos_per_lab": 0, "seconds": 2}
FLOOR, GREEN, BAR = (158, 154, 146), (0, 158, 115), 76
AGENT, TARGET = ImageColor.getrgb(AGENT_COLOR), ImageColor.getrgb(TARGET_COLOR)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return simulate_dataset(tmp_path_factory.mktemp("filmed"), render=True, **FEW)


def decode(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def bouts(*rows, **columns):
    return pd.DataFrame(rows or [(103, 1, 2, "chase", 10, 12)], columns=BOUT_COLUMNS).assign(
        **columns
    )


def near(pixels, color, within=60):
    return np.abs(pixels.astype(np.int16) - color).max(axis=-1) < within


def under(frame, points):
    x, y = points[np.isfinite(points).all(axis=-1)].astype(int).T
    return frame[y, x]


def edited(videos, **columns):
    return Dataset(videos.table.assign(**columns), videos.root, videos.split)


def test_rendering_changes_no_track_and_its_paths_are_relative(videos, tmp_path):
    for filmed, plain in zip(videos, simulate_dataset(tmp_path, **FEW), strict=True):
        np.testing.assert_array_equal(filmed.tracks().xy, plain.tracks().xy)
        assert filmed.fact("video_path") == f"videos/{filmed.video_id}.mp4"
        assert plain.video_path is None
    with pytest.raises(DataError, match="no video 7 to render"):
        simulate_dataset(tmp_path / "other", render=[7], **FEW)


@pytest.mark.parametrize("video_id", [101, 102, 103])
def test_tracked_points_land_on_the_rendered_animals(videos, video_id):
    video = videos.video(video_id)
    film, tracks = decode(video.video_path), video.tracks()
    xy = tracks.xy[:, :, [part != "tail_tip" for part in tracks.bodyparts]]
    assert len(film) == len(xy)

    def on_a_mouse(points):
        pixels = np.concatenate([under(*pair) for pair in zip(film, points, strict=True)])
        return 1 - (near(pixels, FLOOR, 25) | near(pixels, (104, 106, 110), 12)).mean()

    assert on_a_mouse(xy) > 0.93
    assert on_a_mouse(xy - video.fact("pix_per_cm_approx")) < 0.75


@pytest.mark.parametrize("video_id", [101, 103])  # one is scaled down, and one up
def test_drawn_points_land_on_the_right_animals_in_the_right_frames(videos, video_id, tmp_path):
    video = videos.video(video_id)
    table = cut_clips(videos, bouts((video_id, 2, 1, "chase", 12, 18)), tmp_path, pad_seconds=0.2)
    pad = round(0.2 * video.fps)
    shown = range(12 - pad, 18 + pad)
    assert table.loc[0, ["clip_start_frame", "clip_stop_frame"]].tolist() == [12 - pad, 18 + pad]
    clip, film, xy = (
        decode(tmp_path / table["file"][0]),
        decode(video.video_path),
        video.tracks().xy,
    )
    hits = {"agent": [], "target": [], "fur": [], "film": []}
    for t, frame in zip(shown, clip, strict=True):
        picture = frame[BAR:]
        scale = np.divide(picture.shape[1::-1], film[t].shape[1::-1])
        hits["agent"] += list(near(under(picture, xy[t, 1] * scale), AGENT))
        hits["target"] += list(near(under(picture, xy[t, 0] * scale), TARGET))
        hits["fur"] += list(under(film[t], xy[t, :2]).max(axis=1) < 125)
        # The dark fur in the clip is where this very frame of the film has it.
        fur = np.argwhere(near(picture, (38, 35, 36), 8))[:, ::-1] + 0.5
        errors = [under(film[k], fur / scale).mean() for k in (t - 1, t, t + 1)]
        hits["film"].append(np.argmin(errors) == 1)
        assert near(picture[-2, 100], GREEN, 40) == (12 <= t < 18)
    assert min(np.mean(found) for found in hits.values()) > 0.85, hits


def test_a_plain_arena_takes_any_skeleton_units_and_names(tmp_path):
    xy = np.float32([[[-9, -5], [-8, -5], [-7, -4]], [[3, 1], [4, 1], [5, 2]]]) + np.zeros(
        (6, 1, 1, 1), np.float32
    )
    xy[2], xy[3:, 1] = np.nan, np.nan
    row = {"lab_id": "L", "video_id": 1, "frames_per_second": 29.97, "mouse1_name": "Мышь\n$x$"}
    videos = write_dataset(tmp_path / "d", [Recording(row, Tracks(xy, (1, 2), ("p", "q", "r")))])
    actions = ["../../up", "=1+1", "嗅ぐ", "x" * 300]
    rows = [(1, 1, 2, action, 2 * (k % 3), 2 * (k % 3) + 1) for k, action in enumerate(actions)]
    out = tmp_path / "a [b] ü"
    table = cut_clips(videos, bouts(*rows), out, pad_seconds=0)
    assert sorted(read_clips(out)["action"]) == sorted(actions)
    assert sorted(path.name for path in out.glob("*.mp4")) == table["file"].tolist()
    assert all(re.fullmatch(r"[\w.-]{1,100}", name, re.ASCII) for name in table["file"])
    (frame,) = decode(out / table["file"][0])
    left, right = np.hsplit(frame[BAR:], 2)
    assert near(left, AGENT).any()
    assert near(right, TARGET).any()
    assert not near(right, AGENT).any()


def test_choosing_and_overwriting(videos, tmp_path):
    rows = [(103, 1, 2, action, k, k + 1) for k, action in enumerate("aaaab")]
    table = bouts(*rows, confidence=[0.5, np.nan, 0.9, 0.1, 0.3])
    (tmp_path / "mine.mp4").write_text("mine")

    def starts(table, **options):
        clips = cut_clips(videos, table, tmp_path, pad_seconds=0, overwrite=True, **options)
        assert {path.name for path in tmp_path.glob("*.mp4")} == {"mine.mp4", *clips["file"]}
        assert read_clips(tmp_path)["file"].tolist() == clips["file"].tolist()
        return clips["start_frame"].tolist()

    assert starts(table, count=2) == [2, 0, 4]
    assert starts(table, count=2, choose="least", actions=["a"]) == [3, 0]
    sample = {"count": 1, "actions": ["a"]}
    drawn = [starts(table, choose="random", seed=seed, **sample) for seed in (0, 1)]
    assert drawn[0] != drawn[1]
    assert starts(bouts(*rows), **sample) == drawn[0]
    assert starts(table[:0]) == []


@pytest.mark.parametrize(
    ("columns", "table", "options", "message"),
    [
        ({"video_path": "gone.mp4"}, bouts(), {}, "gone.mp4 is missing"),
        ({"video_path": "videos/102.mp4"}, bouts(), {}, "has 50 frames, but its tracks have 30"),
        ({"cnt_frames": 99}, bouts(), {}, "has 30 frames, but its tracks have 99"),
        ({"video_width_pix": 500}, bouts(), {}, "384 x 384 pixels, but was tracked at 500 x 384"),
        ({"video_path": "train.csv"}, bouts(), {}, "train.csv"),
        ({}, bouts(video_id=5), {}, "bouts of video 5"),
        ({}, bouts(stop_frame=31), {}, "which has 30 frames"),
        ({}, bouts(target_id=9), {}, "tracks mice 1, 2, 3, 4"),
        ({}, bouts(confidence="high"), {}, "must be a number"),
        ({}, bouts(), {"choose": "least"}, "no confidence"),
        ({}, bouts(), {"choose": "best"}, "most, least or random"),
        ({}, bouts(), {"actions": ["chas"]}, "Did you mean 'chase'"),
        ({}, bouts(), {"count": 0}, "count is 0"),
        ({}, bouts(), {"pad_seconds": np.nan}, "padding is nan"),
    ],
)
def test_bad_input_is_refused(videos, tmp_path, columns, table, options, message):
    with pytest.raises(DataError, match=message):
        cut_clips(edited(videos, **columns), table, tmp_path, **options)
    assert {path.name for path in tmp_path.iterdir()} <= {".lock"}


def test_a_film_too_small_for_its_tracks_is_refused_with_no_stated_size(videos, tmp_path):
    row = {"lab_id": "L", "video_id": 103, "frames_per_second": 15, "video_path": "small.mp4"}
    own = videos.video(103).tracks()
    large = write_dataset(tmp_path, [Recording(row, Tracks(own.xy * 3, own.mice, own.bodyparts))])
    shutil.copy(videos.video(103).video_path, tmp_path / "small.mp4")
    with pytest.raises(DataError, match="points lie outside"):
        cut_clips(large, bouts(), tmp_path / "clips")


def test_the_command_keeps_earlier_clips_when_it_fails(videos, tmp_path, capsys):
    file, out = tmp_path / "bouts.csv", tmp_path / "out"
    command = ["clips", str(videos.root), str(file), "--out", str(out), "--pad-seconds", "0"]
    bouts().to_csv(file, index=False)
    assert main(command) == 0
    assert "Wrote 1 clip to" in capsys.readouterr().out
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    bouts((103, 1, 2, "a", 0, 1), (103, 1, 2, "b", 0, 99)).to_csv(file, index=False)
    for more, message in (([], "--overwrite"), (["--overwrite", "--all"], "has 30 frames")):
        assert main(command + more) == 1
        assert message in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


NAMES = ["Nose", "snout", "left_ear", "ear_right", "neck", "tail base", "paw", "b1", "b2", "尾"]


@given(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), st.integers(0, 99))
def test_any_skeleton_is_one_piece_and_missing_points_draw_nothing(parts, seed):
    xy = np.random.default_rng(seed).uniform(0, 50, (3, 2, len(parts), 2)).astype(np.float32)
    edges, joined = skeleton_edges(Tracks(xy, (1, 2), tuple(parts))), {0}
    for _ in parts:
        joined |= {k for edge in edges if joined & set(edge) for k in edge}
    assert joined == set(range(len(parts)))
    image = Image.new("RGB", (50, 50))
    draw_skeleton(image, xy[0, 0] * np.nan, edges)
    assert image.getbbox() is None


def test_bare_files_are_found_by_name_and_have_no_skeletons(videos, tmp_path):
    film = videos.video(103).video_path
    rows = bouts((1, 1, 2, "chase", 10, 12), video_name="103", video_path=videos[0].video_path)
    for k, given_as in enumerate((film, film.parent)):
        clips = cut_clips(given_as, rows, tmp_path / str(k), pad_seconds=0, progress=False)
        shown = decode(tmp_path / str(k) / clips["file"][0])
        assert len(shown) == 2
        assert near(shown[0][:BAR], AGENT).any()
        assert not near(shown[0][BAR:], AGENT).any()
        picture = Image.fromarray(shown[0][BAR:]).resize((60, 60), Image.Resampling.BOX)
        source = Image.fromarray(decode(film)[10]).resize((60, 60), Image.Resampling.BOX)
        assert np.abs(np.subtract(picture, source, dtype=int))[2:-2, 2:-2].max() < 25


def test_only_the_files_that_were_given_are_opened(videos, tmp_path):
    film = videos.video(103).video_path
    for day in ("monday", "tuesday"):
        (tmp_path / day).mkdir()
        shutil.copy(film, tmp_path / day / "cage.mp4")
    two = (1, 1, 1, "rear", 0, 2), (2, 1, 1, "rear", 0, 2)
    for where, rows, error in [
        ("monday", bouts(video_name="103", video_path=str(film)), "no video named '103'"),
        ("monday", bouts(video_name=str(film)), "no video named"),
        ("monday", bouts(video_name="../tuesday/cage"), "no video named"),
        ("monday", bouts(), "a video_name"),
        ("monday", bouts(*two, video_name="cage"), "one to one"),
        ("monday", bouts((1, 1, 1, "rear", 0, 31), video_name="cage"), "has 30 frames"),
        ("", bouts(video_name="cage"), "could be any of"),
    ]:
        with pytest.raises(DataError, match=error):
            cut_clips(tmp_path / where, rows, tmp_path / "out", progress=False)
    assert not list(tmp_path.glob("out/*.mp4"))


def test_a_bout_of_the_whole_scene_marks_no_animal_and_may_outlast_the_tracks(videos, tmp_path):
    video = videos.video(103)
    tracks = video.tracks()
    row = {"lab_id": "L", "video_id": 103, "frames_per_second": 15}
    short = Tracks(tracks.xy[:20], (5, 6, 7, 8), tracks.bodyparts)
    written = write_dataset(tmp_path / "data", [Recording(row, short, None)])
    dataset = edited(written, video_path=str(video.video_path), cnt_frames=None)
    rows = bouts((103, 1, 1, "similar", 18, 23), whole_scene=True)
    clips = cut_clips(dataset, rows, tmp_path / "clips", pad_seconds=0, progress=False)
    shown = decode(tmp_path / "clips" / clips["file"][0])
    assert len(shown) == 5
    assert not any(near(frame, AGENT).any() for frame in shown)


def test_padding_and_length_are_in_the_films_time(videos, tmp_path):
    """Ten frames a second up to frame 10, and two a second after it."""
    times = np.r_[np.arange(10) / 10, 1 + np.arange(20) / 2]
    row = {"lab_id": "L", "video_id": 103, "frames_per_second": 10}
    slowing = write_dataset(tmp_path, [Recording(row, videos.video(103).tracks(), times=times)])
    clips = cut_clips(slowing, bouts(), tmp_path / "clips", pad_seconds=0.5, progress=False)
    assert clips.loc[0, ["clip_start_frame", "clip_stop_frame"]].tolist() == [5, 13]
    with av.open(str(tmp_path / "clips" / clips["file"][0])) as file:
        assert file.duration / av.time_base == pytest.approx(2, abs=0.01)


def test_points_land_on_the_animals_of_a_film_with_wide_pixels(videos, tmp_path):
    video = videos.video(103)
    tracks = video.tracks()
    row = {**video.row, "video_path": str(video.video_path), "pixel_aspect": 2}
    square = Tracks(tracks.xy * np.float32([2, 1]), tracks.mice, tracks.bodyparts)
    wide = write_dataset(tmp_path, [Recording(row, square)])
    clips = cut_clips(wide, bouts(), tmp_path / "clips", pad_seconds=0, progress=False)
    picture = decode(tmp_path / "clips" / clips["file"][0])[0][BAR:]
    assert picture.shape[:2] == (384, 768)
    assert near(under(picture, square.xy[10, 0]), AGENT).mean() > 0.8
