"""Videos that are unlike those of training are named, and others are not."""

import json
import warnings
from collections import Counter
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from test_behavior import PARTS, SMALL, recording, relabel

import mouse_feats as mf
from mouse_feats.data.likeness import Usual, departures, measure_tracks, usual_ranges
from mouse_feats.data.provenance import read_provenance
from mouse_feats.data.tracking_errors import body_length
from mouse_feats.data.tracks import Tracks

RELEASED = Path(__file__).parent / "released/0.1.0"


def moved(tracks, xy):
    return Tracks(xy.astype(np.float32), tracks.mice, tracks.bodyparts)


def without(tracks, part):
    gone = np.array(tracks.bodyparts) == part
    return moved(tracks, np.where(gone[:, None], np.nan, tracks.xy))


def learn(videos, lab="A"):
    return usual_ranges([(lab, measure_tracks(one, 30)) for one in videos], PARTS)


def named(tracks, usual, fps=30):
    return {one.measure for one in departures(measure_tracks(tracks, fps), usual)}


@pytest.fixture(scope="module")
def made():
    return [recording(k, seconds=240) for k in range(7)]


@pytest.fixture(scope="module")
def tracks(made):
    return [one.tracks for one in made]


@pytest.mark.parametrize("count", range(1, 7))
def test_a_camera_changes_nothing_however_few_the_training_videos(tracks, count):
    usual, new = learn(tracks[:count]), tracks[6]
    assert not named(new, usual)
    assert not named(moved(new, new.xy @ np.array([[0.3, 0.4], [-0.4, 0.3]]) + 900), usual)
    for fps in (10, 25, 120):
        assert not named(recording(6, seconds=240, fps=fps).tracks, usual, fps)
    assert all(named(without(new, part), usual) == {"parts"} for part in PARTS)


def test_each_fault_is_named(tracks):
    usual, new, rng = learn(tracks[:6]), tracks[6], np.random.default_rng(0)
    chance, frames = rng.random((*new.xy.shape[:3], 1)), np.arange(len(new.xy))

    def filled(track):
        kept = ~np.isnan(track) & (frames % 100 > 12)
        return np.interp(frames, frames[kept], track[kept])

    for measure, xy in {
        "jitter": new.xy + rng.normal(0, 4, new.xy.shape),
        "coverage": np.where(chance < 0.3, np.nan, new.xy),
        "stray points": new.xy + 150 * (chance < 0.02),
        "straight stretches": np.apply_along_axis(filled, 0, new.xy),
    }.items():
        assert measure in named(moved(new, xy), usual)
    new = recording(6, seconds=480).tracks  # still four minutes long at twice the rate
    for fps, word in ((15, "too low"), (60, "too high")):
        assert any(word in one.cause for one in departures(measure_tracks(new, fps), usual))


def test_each_lab_and_skeleton_has_its_own_ranges(tracks):
    noise = np.random.default_rng(0).normal(0, 5, tracks[0].xy.shape)
    noisy = [moved(one, one.xy + noise) for one in tracks]
    short = [Tracks(one.xy[:, :, 1:], one.mice, one.bodyparts[1:]) for one in tracks]
    usual = learn(tracks[:3] + short[:3]) + learn(noisy[:3], "B")
    assert not any(named(own[6], usual) for own in (tracks, noisy, short))
    assert named(noisy[6], usual[:2])
    assert named(without(tracks[6], "tail_base"), usual) == {"parts"}


def test_objects_and_unread_parts_are_left_out(tracks):
    new = tracks[6]
    cup = np.full_like(new.xy[:, :1], np.nan)
    cup[:, :, 0] = 100
    furnished = Tracks(np.hstack([new.xy, cup, cup + 50]), (1, 2, 3, 4), new.bodyparts)
    assert measure_tracks(furnished, 30) == measure_tracks(new, 30)
    longer = np.concatenate([new.xy, new.xy[:, :, :1] + 300], 2)
    longer = Tracks(longer, new.mice, (*new.bodyparts, "cable"))
    assert measure_tracks(longer, 30, PARTS) == measure_tracks(new, 30)


def test_clips_of_two_seconds_are_flagged_only_for_a_missing_part(tracks):
    clips = [moved(one, xy) for one in tracks[:4] for xy in np.split(one.xy, 120)]
    for usual in (learn(clips[:360]), learn(tracks[:3])):
        assert not any(named(clip, usual) for clip in clips[360:])
        headless = Tracks(clips[-1].xy[:, :, 1:], clips[-1].mice, tuple(PARTS[1:]))
        assert named(headless, usual) == {"parts"}


SHAPES = st.tuples(st.integers(1, 70), st.integers(1, 3), st.integers(1, 4), st.just(2))
POINTS = arrays(np.float32, SHAPES, elements=st.sampled_from([np.nan, 0, 1, 7, 500]))


@pytest.mark.filterwarnings("error")
@given(POINTS, st.sampled_from([0.5, 2, 30]))
def test_any_tracks_give_ranges_that_can_be_stored_and_are_like_themselves(xy, fps):
    _, mice, parts, _ = xy.shape
    tracks = Tracks(xy, tuple(range(1, mice + 1)), tuple(PARTS[:parts]))
    own = measure_tracks(tracks, fps)
    stored = [one.model_dump() for one in usual_ranges([("A", own)], PARTS)]
    usual = [Usual(**one) for one in json.loads(json.dumps(stored, allow_nan=False))]
    assert not departures(own, usual)
    assert not measure_tracks(tracks, fps, ["other"]).coverage

    pairs = (np.hypot(*(xy[:, :, j] - xy[:, :, k]).T) for j, k in combinations(range(parts), 2))
    longest = max((np.nanmedian(d) for d in pairs if not np.isnan(d).all()), default=0)
    np.testing.assert_allclose(body_length(tracks), longest or np.nan, 1e-5)


@pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
def test_predict_check_and_the_report_name_the_same_videos(made, cli):
    mf.write_dataset("data", made[:4])
    new = [relabel(one, dose="none") for one in made[4:5]]
    new += [relabel(made[5], dose="high", frames_per_second=15)]
    new += [replace(relabel(made[6], dose="high"), tracks=without(made[6].tracks, "nose"))]
    mf.write_dataset("data", new, "test")
    run = mf.train("data", "run", steps=40, **SMALL)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        bouts = mf.predict("run", "data", progress=False)
    (note,) = [str(one.message) for one in said if "lack" in str(one.message)]
    assert note.startswith("2 videos are unlike")
    assert all(words in note for words in ("frame rate may be too low", "(tempo)", "(no nose)"))
    flags = {v.video_id: [one.measure for one in v.unlike] for v in read_provenance(bouts).videos}
    assert flags == {4: [], 5: ["tempo"], 6: ["parts"]}
    decoded = mf.to_bouts(mf.predict_proba(run, "data", progress=False), run)
    assert read_provenance(decoded).videos == read_provenance(bouts).videos

    found = json.loads(cli("check data --run run --split test --json"))["warnings"]
    assert [one["video_id"] for one in found if one["kind"] == "unlike"] == [5, 6]

    with pytest.warns(mf.DataWarning, match=r"one group \(high: 2 of 2, none: 0 of 1\)"):
        report = mf.report("data", bouts, "r.html", compare="dose", progress=False)
    assert report.tables["unlike"]["video_id"].tolist() == [5, 6]
    assert "2 videos lay outside the range" in report.methods
    page = report.page.read_text("utf-8")
    assert all(words in page for words in ("Unlike training", "one group", "2 videos are unlike"))

    run.learnt.usual_tracks = []  # as in an older run
    with pytest.warns(mf.DataWarning, match="lack body parts that training had, which costs"):
        assert not any(v.unlike for v in read_provenance(mf.predict(run, "data")).videos)


def test_check_says_that_a_released_run_has_no_ranges():
    with pytest.warns(mf.DataWarning, match="no record of what its tracks were like"):
        audit = mf.check_dataset(RELEASED / "data", run=RELEASED / "run")
    assert "unlike" not in {*audit.findings["kind"]}


@pytest.mark.slow
def test_real_videos_are_flagged_only_when_spoilt(shared):
    flagged, tried = Counter(), Counter()
    for name in ("rats", "solo_3d", "objects"):
        train, test = (mf.load_dataset(shared / "data" / name, s) for s in ("train", "test"))
        parts = train[0].bodyparts
        usual = usual_ranges([(v.lab_id, measure_tracks(v.tracks(), v.fps)) for v in train], parts)
        for video in test:
            own, fps = video.tracks(), video.fps
            cases = [
                ("clean", own, fps),
                ("half rate", own, fps / 2),
                ("double rate", own, fps * 2),
            ]
            for how, tracks, rate in cases + [("part gone", without(own, p), fps) for p in parts]:
                found = bool(named(tracks, usual, rate))
                flagged.update({how: found, (name, how): found})
                tried.update([how, (name, how)])
    print(*(f"{key}: {flagged[key]} of {count}" for key, count in tried.items()), sep="\n")
    assert flagged["clean"] <= 0.1 * tried["clean"]
    assert all(flagged[how] >= 0.9 * tried[how] for how in ("half rate", "part gone"))


def test_a_run_of_short_clips_still_judges_a_long_video(tracks):
    clips = [moved(one, one.xy[k : k + 60]) for one in tracks[:2] for k in range(0, 7200, 60)]
    usual, new = learn(clips), tracks[-1]
    assert not named(new, usual)
    noise = np.random.default_rng(0).normal(0, 10, new.xy.shape)
    assert "jitter" in named(moved(new, new.xy + noise), usual)
