"""Suggested clips, against a per-frame account of what is scored, seen and inside the trial."""

import tempfile
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.data.bouts import Behavior
from mouse_feats.data.clip_lists import CLIP_COLUMNS, clips_in, read_clip_list
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.labeling.pool import Pool, clip_pool
from mouse_feats.labeling.suggest import _turns, draw_clips

FPS, FRAMES, TRIAL = 10, 400, (15, 385)
KINDS = {"rear": {"solo": "all"}, "meet": {"undirected": "all"}, "bite": {}}


def walkers(mice, parts=2, objects=0, away=None, **row):
    "An unscored video. The last mouse is `away` for these frames."
    xy = np.random.default_rng(0).normal(size=(FRAMES, mice + objects, parts, 2)).cumsum(0)
    xy[:, mice:] = 5
    if away:
        xy[slice(*away), mice - 1] = np.nan
    slots = tuple(range(1, mice + objects + 1))
    tracks = mf.Tracks(np.float32(xy), slots, tuple(f"p{k}" for k in range(parts)))
    facts = {"lab_id": "lab", "video_id": 1, "frames_per_second": FPS, "object_slots": slots[mice:]}
    trial = {"trial_start_s": TRIAL[0] / FPS, "trial_stop_s": TRIAL[1] / FPS}
    return mf.Recording(facts | trial | row, tracks)


def known_frames(video):
    known = {behavior: np.zeros(FRAMES, bool) for behavior in video.looks_for}
    for behavior, own in known.items():
        for span in video.scored_for(behavior):
            own[slice(*span)] = True
    return known


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    mice=st.integers(1, 4),
    parts=st.sampled_from([1, 3]),
    objects=st.integers(0, 2),
    away=st.sampled_from([None, (0, 130), (100, 300)]),
    rounds=st.lists(
        st.tuples(st.sets(st.sampled_from([*KINDS]), min_size=1), st.sampled_from([1, 2.5, 3])),
        min_size=2,
        max_size=3,
    ),
)
def test_rounds_of_clips_are_accepted_and_cover_nothing_scored(mice, parts, objects, away, rounds):
    kinds = KINDS if mice + objects > 1 else {"rear": KINDS["rear"]}
    with tempfile.TemporaryDirectory() as folder:
        videos = mf.write_dataset(folder, [walkers(mice, parts, objects, away)])
        first = pd.DataFrame({"video_id": [1], "start_frame": 40, "stop_frame": 47})
        for action, kind in kinds.items():
            mf.add_labels(videos, None, first, actions=action, **kind)
        for seed, (wanted, seconds) in enumerate(rounds):
            actions = sorted(wanted & {*kinds}) or ["rear"]
            how = {"actions": actions, "seconds": seconds, "seed": seed, "progress": False}
            clips = mf.suggest_clips(videos, minutes=0.05, **how)
            video, used = videos[0], np.zeros(FRAMES, int)
            before = known_frames(video)
            for clip in clips_in(read_clip_list(clips, videos)):
                used[clip.start : clip.stop] += 1
                asked = [b for b in before if b.action in actions]
                asked = [b for b in asked if clip.covers(b, b.action == "meet")]
                assert not any(before[b][clip.start : clip.stop].any() for b in asked)
                gone = away and clip.start < away[1] and away[0] < clip.stop
                assert any(not gone or mice not in b[:2] for b in asked)
            assert used.max() == 1
            assert 3 - seconds < used.sum() / FPS == used[slice(*TRIAL)].sum() / FPS <= 3
            mf.add_labels(videos, None, clips, actions=actions)
            after = known_frames(videos[0])
            assert (np.any([after[b] & ~before[b] for b in before], 0) == used).all()


@pytest.mark.parametrize(("mice", "objects"), [(1, 0), (1, 1), (1, 2), (2, 0), (4, 1)])
def test_clips_of_fresh_tracks_take_an_action_of_any_kind(tmp_path, mice, objects):
    videos = mf.write_dataset(tmp_path, [walkers(mice, objects=objects)])
    clips = mf.suggest_clips(videos, minutes=0.25, progress=False)
    assert len(clips) == 5
    assert clips["agent_id"].isna().all() == (mice == 2)
    for action, kind in [*KINDS.items()][: 3 if mice + objects > 1 else 1]:
        mf.add_labels(videos, None, clips, actions=action, **kind)
        known = [own for b, own in known_frames(videos[0]).items() if b.action == action]
        assert np.any(known, 0).sum() == 15 * FPS


def test_a_pair_that_is_scored_throughout_leaves_the_others(tmp_path):
    videos = mf.write_dataset(tmp_path, [walkers(1, objects=2)])
    whole = {"video_id": [1], "start_frame": 0, "stop_frame": FRAMES}
    mf.add_labels(videos, None, pd.DataFrame(whole).assign(target_id="mouse2"), actions="explore")
    clips = mf.suggest_clips(videos, minutes=0.1, progress=False)
    assert clips[["agent_id", "target_id"]].to_numpy().tolist() == [["mouse1", "mouse3"]] * 2


def test_a_rare_action_gets_its_turn_and_held_out_videos_a_fair_sample():
    unsure = np.full((1200, 2), 1e-4, np.float32)
    unsure[:500, 0] = unsure[980:1001, 1] = 0.9
    clips = pd.DataFrame({"video_id": 1, "start_frame": range(1200), "seconds": 3})
    motion = np.random.default_rng(0).normal(size=(1200, 10)).astype(np.float32)
    pool = Pool(clips.assign(held_out=clips.index >= 1000), motion, ["a", "b"], unsure / 2, unsure)
    drawn = pd.Series(dict(draw_clips(pool, _turns(pool, None, 0), seconds=72, seed=0)))
    rows = {reason[:11]: own.index for reason, own in drawn.groupby(drawn)}
    assert [len(rows[key]) for key in ("unsure of a", "unsure of b", "at random, ")] == [10, 10, 4]
    assert rows["unsure of a"].max() < 500
    assert 980 <= rows["unsure of b"].min() < rows["unsure of b"].max() < 1000
    assert rows["at random, "].min() >= 1000
    assert len(dict(draw_clips(pool, _turns(pool, None, 0), seconds=9000, seed=0))) == 1200


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    "A run, and other videos that nobody has scored."
    root = tmp_path_factory.mktemp("suggest")
    made = [
        simulate_recording(seed=k, video_id=k, labeled=["chase", "sniff"], video_name=f"={k}")
        for k in range(4)
    ]
    small = {"steps": 30, "model": {"members": 1, "width": 16, "depth": 2}, "progress": False}
    with warnings.catch_warnings(action="ignore"):
        mf.train(mf.write_dataset(root / "known", made[:3]), root / "run", **small)
    fresh = replace(made[3], row={**made[3].row, "behaviors_labeled": []}, bouts=None)
    return root / "run", mf.write_dataset(root / "fresh", [fresh])


@pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
def test_the_pool_holds_the_means_of_predict_proba(trained):
    run, videos = mf.load_run(trained[0]), trained[1]
    for rule in run.learnt.tuning.pooled.values():
        rule.unlearnt = ""
    pool, table = clip_pool(videos, run), mf.predict_proba(run, videos)
    means = table.groupby([table["frame"] // 90, "agent_id"], observed=True)[pool.actions].mean()
    np.testing.assert_allclose(pool.chance, means.groupby(level=0).max(), atol=1e-5)


@pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
def test_held_out_videos_are_known_by_their_tracks(trained, tmp_path):
    run = mf.load_run(trained[0])
    made = [replace(simulate_recording(seed=k, video_id=2 - k), bouts=None) for k in range(3)]
    clips = clip_pool(mf.write_dataset(tmp_path, made), run).clips
    held = {2 - k for k in run.learnt.held_out_videos}
    assert {*clips["video_id"][clips["held_out"]]} == held != set()


def test_actions_that_a_run_failed_to_learn_or_never_saw_get_clips(trained):
    run, videos = mf.load_run(trained[0]), trained[1]
    run.learnt.tuning.pooled["chase"].unlearnt = "too few bouts"
    with pytest.warns(mf.DataWarning, match="never seen dig"):
        clips = mf.suggest_clips(videos, run, minutes=0.2, actions="Chase,dig", progress=False)
    assert Counter(clips["reason"]) == {"may show chase": 2, "unlike the other clips": 2}


@pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
def test_the_command_writes_a_list_that_is_repeatable_and_kept(trained, tmp_path, capsys):
    (run, videos), out = trained, tmp_path / "clips.csv"
    command = [
        "suggest",
        str(videos.root),
        "--minutes",
        "0.3",
        "--run",
        str(run),
        "--out",
        str(out),
    ]
    assert not main(command)
    first = out.read_text()
    assert first.splitlines()[0] == ",".join([*CLIP_COLUMNS, "video_name"])
    assert len(read_clip_list(out, videos)) == 6
    assert main([*command, "--seed", "1"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert not main([*command, "--overwrite"])
    assert out.read_text() == first
    assert not main([*command, "--overwrite", "--seed", "1"])
    assert out.read_text() != first


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"minutes": 0.01}, "no time for clips of 3 s"),
        ({"minutes": float("nan")}, "minutes is nan"),
        ({"minutes": float("inf")}, "minutes is inf"),
        ({"seconds": 0}, "seconds is 0"),
        ({"seconds": 50}, "no 50 s inside a trial"),
        ({"seed": -1}, "seed is -1"),
        ({"out": "clips.xlsx"}, "ends in .csv"),
    ],
)
def test_bad_requests_are_named(tmp_path, given, said):
    videos = mf.write_dataset(tmp_path, [walkers(2)])
    with pytest.raises(mf.DataError, match=said):
        mf.suggest_clips(videos, **{"minutes": 1, "progress": False} | given)


def test_a_scored_video_has_clips_only_for_a_new_action(tmp_path):
    videos = mf.write_dataset(tmp_path, [simulate_recording(seconds=12, labeled=["chase"])])
    with pytest.raises(mf.DataError, match=r"nothing is scored for chase.*--actions"):
        mf.suggest_clips(videos, minutes=1, progress=False)
    with pytest.warns(mf.DataWarning, match="Only 0.2 of the 1 minutes"):
        clips = mf.suggest_clips(videos, minutes=1, actions="dig", progress=False)
    mf.add_labels(videos, None, clips, actions="dig", solo="dig")
    assert videos[0].scored_for(Behavior(2, 2, "dig")) == ((0, 360),)
