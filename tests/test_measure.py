"""Measures against motion worked on paper, and against real files. Unless said, data is made up."""

import dataclasses
import json
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.data.clock import Clock
from mouse_feats.data.join import join_bouts
from mouse_feats.data.spans import covered
from mouse_feats.measures.movement import Movement, distance
from mouse_feats.measures.rules import immobility, in_zone
from mouse_feats.measures.zones import regions_for, scale_for
from mouse_feats.review.methods import methods_text

PARTS = ("nose", "body_center", "tail_base")
QUICK = settings(max_examples=40, deadline=None, derandomize=True)


def mice(*paths, parts=PARTS, jitter=0.0, facing=None):
    """Tracks of animals 80 px long, whose centres follow complex `paths`."""
    along = np.array([{"nose": 40, "tail_base": -40, "tail_tip": -120}.get(p, 0) for p in parts])
    points = np.stack(paths, 1)[:, :, None] + np.outer(facing or [1] * len(paths), along)
    xy = np.stack([points.real, points.imag], -1)
    xy += np.random.default_rng(0).normal(0, jitter, xy.shape)
    return mf.Tracks(xy.astype(np.float32), tuple(range(1, len(paths) + 1)), parts)


def travelled(tracks, clock=30, scale=10, mouse=1):
    return np.nansum(distance(Movement(tracks, clock, scale), mouse))


def spans(found, action, agent="mouse1"):
    rows = found.bouts[(found.bouts["action"] == action) & (found.bouts["agent_id"] == agent)]
    return rows[["start_frame", "stop_frame"]].to_numpy().tolist()


WALK, STILL = 3 * np.arange(601) + 0j, np.zeros(601, complex)
SKELETONS = [PARTS, ("nose", "neck", "tail_base", "tail_tip"), ("spot",)]


@pytest.mark.parametrize("parts", SKELETONS)
def test_a_line_and_a_circle(parts):
    assert travelled(mice(WALK, parts=parts)) == pytest.approx(1800)
    circle = 150 * np.exp(2j * np.pi * np.arange(601) / 300)
    assert travelled(mice(circle, parts=parts)) == pytest.approx(600 * np.pi, rel=0.002)


@pytest.mark.parametrize("parts", SKELETONS)
@pytest.mark.parametrize("scale", [None, 3, 10, 40])
@pytest.mark.parametrize("fps", [15, 30, 60])
def test_jitter_adds_under_a_hundredth_of_a_slow_walk(parts, scale, fps):
    seconds = np.arange(60 * fps) / fps
    tracks = mice(30 * seconds + 0j, 0 * seconds + 500j, parts=parts, jitter=1)
    walking, still = (travelled(tracks, fps, scale, mouse) for mouse in (1, 2))
    assert walking == pytest.approx(1800, rel=0.03)
    assert still < 0.01 * walking


@pytest.mark.parametrize("jitter", [0, 1])
def test_one_walk_at_three_frame_rates(jitter):
    def walk(fps):  # it winds, and stops every six seconds
        t = np.arange(60 * fps + 1) / fps
        s = t - np.sin(t * np.pi / 3) * 3 / np.pi
        return 200 * np.sin(0.5 * s) + 120j * np.sin(0.8 * s)

    found = [travelled(mice(walk(fps), jitter=jitter), fps) for fps in (15, 30, 60)]
    assert max(found) / min(found) < 1.01
    assert found == pytest.approx([np.abs(np.diff(walk(1000))).sum()] * 3, rel=0.015)


@QUICK
@given(st.integers(0, 600), st.integers(1, 40), st.floats(6, 900), st.sampled_from(SKELETONS))
def test_an_excursion_adds_nothing(start, frames, size, parts):
    """Any lone frame is caught; a longer excursion must be sudden enough to be a jump."""
    path = STILL.copy()
    path[start : start + frames] += size + 25 * (frames > 3)
    assert travelled(mice(path, parts=parts)) < 1e-3


@QUICK
@given(st.integers(5, 500), st.integers(1, 60), st.floats(100, 900))
def test_a_move_unseen_adds_nothing(start, frames, size):
    path = WALK.copy()
    path[start:] += size * 1j
    path[start : start + frames] = np.nan
    assert travelled(mice(path)) == pytest.approx(1800 - 3 * (frames + 1), abs=13)
    assert travelled(mice(path)) <= 1800 - 3 * (frames + 1) + 1e-3


def test_a_swap_adds_nothing():
    first, second = WALK.copy(), WALK + 60j
    first[200:400], second[200:400] = WALK[200:400] + 60j, WALK[200:400]
    assert travelled(mice(first, second)) == pytest.approx(1800 - 2 * 3, abs=1)


@QUICK
@given(st.integers(0, 1000), st.integers(1, 40))
def test_parts_that_drop_out_add_nothing(seed, frames):
    lost = np.random.default_rng(seed).random((601, 2)).repeat(frames, 0)[:601] < 0.4
    for path, length in ((STILL, 0), (WALK, 1800)):
        tracks = mice(path, parts=SKELETONS[1])
        tracks.xy[:, 0, ::2][lost] = np.nan
        assert travelled(tracks) == pytest.approx(length, abs=0.01)


def test_the_tail_and_unsure_points_are_not_followed():
    tracks = mice(STILL, parts=SKELETONS[1])
    tracks.xy[:, 0, 3, 1] = 40 * np.sin(np.arange(601) / 5)
    assert travelled(tracks) == 0
    walk = mice(WALK)
    sure = np.where(np.arange(601) <= 300, 0.9, 0.01).astype(np.float32)[:, None, None].repeat(3, 2)
    assert travelled(mf.Tracks(walk.xy, (1,), PARTS, sure)) == pytest.approx(900)


def test_seconds_follow_the_timestamps():
    times = np.concatenate([np.arange(300) / 30, 10 + np.arange(100) / 10])
    path = np.where(times < 10, 50 * times, 500 + 10 * (times - 10)) + 0j  # 5 cm/s, then 1 cm/s
    movement = Movement(mice(path), Clock(30, times), 10)
    still = immobility(movement, 1).holds
    assert np.diff(movement.times)[still].sum() == pytest.approx(10, abs=0.3)


def test_tables_inside_the_trial(tmp_path):
    path = 3 * np.arange(900).clip(0, 450) + 0j  # 9 cm/s for 15 s
    path[600:690] = np.nan
    row = {"lab_id": "lab", "video_id": 7, "frames_per_second": 30, "pix_per_cm_approx": 10}
    row |= {"trial_start_s": 5, "trial_stop_s": 29, "cage": "A", "mouse1_sex": "f", "name": "x"}
    row |= {"mouse2_sex": "m", "mouse1_id": "ear-1"}
    data = mf.write_dataset(tmp_path, [mf.Recording(row, mice(path, path * np.nan))], "train")
    found = mf.measure(data, bin_seconds=10)
    mouse, unseen = found.animals.iloc[0], found.animals.iloc[1]
    assert mouse[["cage", "sex", "animal_id", "fact_name"]].tolist() == ["A", "f", "ear-1", "x"]
    assert mouse[["duration_s", "observed_s", "tracked_share"]].tolist() == [24, 21, 21 / 24]
    assert mouse["distance_cm"] == pytest.approx(90, abs=0.05)
    assert mouse["mean_speed_cm_s"] == pytest.approx(90 / 21, rel=0.003)
    assert [mouse["moving_s"], mouse["immobile_s"]] == pytest.approx([10, 11], abs=0.11)
    assert unseen["tracked_share"] == 0
    assert unseen[["distance_cm", "moving_s", "immobile_s"]].isna().all()
    bins = found.bins[found.bins["animal"] == "mouse1"]
    assert bins["bin_stop_s"].tolist() == [10, 20, 24]
    assert bins["distance_cm"].tolist() == pytest.approx([90, 0, 0], abs=0.6)
    assert bins["observed_s"].tolist() == [10, 7, 4]
    assert bins["immobile_s"].sum() == pytest.approx(mouse["immobile_s"])


def test_stillness_seen_in_glimpses_is_not_movement():
    path = np.where(np.arange(601) % 30 < 15, STILL, np.nan)
    mouse = mf.measure(mice(path), fps=30, px_per_cm=10).animals.iloc[0]
    assert mouse[["moving_s", "immobile_s"]].isna().all()


def test_two_mice_that_meet():
    """Mouse 1 walks at 9 cm/s to 9 cm from mouse 2, who faces it, so their noses end 1 cm apart."""
    walk = 3 * np.arange(150).clip(0, 100) + 0j
    found = mf.measure(mice(walk, 0 * walk + 391, facing=[1, -1]), fps=30, px_per_cm=10)
    assert spans(found, "proximity") == [[98, 150]]
    assert spans(found, "nose_to_nose") == [[98, 150]]
    assert spans(found, "nose_proximity") == spans(found, "nose_proximity", "mouse2") == [[94, 150]]
    assert spans(found, "approach") == [[0, 101]]
    for action in ("proximity", "nose_to_nose", "approach", "nose_to_tail"):
        assert not spans(found, action, "mouse2")


def test_following_is_no_approach():
    found = mf.measure(mice(WALK, WALK + 90), fps=30, px_per_cm=10)
    assert (spans(found, "nose_to_tail"), spans(found, "approach")) == ([[0, 601]], [])


def test_an_object_is_a_target_and_no_animal():
    tracks = mice(WALK, STILL + 900, parts=(*PARTS, "cup"))
    tracks.xy[:, 0, 3] = tracks.xy[:, 1, :3] = tracks.xy[1:, 1] = np.nan  # it is marked once
    found = mf.measure(tracks, fps=30, px_per_cm=10)
    assert found.animals["animal"].tolist() == ["mouse1"]
    assert spans(found, "object_proximity") == [[267, 334]]
    assert spans(found, "nose_proximity") == [[277, 297]]
    assert {*found.bouts["agent_id"]} == {"mouse1"}
    assert not found.notes


def test_a_skeleton_with_no_nose_is_told_so():
    with pytest.warns(mf.DataWarning, match="was not looked for where no nose"):
        found = mf.measure(mice(WALK, WALK + 50, parts=("spot",)), fps=30, px_per_cm=10)
    assert "nose_to" not in found.methods + found.bouts.attrs["provenance"]
    tracks = mice(WALK, WALK + 90)
    spelt = mf.Tracks(tracks.xy, (1, 2), ("Snout", "Centre", "tailbase"))
    assert spans(mf.measure(spelt, fps=30, px_per_cm=10), "nose_to_tail")


def test_with_no_scale_pixels_are_never_taken_for_centimetres():
    tracks = mice(WALK, WALK + 90)
    with pytest.warns(mf.DataWarning, match="8 cm from nose to tail base"):
        small, large = (
            mf.measure(mf.Tracks(k * tracks.xy, (1, 2), PARTS), fps=30) for k in (0.5, 4)
        )
    assert large.animals["distance_px"].tolist() == [7200, 7200]
    assert not any(column.endswith(("_cm_s", "distance_cm")) for column in large.bins)
    assert spans(small, "proximity") == spans(large, "proximity") == [[0, 601]]
    zone = mf.Zone("a", "rectangle", ((10, -9), (100, 9)))
    with pytest.warns(mf.DataWarning, match="are not measured"):
        found = mf.measure(mice(WALK, parts=("spot",)), fps=30, zones=[zone])
    assert found.bouts["action"].tolist() == ["in_a"]
    assert found.animals["immobile_s"].isna().all()


def test_a_report_of_one_video_with_no_scale_reads_well(tmp_path):
    one = mf.simulate_recording(seed=0, video_id=1, seconds=20, mice=1, labeled=["rear"])
    row = {key: value for key, value in one.row.items() if "pix_per_cm" not in key}
    tracks = mf.Tracks(one.tracks.xy[:, :, :1], (1,), ("spot",))
    videos = mf.write_dataset(tmp_path, [dataclasses.replace(one, row=row, tracks=tracks)])
    with pytest.warns(mf.DataWarning, match="nose and tail_base .see --rename-parts"):
        measured = mf.measure(videos)
    with pytest.warns(mf.DataWarning, match=r"trained on video 1\."):
        mf.score(videos, bouts := videos.bouts().assign(trained_on=True))
    methods = methods_text(mf.load_study(videos, [bouts, measured]))
    assert "For movement: " in methods
    assert "as the model was trained on that video." in methods


def test_sitting_on_an_edge_is_one_visit_or_none():
    movement = Movement(mice(STILL, jitter=0.7), 30, 10)
    holds = in_zone(movement, 1, shapely.box(0, -50, 50, 50)).holds
    assert np.count_nonzero(np.diff(holds)) <= 1


@QUICK
@given(st.integers(0, 1000))
def test_centre_and_border_share_out_the_time(seed):
    steps = np.random.default_rng(seed).normal(0, 3, (600, 2)) @ [1, 1j]
    arena = mf.Zone("", "arena", ((-2000, -2000), (2000, 2000)), 1)
    movement = Movement(mice(steps.cumsum()), 30, 10)
    centre, border = (in_zone(movement, 1, own) for own in arena.regions().values())
    assert (centre.holds ^ border.holds == centre.known).all()


@QUICK
@given(st.integers(1, 12), st.floats(0, 1), st.integers(0, 99), st.sampled_from([None, 10]))
def test_short_and_broken_tracks(frames, lost, seed, scale):
    rng = np.random.default_rng(seed)
    xy = rng.normal(0, 30, (frames, 2, 3, 2)).astype(np.float32)
    xy[rng.random(xy.shape[:3]) < lost] = np.nan
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("ignore", mf.DataWarning)
        tracks = mf.Tracks(xy, (1, 2), ("nose", "neck", "tail_base"))
        table = mf.measure(tracks, fps=5, px_per_cm=scale).animals
    assert (table[["moving_s", "immobile_s"]].sum(axis=1) <= table["observed_s"] + 1e-5).all()


TYPED = """# Room 2
Arena (0, 0), (400, 400)  60%   # the floor
length 0,0 300,400 500mm
cup = circle 320 80 40

[Day #2]
CUP: circle 80,80 40  # moved
length 0,0 0,200 10 cm
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_zones_file(tmp_path, encoding):
    (path := tmp_path / "zones.txt").write_text(TYPED, encoding, newline="\r\n")
    zones = mf.read_zones(path)
    assert (scale_for(zones, "day 1"), scale_for(zones, "day #2")) == (10, 20)
    usual, moved = regions_for(zones, "day 1"), regions_for(zones, "day #2")
    assert usual["center"].bounds == (80, 80, 320, 320)
    assert (usual["cup"].centroid.x, moved["cup"].centroid.x) == pytest.approx((320, 80))
    assert usual["cup"].area == pytest.approx(math.pi * 1600, rel=1e-3)
    mf.write_zones(zones, path)
    assert path.read_text("utf-8") == TYPED
    zones[3] = mf.Zone("CUP", "circle", ((1, 2),), 3, "Day #2")
    mf.write_zones([*zones[1:], mf.Zone("", "arena", ((0, 0), (9, 9)), video="x")], path)
    kept = TYPED.replace("80,80 40", "1,2 3").splitlines()
    assert path.read_text("utf-8").splitlines() == [kept[0], *kept[2:], "", "[x]", "arena 0,0 9,9"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("circle 1,2 3", "line 2: This circle has no name"),
        ("a: circle 1,2", "needs a radius"),
        ("a: circle 1,2 3 cm", "ends in 'cm'"),
        ("a: circle 1,2 nan 4", "has 2 points"),
        ("a: polygon 0,0 1,1 2,0 3", "too many or too few"),
        ("a: polygon 0,0 1,inf 2,5", "infinite"),
        ("a: rectangle 0,0 0,9", "no area"),
        ("length 0,0 9,0 40", "no unit"),
        ("length 0,0 9,0 40,5 cm", "has 3 points"),
        ("length 0,0 0,0 4 cm", "both ends"),
        ("arena 0,0 9,9 120%", "less than 100%"),
        ("arena 0,0 9,9\nCenter: circle 1,1 1", "two zones named 'Center'"),
        ("12,13", "is not a zone"),
    ],
)
def test_a_faulty_zones_file_is_refused_and_kept(tmp_path, text, cause):
    (path := tmp_path / "zones.txt").write_text(f"# mine\n{text}")
    with pytest.raises(mf.DataError, match=cause):
        mf.read_zones(path)
    if "two" not in cause:
        with pytest.raises(mf.DataError, match=cause):
            mf.write_zones([], path)
    assert path.read_text() == f"# mine\n{text}"


def test_an_empty_zones_file_is_refused(tmp_path):
    (path := tmp_path / "zones.txt").write_text("# to do")
    with pytest.raises(mf.DataError, match="has no zone"):
        mf.measure(mice(WALK), fps=30, zones=path)


def test_zones_that_fit_nothing_are_warned_of():
    zones = [mf.Zone("a", "circle", ((-99, -99),), 5), mf.Zone("a", "circle", ((0, 0),), 5, "dya")]
    with pytest.warns(mf.DataWarning):
        notes = mf.measure(mice(WALK), fps=30, px_per_cm=10, zones=zones).notes
    assert "none has that name: dya" in notes[0]
    assert "No animal is ever in any zone" in notes[1]


def test_the_bouts_go_where_any_others_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lost = np.where((np.arange(601) >= 300) & (np.arange(601) < 450), np.nan, STILL)
    row = {"lab_id": "lab", "frames_per_second": 30, "behaviors_labeled": ["mouse1,mouse2,sniff"]}
    labels = pd.DataFrame([(1, 2, "sniff", 0, 300)], columns=mf.data.bouts.BOUT_COLUMNS[1:])
    videos = [(1, mice(lost, STILL + 90, jitter=0.1)), (2, mice(WALK, WALK + 900j))]
    mf.write_dataset("d", [mf.Recording(row | {"video_id": k}, t, labels) for k, t in videos], "a")
    command = "measure d --out m --px-per-cm 10 --rename-actions nose_to_tail=sniff"
    assert [main(f"{command} {more}".split()) for more in ("", "", "--overwrite")] == [0, 1, 0]
    assert {*mf.read_bouts("m/bouts.csv")["source"]} == {"rule"}
    table = mf.animal_table(mf.load_study("d", "m/bouts.csv"))
    table = table.set_index(["video_id", "animal", "action"])[["observed_s", "percent_time"]]
    assert table.loc[1, "mouse1+mouse2", "proximity"].tolist() == pytest.approx([451 / 30, 100])
    assert table.loc[2, "mouse1+mouse2", "proximity"].tolist() == pytest.approx([601 / 30, 0])
    ax = mf.plot_ethogram(mf.load_dataset("d")[0], "m/bouts.csv").axes[0]
    assert {"mouse1 ↔ mouse2", "by rule"} <= {
        t.get_text() for t in ax.texts + ax.get_legend().texts
    }
    assert main(["score", "d", "m/bouts.csv", "--json"]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out[said.out.index("{") :])["mean_f1"] == pytest.approx(600 / 1051)
    assert "model" not in said.err
    assert main(["export", "d", "m/bouts.csv", "--to", "frames", "--out", "frames"]) == 0
    frames = pd.read_csv(sorted((tmp_path / "frames").glob("*.csv"))[0]).filter(like="proximity")
    assert (frames.isna().sum() == 150).all()
    assert len(frames.columns) == 3


def test_pose_files_are_measured_as_their_dataset_is(shared, tmp_path):
    pose = shared / "data/videos/two_mice.slp"
    direct = mf.measure(pose, fps=47, px_per_cm=12)
    stored = mf.measure(mf.import_files(pose, tmp_path, fps=47).dataset, px_per_cm=12)
    pd.testing.assert_frame_equal(direct.animals, stored.animals)
    assert len(mf.load_study(tmp_path, direct.bouts).bouts) == len(stored.bouts) > 0


def test_real_ethovision_zones_and_manual_scoring(shared):
    path = shared / "data/formats/ethovision/raw_export.xlsx"
    theirs = pd.read_excel(path, skiprows=[*range(34), 35], na_values="-")
    points = theirs[["X center", "Y center"]].to_numpy() * [20, -20]
    names = ["floor", "food zone", "approaching food zone"]
    inside = {name: theirs[f"In zone({name} / center-point)"].to_numpy() == 1 for name in names}
    hulls = {k: shapely.concave_hull(shapely.MultiPoint(points[v]), 0.2) for k, v in inside.items()}
    zones = [mf.Zone(name, "polygon", hull.exterior.coords) for name, hull in hulls.items()]
    found = mf.measure(path, zones=zones)
    for name, flags in inside.items():
        ours = found.animals[f"in_{name}_s"].item()
        assert ours == pytest.approx(flags.sum() * 600 / 8991, rel=0.03)
    late = np.arange(len(theirs) // 2, len(theirs) - 8)  # only the first half was explored
    still = covered(spans(found, "immobility"), late)
    stationary = theirs["Stationary(Mutually exclusive)"].to_numpy() == 1
    for lag, figures in {0: (0.80, 0.55), 8: (0.83, 0.57)}.items():  # as the guide has them
        theirs = stationary[late + lag]
        assert (theirs[still].mean(), still[theirs].mean()) == pytest.approx(figures, abs=0.01)


def test_real_nose_proximity_against_exploring(shared):
    data = shared / "data/objects"
    found = mf.measure(data, split="test", rename_actions={"nose_proximity": "explore"})
    assert mf.score(data, found.bouts).mean_f1 == pytest.approx(0.74, abs=0.01)


def test_every_split_is_measured_unless_one_is_named(tmp_path):
    row = {"lab_id": "A", "frames_per_second": 30, "pix_per_cm_approx": 10}
    for split, ids in {"train": [1, 2], "test": [3], "again": [3]}.items():
        made = [mf.Recording(row | {"video_id": k}, mice(k * WALK / 3)) for k in ids]
        mf.write_dataset(tmp_path, made, split)
    with pytest.warns(mf.DataWarning, match="--split again"):
        found = mf.measure(tmp_path)
    assert found.animals["video_id"].tolist() == [3, 1, 2]
    assert found.animals["distance_cm"].tolist() == pytest.approx([180, 60, 120])
    assert mf.measure(tmp_path, split="train").animals["video_id"].tolist() == [1, 2]
    for split, ids, other in (("test", [3], "train"), ("train", [1, 2], "test")):
        with pytest.warns(mf.DataWarning, match=f"other splits.*{other}"):
            joined = join_bouts(mf.load_dataset(tmp_path, split), found.bouts)
        assert [*joined.searched] == ids


def test_a_report_needs_only_the_measures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30, "pix_per_cm_approx": 10}
    mf.measure(mf.write_dataset("data", [mf.Recording(row, mice(WALK))]), "m")
    assert [main(f"report data --out r.html {more}".split()) for more in ("", "--measures m")] == [
        1,
        0,
    ]
    assert pd.read_csv("r_tables/movement.csv")["distance_cm"].item() == pytest.approx(180)


def test_an_animal_that_moves_once_keeps_its_own_bouts(tmp_path):
    tracks = mice(np.where(np.arange(601) < 300, 0.5, 1.5) + 0j, parts=("spot",))
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30, "pix_per_cm_approx": 10}
    videos = mf.write_dataset(tmp_path / "a", [mf.Recording(row, tracks)])
    bouts = mf.measure(videos).bouts
    assert len(join_bouts(videos, bouts).bouts) == len(bouts) == 1
    other = mf.write_dataset(tmp_path / "b", [mf.Recording(row, mice(WALK))])
    with pytest.raises(mf.DataError):
        join_bouts(other, bouts)
