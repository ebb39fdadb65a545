"""What trackers really write: shared skeletons, slots, crops, NWB's variety, SimBA, EthoVision."""

import csv
import pickle
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mouse_feats.core.errors import DataError
from mouse_feats.data.clock import Clock
from mouse_feats.formats.catalog import DATA_SUFFIXES, FORMATS, format_table
from mouse_feats.formats.detections import NoPoints
from mouse_feats.formats.importer import import_files
from mouse_feats.formats.reading import label_format, pose_format, read_observations, read_pose
from mouse_feats.formats.skeleton import find_animals

# Two simulated mice, 200 px apart, which walk 1 px a frame: [frames, mice, parts, (x, y, p)].
WALK = np.zeros((40, 2, 2, 3))
WALK[..., 0] = 10 + np.arange(40)[:, None, None] + [[0, 30], [200, 230]]
WALK[..., 1:] = 50, 0.75
PARTS = ("nose", "tailbase")


def save(path, rows, encoding="utf-8", **how):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **how).writerows(rows)
    return path


def dlc(path, values, *levels, scorer="DLC"):
    names = ["scorer", *["individuals", "bodyparts"][-len(levels) :], "coords"]
    columns = pd.MultiIndex.from_product([[scorer], *levels, ["x", "y", "likelihood"]], names=names)
    pd.DataFrame(values.reshape(len(values), -1), columns=columns).to_csv(path)
    return path


def spans(observation, fps=25):
    bouts = observation.in_frames(Clock(fps))
    return bouts[["action", "start_frame", "stop_frame"]].to_numpy().tolist()


def test_the_table_lists_each_format_once():
    table = format_table()
    assert len(table) == len(FORMATS)
    assert table["note"].str.endswith(".").all()
    assert {".csv", ".h5", ".slp", ".nwb", ".boris.gz", ".parquet"} <= set(DATA_SUFFIXES)


def test_a_file_of_the_other_kind_is_named(tmp_path):
    labels = save(tmp_path / "a.csv", [["action", "start_s", "stop_s"], ["rear", 1, 2]])
    with pytest.raises(DataError, match=r"not a pose file: it holds labels \(bouts\)"):
        read_pose(labels)
    with pytest.raises(DataError, match=r"it holds pose \(DeepLabCut CSV\)"):
        read_observations(dlc(tmp_path / "b.csv", WALK[:, 0], PARTS))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_regular_pose_may_be_past_the_limit_of_a_table(tmp_path, monkeypatch, encoding):
    path = dlc(tmp_path / "a.csv", WALK[:, 0], PARTS)
    path.write_text(path.read_text(), encoding)
    monkeypatch.setattr("mouse_feats.data.cells._MAX_TABLE_BYTES", 100)
    assert_array_equal(read_pose(path).tracks.xy[:, 0], WALK[:, 0, :, :2])


@pytest.mark.parametrize(
    ("end", "said"),
    [
        (b"40,1,2", "limit for a table"),
        (b"\0" * 2**21, "limit for a table"),
        (b"\n" * 2**21, "limit for a table"),
        (b"50000000,1,1,1,1,1,1\n", "50,000,001 frames"),
    ],
    ids=["cut", "zeros", "blank", "frames"],
)
def test_pose_past_a_limit_is_refused_unread(tmp_path, monkeypatch, end, said):
    path = dlc(tmp_path / "a.csv", WALK[:, 0], PARTS)
    path.write_bytes(path.read_bytes() + end)
    monkeypatch.setattr("mouse_feats.data.cells._MAX_TABLE_BYTES", 100)
    monkeypatch.delattr("pyarrow.csv.read_csv")
    with pytest.raises(DataError, match=said):
        read_pose(path)


@pytest.mark.parametrize(
    "rows",
    [
        [["frame", "bodypart", "x", "y", "z"], [0, "nose", 1, 2, 3]],
        [["frame_idx", "instance.score", "nose.x", "nose.y", "nose.z"], [0, 1, 1, 2, 3]],
        [["", "nose_x", "nose_y", "nose_p", "nose_z"], [0, 1, 2, 1, 3]],
        [["bodyparts", *["nose"] * 3], ["coords", "x", "y", "x_var_z"], [0, 1, 2, 3]],
    ],
)
def test_dropped_columns_are_named(tmp_path, rows):
    pose = read_pose(save(tmp_path / "a.csv", rows))
    assert pose.tracks.xy.tolist() == [[[[1, 2]]]]
    assert pose.notes == (f"These columns were left out: {rows[-2][-1]}.",)


def test_a_retyped_name_is_the_same_part(tmp_path):
    names = ["SNOUT", "snout", "snout.", "snout"]
    rows = [["frame", "bodypart", "x", "y"], *([k, name, 5, 6] for k, name in enumerate(names))]
    tracks = read_pose(save(tmp_path / "a.csv", rows)).tracks
    assert (tracks.bodyparts, tracks.xy.tolist()) == (("snout",), [[[[5, 6]]]] * 4)


def test_real_files_of_anipose_and_lightning_pose(shared):
    with pytest.raises(DataError, match="3-D points from Anipose"):
        read_pose(shared / "data/formats/anipose/mouse_paw.csv")
    path = shared / "data/formats/lightning_pose/mirror_mouse.csv"
    pose, wanted = read_pose(path), np.loadtxt(path, delimiter=",", skiprows=3)[:, 1:]
    assert (pose.format, pose.names, pose.notes) == ("Lightning Pose CSV", ("mouse1",), ())
    assert_allclose(pose.tracks.xy[:, 0], wanted.reshape(-1, 8, 3)[..., :2], rtol=2e-7)


# Several animals in one skeleton


@pytest.mark.parametrize(
    ("spelling", "tags"),
    [
        ("{part}_{tag}", "12"),
        ("{part}{tag}", "12"),
        ("{part} {tag}", "AB"),
        ("{tag}_{part}", ["resident", "intruder"]),
        ("{tag}.{part}", ["Animal_1", "Animal_2"]),
        ("{part}_{tag}", ["mouse_1", "mouse_2"]),
        ("{tag}{part}", ["m1", "m2"]),
        ("{tag}_{part}_{k}", ["Simon", "JJ"]),
    ],
)
def test_two_mice_in_one_skeleton(tmp_path, spelling, tags):
    parts = [spelling.format(part=p, tag=t, k=k) for k, t in enumerate(tags, 1) for p in PARTS]
    pose = read_pose(path := dlc(tmp_path / "a.csv", WALK, parts))
    assert pose.names == tuple(f"mouse{tag}" if tag.isdigit() else tag for tag in tags)
    assert pose.tracks.bodyparts == PARTS
    assert_array_equal(pose.tracks.xy, WALK[..., :2])
    assert read_pose(path, animals=1).tracks.bodyparts == tuple(parts)


@pytest.mark.parametrize(
    "parts",
    [
        "nose spine_1 spine_2 tail_1 tail_2 body_1 body_2",
        "left_ear right_ear nose_left nose_right",
        "nose_cam1 neck_cam1 nose_cam2 neck_cam2",
        "top_nose top_tail side_nose side_tail",
        "head_center head_left body_center body_left",
        "head_1 head_2 tail_base tail_tip",
        "nose_tip ear_left ear_right neck_base tail_base tail_tip",
        "nose_tip left_ear right_ear head_center body_center left_hip right_hip",
        "tip_nose base_neck base_tail tip_tail",
        "head_start head_end body_start body_end",
        "nose_apex neck_joint tail_joint",
        "nose nose2 neck tail_base",
    ],
)
def test_one_animal_is_not_split(parts):
    assert find_animals(parts.split()) == {}


@pytest.mark.parametrize("tagged", ["intruder_{}", "{}2", "{}_2"])
def test_the_first_animal_needs_no_tag(tagged):
    parts = ["nose", "left_ear", "tail_base"]
    found = find_animals([*parts, *map(tagged.format, parts)])
    assert [[*own.values()] for own in found.values()] == [[0, 1, 2], [3, 4, 5]]


def test_landmarks_belong_to_no_animal():
    parts = ["nose_1", "nose_2", "implant_2", *(f"corner_{k}" for k in range(1, 5))]
    assert find_animals(parts) == {"1": {"nose": 0}, "2": {"nose": 1, "implant": 2}}


# DeepLabCut


@pytest.mark.parametrize("likelihood", [0, 0.002, 0.01, 0.09])
def test_a_hidden_animal_is_missing_and_a_covered_part_is_not(tmp_path, likelihood):
    values = WALK[:, 0].copy()
    values[10:20, :, 2] = values[30, 0, 2] = likelihood
    tracks = read_pose(dlc(tmp_path / "a.csv", values, PARTS)).tracks
    assert np.flatnonzero(np.isnan(tracks.xy).any((1, 2, 3))).tolist() == [*range(10, 20)]
    assert tracks.confidence[30, 0].tolist() == pytest.approx([likelihood, 0.75])


def test_a_gap_that_deeplabcut_filled_in_is_no_hidden_animal(tmp_path):
    values = WALK.copy()
    values[5:8, 0, :, 2], values[20:22, 0, :, 2] = 0.01, 0.002
    xy = read_pose(dlc(tmp_path / "a_el.csv", values, ["a", "b"], PARTS)).tracks.xy
    assert np.flatnonzero(np.isnan(xy).any((1, 2, 3))).tolist() == [20, 21]


def test_an_empty_cage_has_no_points_but_an_absent_confidence_hides_nothing(tmp_path):
    with pytest.raises(NoPoints, match=r"no point with a confidence of 0\.1"):
        read_pose(dlc(tmp_path / "a.csv", WALK[:, 0] * [1, 1, 0.01], PARTS))
    with pytest.raises(NoPoints, match="holds no points"):
        read_pose(dlc(tmp_path / "a.csv", WALK[:, 0] * np.nan, PARTS))
    pose = read_pose(dlc(tmp_path / "a.csv", WALK[:, 0] * [1, 1, 0], PARTS))
    assert_array_equal(pose.tracks.xy[:, 0], WALK[:, 0, :, :2])


@pytest.mark.parametrize(("scorer", "slots"), [("superanimal_topviewmouse", 2), ("DLC", 5)])
def test_untracked_slots_are_joined_by_position(tmp_path, scorer, slots):
    values, rng = np.full((40, slots, 2, 3), -1.0), np.random.default_rng(0)
    values[:, :2] = [rng.permutation(frame) for frame in WALK]
    path = dlc(
        tmp_path / "a.csv", values, [f"animal{k}" for k in range(slots)], PARTS, scorer=scorer
    )
    with pytest.raises(DataError, match="--animals 2"):
        read_pose(path)
    xy = read_pose(path, animals=2).tracks.xy
    assert_array_equal(xy[:, np.argsort(xy[0, :, 0, 0])], WALK[..., :2])


@pytest.mark.parametrize("ending", ["", "_filtered", "_el", "_bx_filtered", "_sk"])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_cropping_is_undone_and_stitched_files_may_end_early(tmp_path, ending, protocol):
    class Hostile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    facts = {"config": Hostile(), "cropping": True, "cropping_parameters": [700, 1250, 30, 900]}
    (tmp_path / "aDLC_5_meta.pickle").write_bytes(pickle.dumps({"data": facts}, protocol))
    values = WALK[:, 0].copy()
    values[3] = 0
    pose = read_pose(dlc(tmp_path / f"aDLC_5{ending}.csv", values, PARTS))
    values[3] = np.nan
    assert_array_equal(pose.tracks.xy[:, 0], values[..., :2] + [700, 30])
    assert pose.open_ended == (ending not in ("", "_filtered"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "stored", [b"", b"text", pickle.dumps({"cropping_parameters": np.ones(4)})]
)
def test_a_crop_that_cannot_be_read_is_reported(tmp_path, stored):
    (tmp_path / "a_meta.pickle").write_bytes(stored)
    pose = read_pose(dlc(tmp_path / "a.csv", WALK[:, 0], PARTS))
    assert_array_equal(pose.tracks.xy[:, 0], WALK[:, 0, :, :2])
    assert "a_meta.pickle" in pose.notes[0]


def test_jabs_floor_and_scale(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["poseest/points"] = np.ones((1, 12, 2)) * 5
        file["poseest/confidence"] = [[0.1, 0.3, 0.31, *[1] * 9]]
        file["poseest"].attrs["cm_per_pixel"] = 0.08
    pose = read_pose(tmp_path / "a.h5")
    assert np.isnan(pose.tracks.xy[0, 0, :3, 0]).tolist() == [True, True, False]
    assert pose.pix_per_cm == 12.5


# SLEAP


@pytest.mark.parametrize("layout", ["sleap", "points", "instances", "frames"])
def test_every_csv_layout_of_sleap_io(tmp_path, layout):
    sio = pytest.importorskip("sleap_io")
    skeleton, tracks = sio.Skeleton(list(PARTS)), [sio.Track("A"), sio.Track("B")]
    film, frames, wanted = sio.Video("a.mp4", open_backend=False), [], WALK[..., :2].copy()
    wanted[5, 0] = np.nan
    for k, frame in enumerate(WALK):
        instances = [
            sio.PredictedInstance.from_numpy(one[:, :2], skeleton, one[:, 2], track=track)
            for one, track in zip(frame, tracks, strict=True)
        ]
        frames.append(sio.LabeledFrame(film, k, instances[k == 5 :][:: -1 if k % 2 else 1]))
    sio.save_csv(sio.Labels(frames), tmp_path / "a.csv", format=layout)
    pose = read_pose(tmp_path / "a.csv")
    assert (pose.names, pose.notes, pose.open_ended) == (("A", "B"), (), True)
    assert_array_equal(pose.tracks.xy, wanted)


# NWB


def nwb(path, groups, tracker=None, film_start=None):
    "`groups` maps group/series to its times, and its x is its place among them."
    with h5py.File(path, "w") as file:
        for name, times in groups.items():
            series = file.create_group(f"processing/behavior/{name}")
            series.attrs["neurodata_type"] = "PoseEstimationSeries"
            series.parent.attrs["neurodata_type"] = "PoseEstimation"
            series["timestamps"] = times
            series["data"] = np.c_[1.0 + np.arange(len(times)), np.full(len(times), 9)]
        if tracker:
            series.parent["source_software"] = tracker
        if film_start is not None:
            file["acquisition/film/starting_time"] = film_start
            file["acquisition/film"].attrs["neurodata_type"] = "ImageSeries"
    return path


@given(
    start=st.floats(0.5, 1e4),
    absent=st.sets(st.integers(1, 38), max_size=3),
    tracker=st.sampled_from(["DeepLabCut", None]),
)
def test_nwb_time_is_the_films(tmp_path_factory, start, absent, tracker):
    times = np.delete(np.arange(40), list(absent)) / 30
    path = nwb(tmp_path_factory.mktemp("nwb") / "a.nwb", {"a/nose": start + times}, tracker)
    pose = read_pose(path)
    seen = ~np.isnan(pose.tracks.xy[:, 0, 0, 0])
    assert len(seen) == (len(times) if tracker else 40)
    assert_allclose(pose.times[seen], times, atol=1e-6)
    assert pose.fps == pytest.approx(30, abs=1e-4)


@pytest.mark.parametrize("start", [12.5, 7200, 1.7e9])
def test_nwb_from_sleap_may_be_on_a_sessions_clock(tmp_path, start):
    path = nwb(tmp_path / "a.nwb", {"a/nose": start + np.arange(50) / 25}, "SLEAP")
    assert len(read_pose(path).tracks.xy) == 50


@pytest.mark.parametrize(("film_start", "first"), [(None, 375), (12.0, 15)])
def test_nwb_from_sleap_begins_at_its_first_animal(tmp_path, film_start, first):
    times = {"track=a/nose": 12.5 + np.arange(5) / 30}
    pose = read_pose(nwb(tmp_path / "a.nwb", times, film_start=film_start))
    assert pose.tracks.xy[first:, 0, 0, 0].tolist() == [1, 2, 3, 4, 5]
    assert_allclose(pose.times, np.arange(first + 5) / 30, atol=1e-4)


def test_nwb_objects_are_not_animals_but_a_brief_animal_is(tmp_path):
    times = np.arange(40) / 30
    groups = {"a/nose": times, "b/nose": times[:1], "lixit/tip": [0.0], "boli/boli_0": times[::20]}
    pose = read_pose(nwb(tmp_path / "a.nwb", groups))
    assert (pose.names, pose.tracks.bodyparts) == (("a", "b"), ("nose",))
    assert pose.notes == (
        "These are objects of the arena, not animals, and were left out: boli, lixit.",
    )


def test_nwb_parts_are_named_by_the_linked_skeleton(tmp_path):
    names = [f"PoseEstimationDeepLabCut/PoseEstimationSeries{p}" for p in ("Leftear", "Snout")]
    path = nwb(tmp_path / "a.nwb", dict.fromkeys(names, np.arange(3) / 30))
    assert read_pose(path).tracks.bodyparts == ("Leftear", "Snout")
    with h5py.File(path, "a") as file:
        file["skeletons/one/nodes"] = ["snout", "left ear"]
        file["processing/behavior/PoseEstimationDeepLabCut/one"] = h5py.SoftLink("/skeletons/one")
    pose = read_pose(path)
    assert (pose.names, pose.tracks.bodyparts) == (("mouse1",), ("snout", "left ear"))


# SimBA

ATTACK = (np.arange(40) // 10 == 1).astype(int)


def simba(**more):
    names = [f"{p}_{k}_{c}" for k in (1, 2) for p in PARTS for c in "xyp"]
    table = pd.DataFrame(WALK.reshape(40, -1), columns=names)
    return table.assign(near_wall=1 - ATTACK, Distance=np.arange(40) / 2, **more)


@pytest.mark.parametrize("form", ["csv", "no index", "german", "parquet"])
def test_simba_features_of_0_and_1_are_no_actions(tmp_path, form):
    features = ["Low_prob_detections_0.75", "Nest Animal_1 in zone", "Nest Animal_1 facing"]
    table, path = (
        simba(**dict.fromkeys(features, ATTACK), Attack=ATTACK, Rear=0, by="AB"),
        tmp_path / "a",
    )
    if form == "parquet":
        table.to_parquet(path)
    else:
        how = {"sep": ";", "decimal": ",", "encoding": "utf-16"} if form == "german" else {}
        table.to_csv(path, index=form != "no index", **how)
    assert pose_format(path) == label_format(path) == "SimBA"
    assert_array_equal(read_pose(path).tracks.xy, WALK[..., :2])
    (labels,) = read_observations(path)
    assert (labels.actions, spans(labels)) == (("Attack", "Rear"), [["Attack", 10, 20]])
    assert [note.split()[0] for note in labels.notes] == ["near_wall"]


@pytest.mark.parametrize(
    "more", [{"Attack_prediction": ATTACK}, {"Probability_Attack": 0.4, "Attack": ATTACK}]
)
def test_simba_predictions_come_with_a_note(tmp_path, more):
    simba(**more).to_csv(path := tmp_path / "a.csv")
    (labels,) = read_observations(path)
    assert spans(labels) == [["Attack", 10, 20]]
    assert "predictions of a classifier" in labels.notes[0]


def test_simba_labels_keep_the_frames_of_their_pose(tmp_path):
    simba(Attack=ATTACK, Attack_prediction=1)[1:].to_csv(path := tmp_path / "a.csv")
    (labels,) = read_observations(path)
    assert spans(labels) == [["Attack", 10, 20]]
    assert labels.scored_frames(Clock(25), 40) == [(1, 40)]
    simba().to_csv(path)
    assert (pose_format(path), label_format(path)) == ("SimBA", None)


def test_simba_sample(shared):
    table = pd.read_csv(path := shared / "data/formats/simba/video_25.csv")
    pose, (labels,) = read_pose(path), read_observations(path)
    assert (pose.names, pose.tracks.bodyparts[2]) == (("mouse1", "mouse2"), "Nose")
    wanted = table.iloc[:, 1:49].to_numpy().reshape(101, 2, 8, 3)
    assert_allclose(pose.tracks.xy, wanted[..., :2], rtol=2e-7)
    assert [f"{action}_prediction" for action in labels.actions] == list(table)[-11:]
    assert spans(labels) == [["sniff", 0, 101]]


# EthoVision


def ethovision(unit="cm"):
    above = [["Number of header lines:", 6], ["Subject name", "Müller 1"]]
    above += [
        ["Start time", "3/15/2021 1:00:02.500 PM"],
        ["Video start time", "3/15/2021 12:59:59"],
    ]
    flags = ["In zone(Wall / center-point)", "In zone 2", "Mobility state(Immobile)", "Result 1"]
    scored = ["Movement(Mutually exclusive 2)", "Groom"]
    names = ["Trial time", "Recording time", "X center", "Y center", "Areachange", *scored, *flags]
    rows = [
        [2 + k / 25, k / 25, k / 2, -k, 0, ATTACK[k], int(k > 29), 1, 0, 1, 1] for k in range(40)
    ]
    rows[3][2:4] = "--"
    return [*above, names, ["s", "s", unit, unit, "cm²", *[""] * 6], *rows]


@pytest.mark.parametrize("form", ["txt", "german", "csv", "xlsx"])
@pytest.mark.parametrize(("unit", "cm"), [("cm", 1), ("mm", 0.1)])
def test_ethovision_exports(tmp_path, form, unit, cm):
    rows, path = ethovision(unit), tmp_path / "a"
    if form == "xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif form == "german":
        save(
            path, [[str(c).replace(".", ",") for c in row] for row in rows], "cp1252", delimiter=";"
        )
    elif form == "txt":
        save(path, rows, "utf-16", delimiter=";", quoting=csv.QUOTE_NONNUMERIC)
        path.write_text(path.read_text("utf-16").replace("\n", ";\n"), "utf-16", newline="\r\n")
    else:
        save(path, rows)
    pose, (labels,) = read_pose(path), read_observations(path)
    wanted = np.arange(40)[:, None] * [0.5, 1] * cm
    wanted[3] = np.nan
    assert_allclose(pose.tracks.xy[:, 0, 0] / pose.pix_per_cm, wanted, rtol=1e-6)
    assert (pose.names, pose.fps) == (("Müller 1",), 25)
    assert_allclose(pose.times, np.arange(40) / 25, atol=1e-9)
    assert "5.5 s into the video" in pose.notes[0]
    assert labels.actions == ("Movement", "Groom")
    assert spans(labels) == [["Movement", 10, 20], ["Groom", 30, 40]]


def test_ethovision_measures_are_no_labels_while_the_subject_is_not_found(tmp_path):
    rows = [
        ["Trial time", "X center", "Y center", "Elongation", "Shape", "Rear"],
        ["s", "cm", "cm"],
    ]
    rows += [
        [k / 25, *(["-"] * 4 if k < 250 else [1, 2, 0.7, 0.7]), int(k > 279)] for k in range(300)
    ]
    (labels,) = read_observations(save(tmp_path / "a.csv", rows))
    assert (labels.actions, spans(labels)) == (("Rear",), [["Rear", 280, 300]])
    assert labels.scored_frames(Clock(25), 300) == [(0, 300)]


def test_ethovision_sample(shared):
    pytest.importorskip("openpyxl")
    path = shared / "data/formats/ethovision/raw_export.xlsx"
    table = pd.read_excel(path, header=34, skiprows=[35], na_values="-")
    pose, (labels,) = read_pose(path), read_observations(path)
    assert pose.tracks.bodyparts == ("center", "nose", "tail_base")
    wanted = table.iloc[:, 2:8].to_numpy().reshape(-1, 3, 2) * [1, -1] * pose.pix_per_cm
    assert_allclose(pose.tracks.xy[:, 0], wanted, rtol=1e-6)
    assert pose.fps == pytest.approx(29.97 / 2, abs=1e-3)
    assert labels.actions == tuple(name.partition("(")[0] for name in list(table)[16:24])
    for clock in (Clock(pose.fps), Clock(pose.fps, pose.times)):
        flags = np.zeros((len(table), 8), int)
        for bout in labels.in_frames(clock).itertuples():
            flags[bout.start_frame : bout.stop_frame, labels.actions.index(bout.action)] = 1
        assert_array_equal(flags, table.iloc[:, 16:24])


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def track(subject, x, first=0, arena="Arena 1"):
    "A subject that stands at `x` cm from sample `first`, and rears for its first five samples."
    names = ["Trial time", "Recording time", "X center", "Y center", "Rear(Start-stop)"]
    rows = [[2 + k / 25, k / 25, x, 1, int(k < first + 5)] for k in range(first, 50)]
    return [["Arena name", arena], ["Subject name", subject], names, ["s", "s", "cm", "cm"], *rows]


def log(*events):
    names = ["Trial time", "Recording time", "Subject", "Behavior", "Event"]
    return [["Arena name", "Arena 1"], names, ["s", "s"], *([2 + e[0], *e] for e in events)]


def bouts_in(path):
    bouts = read_observations(path)[0].in_frames(Clock(25))
    return sorted(bouts[["action", "agent", "start_frame", "stop_frame"]].to_numpy().tolist())


def test_ethovision_subjects_become_animals(tmp_path):
    hardware = [["Trial time", "Recording time", "Device", "Value"], ["s", "s"], [2, 0, "lamp", 1]]
    sheets = {"Hardware": hardware, "a": track("A (red)", 1), "b": track("B: blue", 3, first=10)}
    pose = read_pose(path := workbook(tmp_path / "a.xlsx", **sheets))
    assert (pose.names, pose.fps) == (("A (red)", "B: blue"), 25)
    assert_array_equal(pose.tracks.xy[9:11, :, 0, 0], [[20, np.nan], [20, 60]])
    assert "These sheets were left out: Hardware." in pose.notes
    assert bouts_in(path) == [["Rear", "A (red)", 0, 5], ["Rear", "B: blue", 10, 15]]


def test_ethovision_log_of_manual_scoring(tmp_path):
    events = [
        (0.2, "A", "sniff", "state start"),
        (0.4, "B", "sniff", "State start"),
        (0.6, "A", "sniff", "state stop"),
        (1.0, "A", "bite", "point event"),
    ]
    sheets = {"a": track("A", 1), "b": track("B", 3)}
    path = workbook(tmp_path / "a.xlsx", **sheets, scoring=log(*events))
    assert bouts_in(path) == [["bite", "A", 25, 26], ["sniff", "A", 5, 15], ["sniff", "B", 10, 50]]
    (step,) = import_files(path, tmp_path / "out", labels=path, dry_run=True).steps
    assert "mouse2,mouse1,sniff" in map(str, step.video.labeled)
    assert bouts_in(workbook(path, scoring=log(*events[::2]))) == [["sniff", None, 5, 15]]
    with pytest.raises(DataError, match="row 4: 'sniff' has no start"):
        bouts_in(workbook(path, **sheets, scoring=log(events[2])))


def test_ethovision_arenas_are_not_one_video(tmp_path):
    path = workbook(tmp_path / "a.xlsx", a=track("A", 1), b=track("A", 3, arena="Arena 2"))
    for read in (read_pose, read_observations):
        with pytest.raises(DataError, match=r"several arenas: Arena 1, Arena 2\. Save a copy"):
            read(path)


@pytest.mark.parametrize(
    ("settings", "wanted", "undirected"),
    [({}, "mouse1,mouse2,attack", True), ({"agent": "mouse2"}, "mouse2,mouse1,attack", False)],
)
def test_simba_labels_describe_the_pair(tmp_path, settings, wanted, undirected):
    names = [f"{part}_{k}_{coord}" for k in (1, 2) for part in PARTS for coord in "xyp"]
    table = pd.DataFrame(WALK.reshape(40, -1), columns=names).assign(attack=ATTACK)
    table.to_csv(path := tmp_path / "a.csv")
    plan = import_files(path, tmp_path / "out", labels=path, fps=25, dry_run=True, **settings)
    (step,) = plan.steps
    assert [*map(str, step.video.labeled)] == [wanted]
    assert ("attack" in step.video.undirected) is undirected
    assert ("these actions are undirected: attack" in str(plan)) is undirected


@pytest.mark.parametrize("role", ["pose", "labels"])
def test_a_folder_says_what_its_unusable_files_are(tmp_path, role):
    (folder := tmp_path / "files").mkdir()
    with zipfile.ZipFile(folder / "a.ods", "w") as archive:
        archive.writestr("mimetype", "")
        archive.writestr("content.xml", "")
    (folder / "b.xls").write_bytes(b"\xd0\xcf\x11\xe0")
    save(folder / "c.csv", [["paw_x", "paw_y", "paw_z", "paw_ncams"], [1, 2, 3, 2]])
    files = {"pose": dlc(tmp_path / "a.csv", WALK[:, 0], PARTS), role: folder}
    said = r"(?s)holds no .*a.ods is an OpenDocument.*b.xls is an old.*c.csv holds 3-D points"
    with pytest.raises(DataError, match=said):
        import_files(out=tmp_path / "out", fps=25, **files)
