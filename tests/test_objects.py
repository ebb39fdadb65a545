"""Objects as targets, from import to report, on simulated files and on the real set."""

import json

import numpy as np
import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.core.errors import DataError
from mouse_feats.data.facts import animal_groups
from mouse_feats.data.presence import landmarks
from mouse_feats.data.tracks import Tracks
from mouse_feats.formats.reading import read_pose

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")

OBJECTS = {"obj_1": (100, 200), "obj_2": (300, 200)}
SETTINGS = {"fps": 10, "objects": [*OBJECTS], "solo": ["rear"], "progress": False}
TINY = {"steps": 2, "model": {"width": 8, "depth": 1, "members": 1}, "progress": False}
LAYOUTS = ["parts", "single", "individuals", "corners"]


def pose_file(path, layout="parts", seed=0, mice=("mouse",), objects=OBJECTS):
    """30 s in which mice walk to and fro over the objects. The first is hidden in frame 7."""
    rng, points = np.random.default_rng(seed), {}
    for k, mouse in enumerate(mice):
        x = 200 + 120 * np.sin(np.arange(300) / 16) + rng.normal(size=300)
        for part, ahead in (("snout", 20), ("centre", 0), ("tailbase", -20)):
            points[mouse, part] = x + ahead, 200 + 90 * k, 0.9 - 0.85 * (np.arange(300) == 7)
    for name, (x, y) in objects.items():
        if layout == "corners":
            points |= {("mouse", f"{name}_{s}"): (x + d, y, 1) for s, d in (("a", -9), ("b", 9))}
        else:
            owner = {"parts": ("mouse", name), "single": ("single", name)}
            points[owner.get(layout, (name, "top"))] = x, y, 1
    several = layout in ("single", "individuals")
    columns = {
        ("DLC", *key[1 - several :], coord): values
        for key, point in points.items()
        for coord, values in zip(("x", "y", "likelihood"), point, strict=True)
    }
    names = ["scorer", *["individuals"] * several, "bodyparts", "coords"]
    path.parent.mkdir(exist_ok=True)
    pd.DataFrame(columns).rename_axis(columns=names).to_csv(path)
    return path


EVENTS = [("explore", "obj_2", 2, 3.5), ("explore", "obj_1", 7, 8), ("rear", "", 10, 12)]


def boris_file(path, events=EVENTS, subject=""):
    rows = [[t, subject, code, modifier, ""] for code, modifier, *times in events for t in times]
    ethogram = {code: {"code": code, "type": "State event"} for code, *_ in events}
    seen = {path.stem: {"file": {"1": [f"{path.stem}.mp4"]}, "events": rows}}
    path.write_text(
        json.dumps({"behaviors_conf": ethogram, "subjects_conf": {}, "observations": seen})
    )
    return path


def imported(folder, layout="parts", events=EVENTS, subject="", mice=("mouse",), **settings):
    pose = pose_file(folder / "a.csv", layout, mice=mice)
    labels = boris_file(folder / "a.boris", events, subject)
    return mf.import_files(pose, folder / "study", labels=labels, **SETTINGS | settings).dataset


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_objects(tmp_path, layout):
    (video,) = imported(tmp_path, layout)
    tracks = video.tracks(["nose", "body_center", "tail_base"])
    assert (video.names[1:], video.objects, len(video.bodyparts)) == ([*OBJECTS], {2, 3}, 3)
    assert (tracks.xy[:, 1:, 1] == [*OBJECTS.values()]).all()
    assert np.isnan(tracks.xy[7, 0]).all(), "an object must not keep a hidden mouse in view"
    assert video.by_behavior(video.bouts()) == {
        (1, 3, "explore"): [(20, 35)],
        (1, 2, "explore"): [(70, 80)],
        (1, 1, "rear"): [(100, 120)],
    }
    assert {*mf.check_dataset(tmp_path / "study").findings["kind"]} == {"rare"}


def test_an_object_is_never_looked_for_as_an_agent(tmp_path):
    events = [*EVENTS, ("chase", "", 20, 21)]
    how = {"looked_for": ["explore", "rear", "chase"], "undirected": ["chase"]}
    (video,) = imported(tmp_path, "single", events, "a", ("a", "b"), **how)
    explore = {(a, b, "explore") for a in (1, 2) for b in (1, 2, 3, 4) if a != b}
    assert {*video.labeled} == explore | {(1, 1, "rear"), (2, 2, "rear"), (1, 2, "chase")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objects": ["obj_1", "obj_2", "obj3"]}, "--objects names 'obj3', which no file has"),
        ({"objects": ["mouse1"]}, "nothing but mouse1"),
        ({"subject": "obj_1"}, "'obj_1' is an object"),
        ({"events": [("explore", "", 1, 2)], "solo": []}, "has no target"),
        ({"events": [("explore", "2", 1, 2)], "solo": []}, "has no target"),
    ],
)
def test_what_would_need_a_guess_is_refused(tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        imported(tmp_path, **change)


def test_an_object_that_a_file_lacks_keeps_its_slot(tmp_path):
    pose = read_pose(pose_file(tmp_path / "a.csv", objects={"obj_2": (5, 6)}), objects=[*OBJECTS])
    assert np.isnan(pose.tracks.xy[:, 1]).all()
    assert (pose.tracks.xy[:, 2, 1] == (5, 6)).all()
    assert pose.notes[-1] == "It has no object called obj_1."


def test_later_imports_read_alike_and_objects_link_no_videos(tmp_path):
    imported(tmp_path)
    for k in (1, 2, 3, 4):
        pose_file(tmp_path / "more" / f"v{k}.csv", seed=k)
    facts = tmp_path / "facts.csv"
    facts.write_text("video_name,mouse1_id,mouse2_id,mouse3_name\nv1,m7,cup,x1\nv2,m8,cup,x1\n")
    videos = mf.import_files(tmp_path / "more", tmp_path / "study", fps=10, facts=facts).dataset
    assert [video.objects for video in videos] == [{2, 3}] * 5
    assert len({*animal_groups(videos).values()}) == 5


def test_from_training_to_the_report(tmp_path):
    videos = imported(tmp_path)
    run = mf.train(videos, tmp_path / "run", **TINY)
    new = pose_file(tmp_path / "new" / "b.csv", "single", seed=1)
    for all_pairs in (False, True):
        rows = mf.embed(run, new, fps=10, all_pairs=all_pairs, progress=False)
        pairs = {*zip(rows["agent_id"], rows["target_id"], strict=True)}
        assert pairs == {("mouse1", target) for target in ("self", "mouse2", "mouse3")}
    bouts = videos.bouts().assign(trained_on=False).iloc[1:]
    tables = mf.report(videos, bouts, tmp_path / "report.html", progress=False).tables
    assert tables["videos"].loc[0, ["animals", "coverage"]].tolist() == [1, 299 / 300]
    assert {*tables["animals"]["animal"]} == {"mouse1"}
    seconds = bouts.set_index("target_id").eval("(stop_frame - start_frame) / 10")
    for pair in tables["pairs"].itertuples():
        assert pair.total_s == seconds.get(pair.target_id, 0)
    assert [*tables["pairs"]["target_name"]] == [*OBJECTS]
    each = tables["video_scores"]
    assert (each["true_bouts"].sum(), each["predicted_bouts"].sum()) == (3, 2)


def test_the_objects_point_is_not_missing_from_a_mouse_that_has_no_centre(tmp_path):
    pose, labels = pose_file(tmp_path / "a.csv"), boris_file(tmp_path / "a.boris")
    pose.write_text(pose.read_text().replace("centre", "neck"))
    videos = mf.import_files(pose, tmp_path / "study", labels=labels, **SETTINGS).dataset
    assert {*mf.check_dataset(tmp_path / "study").findings["kind"]} == {"rare"}
    report = mf.report(videos, videos.bouts(), tmp_path / "report.html", progress=False)
    assert report.tables["videos"].loc[0, "coverage"] == 299 / 300
    rows = mf.embed(mf.train(videos, tmp_path / "run", **TINY), pose, fps=10, progress=False)
    assert {*rows["target_id"]} == {"self", "mouse2", "mouse3"}


def test_a_sleeping_mouse_is_no_landmark_but_a_jumpy_point_is():
    xy = np.full((400, 4, 3, 2), np.nan, np.float32)  # the last slot is never seen
    xy[:, 0], xy[:, 1, :2], xy[:, 2, 0] = np.arange(400)[:, None, None], 50, 80
    xy[::10, 2, 0] = 400
    assert landmarks(Tracks(xy, (1, 2, 3, 4), ("a", "b", "c"))) == {3}


def test_the_real_objects_are_known_without_being_declared(shared):
    for video in mf.load_dataset(shared / "data" / "objects", "train"):
        assert landmarks(video.tracks(), video) == {2, 3}


@pytest.mark.parametrize("to", ["boris", "frames"])
def test_an_export_comes_back_with_its_objects(tmp_path, to):
    videos = imported(tmp_path)
    mf.export_bouts(videos, videos.bouts(), tmp_path / "out", to=to)
    how = {"labels": tmp_path / "out", **SETTINGS}
    (again,) = mf.import_files(tmp_path / "a.csv", tmp_path / "again", **how).dataset
    assert again.by_behavior(again.bouts()) == videos[0].by_behavior(videos[0].bouts())
    assert {*again.labeled} == {*videos[0].labeled}
