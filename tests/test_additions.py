"""Additions of labels, against a plain model that holds a state for every frame."""

import copy
import itertools
import json
import multiprocessing
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mouse_feats as mf
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior, frame_states
from mouse_feats.data.writer import update_rows

FRAMES, MICE = 40, (1, 2, 3)
KINDS = {"chase": "directed", "huddle": "undirected", "rear": "solo", "dig": "solo"}
KINDS |= {"bite": "directed", "box": "undirected"}
FIRST = ["chase", "huddle", "rear"]
FLAGS = {"solo": ["rear", "dig"], "undirected": ["huddle", "box"]}


def behaviors(action):
    pairs = {
        "solo": zip(MICE, MICE, strict=True),
        "directed": itertools.permutations(MICE, 2),
        "undirected": itertools.combinations(MICE, 2),
    }
    return [Behavior(*pair, action) for pair in pairs[KINDS[action]]]


ALL = [behavior for action in KINDS for behavior in behaviors(action)]


def table(bouts):
    return pd.DataFrame([(v, *b.names, *span) for v, b, span in bouts], columns=BOUT_COLUMNS)


def clip_table(clips):
    columns = ["video_id", "agent_id", "target_id", "start_frame", "stop_frame"]
    return pd.DataFrame([(v, *pair, *span) for v, pair, span in clips], columns=columns)


def make(folder):
    "Video 1 is scored throughout, video 2 in part, and video 3 is freshly imported."
    xy = np.random.default_rng(0).uniform(0, 99, (3, FRAMES, 3, 1, 2)).astype(np.float32)
    looks = {"behaviors_labeled": [b for a in FIRST for b in behaviors(a)]}
    looks["undirected_actions"] = ["huddle"]
    rows = [looks, looks | {"scored_frames": [[10, 30]]}, {}]
    labels = table([(0, Behavior(1, 2, "chase"), (5, 25)), (0, Behavior(1, 3, "huddle"), (0, 40))])
    recordings = [
        mf.Recording(
            {"lab_id": "A", "video_id": k, "frames_per_second": 10, **row},
            mf.Tracks(xy[k - 1], MICE, ("nose",)),
            labels if row else None,
        )
        for k, row in enumerate(rows, 1)
    ]
    return mf.write_dataset(folder, recordings)


def states(videos):
    found = {}
    for video in videos:
        marks = {} if (bouts := video.bouts()) is None else video.by_behavior(bouts)
        for b in ALL:
            own = frame_states(marks.get(b, []), video.scored_for(b), np.arange(FRAMES))
            found[video.video_id, b] = own.tolist()
    return found


def first_model():
    model = {(v, b): [-1] * FRAMES for v in (1, 2, 3) for b in ALL}
    for (v, b), frames in model.items():
        for k in {1: range(FRAMES), 2: range(10, 30), 3: ()}[v] if b.action in FIRST else ():
            frames[k] = int(b == (1, 3, "huddle") or (b == (1, 2, "chase") and 5 <= k < 25))
    return model


def added(model, bouts, clips, actions):
    model = copy.deepcopy(model)
    for (v, b), frames in model.items():
        orders = [b[:2], b[1::-1]] if KINDS[b.action] == "undirected" else [b[:2]]
        for video, (agent, target), span in clips:
            mine = any(agent in (None, a) and target in (None, t) for a, t in orders)
            for k in range(*span) if video == v and mine and b.action in actions else ():
                frames[k] = int(any((w, c) == (v, b) and s[0] <= k < s[1] for w, c, s in bouts))
    return model


def files(folder):
    paths = Path(folder).glob("train*/**/*.parquet")
    return {path: path.read_bytes() for path in paths}


ids, mice = st.sampled_from([1, 2, 3]), st.sampled_from([None, *MICE])
spans = st.lists(st.integers(0, FRAMES), min_size=2, max_size=2, unique=True).map(sorted)
additions = st.tuples(
    st.lists(st.tuples(ids, st.sampled_from(ALL), spans), max_size=12),
    st.lists(st.tuples(ids, st.tuples(mice, mice), spans), min_size=1, max_size=3),
    st.lists(st.sampled_from([*KINDS]), min_size=1, unique=True),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.one_of(additions, additions, st.just("undo")), min_size=1, max_size=6))
def test_any_additions_and_undos_equal_a_model_of_frames(steps):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        videos, models = make(folder), [first_model()]
        at_first = files(folder)
        for step in steps:
            if step != "undo":
                bouts, clips, actions = step
                call = (videos, table(bouts), clip_table(clips))
                nothing = {key: [-1] * FRAMES for key in models[0]}
                if any(added(nothing, [], [clip], actions) == nothing for clip in clips):
                    with pytest.raises(mf.DataError, match="has none of the actions"):
                        mf.add_labels(*call, actions=actions, **FLAGS)
                else:
                    after, refusal = added(models[-1], bouts, clips, actions), ""
                    try:
                        mf.add_labels(*call, actions=actions, **FLAGS)
                        models.append(after)
                    except mf.DataError as error:
                        refusal = str(error)
                    if refusal:  # it could only have erased labels
                        assert "do not look for" in refusal
                        assert after == added(models[-1], [], clips, actions)
            elif len(models) > 1:
                mf.undo_labels(videos)
                models.pop()
            assert states(videos) == states(mf.load_dataset(folder)) == models[-1]
            assert len(mf.label_history(folder)) == len(models) - 1
        for _ in models[1:]:
            mf.undo_labels(folder)
        assert files(folder) == at_first
        assert states(mf.load_dataset(folder)) == models[0]


def version(folder):
    return json.loads((folder / "dataset.json").read_text())["format_version"]


def test_the_format_rises_only_when_format_1_cannot_say_it(tmp_path):
    videos = make(tmp_path)
    mf.add_labels(videos, None, clip_table([(v, (None, None), (0, 5)) for v in (1, 2, 3)]))
    assert version(tmp_path) == 1
    assert videos[2].looks_for == videos[0].looks_for
    mf.add_labels(videos, None, clip_table([(2, (1, 2), (30, 35))]))
    assert version(tmp_path) == 2


def test_a_fresh_video_takes_the_kinds_of_its_actions(tmp_path):
    videos = make(tmp_path)
    bouts = table([(3, Behavior(2, 1, "box"), (0, 4)), (3, Behavior(1, 1, "Rear"), (2, 4))])
    mf.add_labels(videos, bouts, clip_table([(3, (None, None), (0, 9))]), undirected="box")
    marks = videos[2].by_behavior(videos[2].bouts())
    assert marks == {(1, 2, "box"): [(0, 4)], (1, 1, "rear"): [(2, 4)]}
    with pytest.raises(mf.DataError, match="cannot be both directed and solo"):
        mf.add_labels(videos, None, clip_table([(3, (None, None), (0, 9))]), solo="chase")


def test_bouts_that_are_not_taken_are_named(tmp_path):
    bouts = table([(1, Behavior(1, 1, action), (0, 4)) for action in ("dig", "rear")])
    with pytest.warns(mf.DataWarning, match="1 bout.* not added.*mouse1,self,dig"):
        mf.add_labels(make(tmp_path), bouts, clip_table([(1, (None, None), (0, 9))]))


def test_an_audit_stays_one_and_suggested_time_is_marked(tmp_path):
    videos, chase = make(tmp_path), Behavior(1, 2, "chase")
    clips = clip_table([(2, (1, 2), (0, 5)), (2, (1, 2), (25, 35))])
    mf.add_labels(videos, None, clips.assign(reason="why", probability=[0.1, None]))
    mf.add_labels(videos, table([(2, chase, (0, 3))]), clips)
    assert videos[1].audited(chase) == ((0, 5),)
    assert videos[1].audited(Behavior(2, 1, "chase")) == ()
    assert videos[1].suggested[chase] == ((30, 35),)


def test_undo_keeps_a_later_change_of_labels_and_of_facts(tmp_path):
    videos, clips = make(tmp_path), clip_table([(2, (None, None), (0, 5))])
    mf.add_labels(videos, None, clips, by="=scorer")
    update_rows(tmp_path, "train", {2: {"genotype": "ko"}})
    assert mf.undo_labels(videos)["by"].item() == "=scorer"
    assert videos[1].fact("genotype") == "ko"
    mf.add_labels(videos, None, clips)
    update_rows(tmp_path, "train", {2: {"scored_frames": [[0, 20]]}})
    with pytest.raises(mf.DataError, match="have changed since addition 1"):
        mf.undo_labels(videos)


def add_some(folder, first):
    for k in range(first, FRAMES, 8):
        mf.add_labels(folder, None, clip_table([(3, (None, None), (k, k + 4))]))


def test_two_writers_at_once_lose_nothing(tmp_path):
    make(tmp_path)
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.starmap(add_some, [(tmp_path, 0), (tmp_path, 4)], 1)
    assert mf.load_dataset(tmp_path)[2].scored == ((0, FRAMES),)
    assert mf.label_history(tmp_path)["number"].tolist() == [*range(1, 11)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"video_id": 9}, "row 0: .* has no video 9"),
        ({"agent_id": "mouse7"}, "has no mouse7"),
        ({"agent_id": "intruder"}, "'intruder' is no animal"),
        ({"stop_frame": 0}, "must be after the start"),
        ({"stop_frame": 41}, "has 40 frames"),
        ({"probability": 2}, "at most 1"),
    ],
)
def test_a_bad_clip_changes_nothing(tmp_path, change, said):
    videos = make(tmp_path)
    with pytest.raises(mf.DataError, match=said):
        mf.add_labels(videos, None, clip_table([(2, (None, None), (0, 5))]).assign(**change))
    assert states(mf.load_dataset(tmp_path)) == first_model()


def test_bouts_of_a_new_action_alone_do_not_erase_the_others(tmp_path):
    make(tmp_path)
    before = mf.load_dataset(tmp_path, "train").bouts()
    dig = table([(1, Behavior(1, 1, "dig"), (6, 9))])
    with pytest.raises(mf.DataError, match="--actions dig"):
        mf.add_labels(tmp_path, dig, clip_table([(1, (None, None), (0, 20))]), solo="dig")
    assert mf.load_dataset(tmp_path, "train").bouts().equals(before)
