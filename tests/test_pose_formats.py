"""Pose readers, against the real samples and against files that other libraries write."""

import csv
import pickle
import random
import socket
import sys
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mouse_feats.core.errors import DataError
from mouse_feats.formats.detections import Detections, assemble
from mouse_feats.formats.reading import pose_format, read_pose
from mouse_feats.formats.skeleton import standard_parts

NAMES, PARTS = ("Mäuschen", "b"), ("snout", "tail base")
COLUMNS = [("DLC", a, p, c) for a in NAMES for p in PARTS for c in ("x", "y", "likelihood")]
LEVELS = ("scorer", "individuals", "bodyparts", "coords")
# Simulated [frames, animals, parts, (x, y, confidence)], with nobody there at either end.
TRUTH = (np.random.default_rng(0).integers(4, 4000, (8, 2, 2, 3)) / [4, 4, 4096]).astype("f4")
TRUTH[[0, 4, 7]] = np.nan


def points(pose):
    return np.concatenate([pose.tracks.xy, pose.tracks.confidence[..., None]], -1)


def without_placeholders(values):
    values = np.array(values, np.float32)
    xy = values[..., :2]
    values[np.isnan(xy).any(-1) | (xy == 0).all(-1) | (xy == -1).all(-1)] = np.nan
    return values


def cells(values):
    return ["" if np.isnan(value) else repr(float(value)) for value in np.ravel(values)]


def dlc_rows():
    header = [[level, *(column[k] for column in COLUMNS)] for k, level in enumerate(LEVELS)]
    return header + [[str(k), *cells(frame)] for k, frame in enumerate(TRUTH)]


def tidy_rows():
    header = ["frame", "mouse_id", "bodypart", "x", "y", "confidence"]
    index = np.ndindex(TRUTH.shape[:3])
    return [header] + [[str(k), NAMES[a], PARTS[p], *cells(TRUTH[k, a, p])] for k, a, p in index]


def sleap_rows():
    header = ["track", "frame_idx", "instance.score"]
    header += [f"{part}.{coord}" for part in PARTS for coord in ("x", "y", "score")]
    return [header] + [[NAMES[a], str(k), "1", *cells(TRUTH[k, a])] for k, a in np.ndindex(8, 2)]


def save(path, rows, delimiter=",", encoding="utf-8", end="\n"):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=end).writerows(rows)
    return path


def dlc_table(path, names=None, index=range(8)):
    rows = np.zeros(8, [("index", "i8"), ("values_block_0", "f8", (12,))])
    rows["index"], rows["values_block_0"] = index, TRUTH.reshape(8, -1)
    with h5py.File(path, "w") as file:
        file["df_with_missing/table"] = rows
        stored = np.bytes_(names or pickle.dumps(COLUMNS, 0))
        file["df_with_missing/table"].attrs["values_block_0_kind"] = stored
    return path


def dlc_fixed(path):
    columns = pd.MultiIndex.from_tuples(COLUMNS)
    with h5py.File(path, "w") as file:
        file["df/axis1"] = np.arange(8)
        for block, part in enumerate([slice(0, 5), slice(5, None)]):
            file[f"df/block{block}_values"] = TRUTH.reshape(8, -1)[:, part]
            for k, level in enumerate(columns.levels):
                file[f"df/block{block}_items_level{k}"] = np.array([w.encode() for w in level])
                file[f"df/block{block}_items_label{k}"] = columns.codes[k][part]
    return path


def analysis(path):
    with h5py.File(path, "w") as file:
        file["tracks"] = TRUTH[..., :2].transpose(1, 3, 2, 0)
        file["point_scores"] = TRUTH[..., 2].transpose(1, 2, 0)
        file["node_names"], file["track_names"] = PARTS, NAMES
    return path


def nwb(path, times=None):
    with h5py.File(path, "w") as file:
        for a, p in np.ndindex(2, 2):
            series = file.create_group(f"processing/behavior/{NAMES[a]}/{PARTS[p]}")
            series.attrs["neurodata_type"] = "PoseEstimationSeries"
            series.parent.attrs["neurodata_type"] = "PoseEstimation"
            rows = slice(None) if times is None else np.round(times * 29.97).astype(int)
            series["data"], series["confidence"] = TRUTH[rows, a, p, :2], TRUTH[rows, a, p, 2]
            if times is None:
                series["starting_time"] = 0.0
                series["starting_time"].attrs["rate"] = 29.97
            else:
                first = h5py.SoftLink(f"/processing/behavior/{NAMES[0]}/{PARTS[0]}/timestamps")
                series["timestamps"] = first if a or p else times
    return path


def jabs(path):
    with h5py.File(path, "w") as file:
        file["poseest/points"] = np.arange(1, 145, dtype="u2").reshape(3, 2, 12, 2)
        file["poseest/confidence"] = np.ones((3, 2, 12))
        file["poseest/instance_track_id"] = [[0, 1], [1, 0], [0, 1]]
    return path


def parquet(path):
    table = pd.read_csv(save(path, tidy_rows())).rename(columns={"frame": "video_frame"})
    table.to_parquet(path)
    return path


TABLES = [dlc_rows, tidy_rows, sleap_rows]
HDF5 = [dlc_table, dlc_fixed, analysis, nwb]


# The real samples


def test_deeplabcut_csv_samples(shared):
    paths = sorted((shared / "data/formats/deeplabcut").glob("*.csv"))
    assert len(paths) == 5
    for path in paths:
        rows = list(csv.reader(path.read_text().splitlines()))
        top = 4 if rows[1][0] == "individuals" else 3
        values = [[float(cell or "nan") for cell in row[1:]] for row in rows[top:]]
        pose = read_pose(path)
        assert pose.tracks.bodyparts == tuple(dict.fromkeys(rows[top - 2][1:]))
        assert pose.names == (tuple(dict.fromkeys(rows[1][1:])) if top == 4 else ("mouse1",))
        wanted = np.reshape(values, (len(values), len(pose.names), -1, 3))
        assert_allclose(points(pose), without_placeholders(wanted), rtol=2e-7)


def test_rat_video_equals_its_copy(shared):
    pose = read_pose(next((shared / "data/formats/deeplabcut").glob("10DLC*")))
    copy = pd.read_parquet(shared / "data/rats/train_tracking/rats/10.parquet").dropna(subset="x")
    part = [pose.tracks.bodyparts.index(name) for name in copy.bodypart]
    ours = points(pose)[copy.video_frame, copy.mouse_id - 1, part]
    assert_allclose(ours, copy[["x", "y", "confidence"]], atol=0.0051)
    assert np.isfinite(pose.tracks.xy[..., 0]).sum() == len(copy)
    assert np.isnan(pose.tracks.xy[0]).all()


def test_deeplabcut_hdf5_samples(shared):
    folder = shared / "data/formats/deeplabcut"
    pair = read_pose(folder / "testDLC_h5_table_madlc.h5")
    twin = read_pose(folder / "testDLC_csv_table_madlc.csv")
    assert (pair.names, pair.tracks.bodyparts) == (twin.names, twin.tracks.bodyparts)
    assert_allclose(points(pair)[:97], points(twin), rtol=2e-7)
    one = read_pose(folder / "testDLC_h5_table.h5")
    with h5py.File(folder / "testDLC_h5_table.h5") as file:
        wanted = file["df/block0_values"][()].reshape(100, 1, 14, 3)
    assert_array_equal(points(one), without_placeholders(wanted))
    assert one.tracks.bodyparts[:2] == ("Nose", "Left_ear")


def test_jabs_sample(shared):
    path = shared / "data/formats/jabs/sample_pose_est_v5.h5"
    pose, wanted = read_pose(path), np.full((1800, 3, 12, 3), np.nan, np.float32)
    with h5py.File(path) as file:
        yx, sure, ids = (
            file["poseest"][name][()] for name in ("points", "confidence", "instance_embed_id")
        )
    for frame, k in np.argwhere((ids >= 1) & (ids <= 3)):
        wanted[frame, ids[frame, k] - 1] = np.c_[yx[frame, k, :, 1::-1], sure[frame, k]]
    assert_array_equal(points(pose), without_placeholders(wanted))
    assert pose.notes == ("52 detections with no identity were left out.",)


def test_nwb_sample(shared):
    path = shared / "data/formats/nwb/sample_nwb_.nwb"
    pose = read_pose(path)
    assert pose.tracks.bodyparts == ("snout", "leftear", "rightear", "tailbase")
    assert (pose.names, pose.fps) == (("ind1",), None)
    with h5py.File(path) as file:
        for k, part in enumerate(pose.tracks.bodyparts):
            series = file[f"processing/behavior/PoseEstimation/ind1_{part}"]
            wanted = np.c_[series["data"], series["confidence"]]
            assert_array_equal(points(pose)[:, 0, k], wanted.astype("f4"))


def test_sleap_analysis_sample(shared):
    pose = read_pose(shared / "data/formats/sleap/untracked_multi_matlab.analysis.h5")
    assert pose.tracks.xy[:, :, 0, 0].T.tolist() == [[*range(10, 15)], [*range(100, 105)]]
    assert pose.video == "untracked_multi_video.mp4"


def test_slp_samples(shared):
    pytest.importorskip("sleap_io")
    folder = shared / "data/formats/sleap"
    twin = read_pose(folder / "testDLC_sleap.analysis.h5")
    assert_array_equal(points(read_pose(folder / "testDLC_sleap.slp")), points(twin))
    for path, table in [
        (folder / "centered_pair_predictions.slp", "pred_points"),
        (shared / "data/videos/clip.slp", "points"),
    ]:
        with h5py.File(path) as file:
            stored, instances, frames = (file[name][()] for name in (table, "instances", "frames"))
        pose = read_pose(path)
        wanted = np.full((len(frames), 2, len(pose.tracks.bodyparts), 2), np.nan, np.float32)
        for one in instances[instances["track"] < 2]:
            own = stored[one["point_id_start"] : one["point_id_end"]]
            xy = np.where(own["visible"][:, None], np.c_[own["x"], own["y"]], np.nan)
            wanted[frames["frame_idx"][one["frame_id"]], one["track"]] = xy
        assert_array_equal(pose.tracks.xy, wanted)
        assert any("74 detections" in note for note in pose.notes) == (table == "pred_points")


def test_only_pose_files_are_recognised(shared):
    paths = [*(shared / "data/formats").glob("*/*"), shared / "data/videos/clip.mp4"]
    for path in paths:
        is_pose = path.parent.name not in ("boris", "caltech", "videos")
        assert (pose_format(path) is not None) == is_pose, path


# Variants of each format


@pytest.mark.parametrize("write", [*HDF5, parquet])
def test_binary_layouts(tmp_path, write):
    pose = read_pose(write(tmp_path / "any.name"))
    assert (pose.names, pose.tracks.bodyparts) == (NAMES, PARTS)
    assert_array_equal(points(pose), TRUTH)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "variant", ["plain", "german", "tabs", "bom", "title", "empty rows", "spaces", "case", "xlsx"]
)
def test_spreadsheet_variants(tmp_path, table, variant):
    rows, path, how = table(), tmp_path / "pose.csv", {}
    if variant == "german":
        rows = [[c.replace(".", ",") if c[:1].isdigit() else c for c in row] for row in rows]
        how = {"delimiter": ";", "encoding": "cp1252", "end": "\r\n"}
    elif variant == "tabs":
        how = {"delimiter": "\t", "encoding": "utf-16", "end": "\r\n"}
    elif variant == "bom":
        how = {"encoding": "utf-8-sig"}
    elif variant == "title":
        rows = [["Trial 3,\nday 1"], [], *rows]
    elif variant == "empty rows":
        rows = [r for row in rows for r in (row, [], [""] * len(row))]
    elif variant == "spaces":
        rows = [[f" {cell} " for cell in row] for row in rows]
    elif variant == "case":
        words = {*LEVELS, "x", "y", "likelihood", "frame", "mouse_id", "bodypart", "track"}
        rows = [[cell.upper() if cell in words else cell for cell in row] for row in rows]
    if variant == "xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in rows:
            book.active.append([float(c) if c[:1].isdigit() else c or None for c in row])
        book.save(path)
    else:
        save(path, rows, **how)
    pose = read_pose(path)
    assert (pose.names, pose.tracks.bodyparts) == (NAMES, PARTS)
    assert_array_equal(points(pose), TRUTH)


@pytest.mark.parametrize("table", TABLES)
def test_absent_and_shuffled_rows_shift_nothing(tmp_path, table):
    rows = table()
    top = 4 if table is dlc_rows else 1
    body = [row for row in rows[top:] if row[-1]]
    pose = read_pose(save(tmp_path / "a.csv", rows[:top] + body[:2] + body[:1:-1]))
    assert_array_equal(points(pose), TRUTH[:7])


def test_lightning_pose_and_placeholders(tmp_path):
    rows = [
        ["scorer", *["heatmap_tracker"] * 4, "set"],
        ["bodyparts", *["nose"] * 4, ""],
        ["coords", "x", "y", "likelihood", "zscore", ""],
    ]
    given = [(0, 0, 0.9), (-1, -1, 0.9), (5, 5, -1), (5, "", 0.9), (0, -1, 0.5)]
    rows += [[k, *point, 3, "train"] for k, point in enumerate(given)]
    pose = read_pose(save(tmp_path / "a.csv", rows))
    assert pose.format == "Lightning Pose CSV"
    assert_array_equal(points(pose)[:, 0, 0], [[np.nan] * 3] * 4 + [[0, -1, 0.5]])


def test_nwb_times_give_frames_and_rate(tmp_path):
    assert read_pose(nwb(tmp_path / "a.nwb")).fps == pytest.approx(29.97, abs=1e-4)
    pose = read_pose(nwb(tmp_path / "b.nwb", np.array([1, 2, 3, 5, 6]) / 29.97))
    assert pose.fps == pytest.approx(29.97, abs=1e-4)
    assert_array_equal(points(pose), TRUTH[:7])


def test_jabs_version_3_follows_its_tracks(tmp_path):
    assert read_pose(jabs(tmp_path / "a.h5")).tracks.xy[:, 0, 0, 0].tolist() == [2, 74, 98]


def sleap_labels(video="absent.mp4", tracked=True):
    sio = pytest.importorskip("sleap_io")
    skeleton, tracks = sio.Skeleton(list(PARTS), name="rat"), [sio.Track(name) for name in NAMES]
    film = sio.Video(video, open_backend=False, backend_metadata={"shape": (8, 9, 9, 1), "fps": 25})
    frames = []
    for k in (1, 2, 3, 5, 6):
        instances = [
            sio.PredictedInstance.from_numpy(
                TRUTH[k, a, :, :2],
                skeleton,
                TRUTH[k, a, :, 2],
                track=tracks[a] if tracked else None,
            )
            for a in range(2)
        ]
        frames.append(sio.LabeledFrame(film, k, instances))
    return sio, sio.Labels(frames)


def test_files_that_sleap_io_writes(tmp_path):
    sio, labels = sleap_labels()
    sio.save_slp(labels, str(tmp_path / "a.slp"))
    sio.save_csv(labels, tmp_path / "a.csv", format="sleap")
    sio.save_analysis_h5(labels, tmp_path / "a.h5", preset="standard")
    for name in ("a.slp", "a.csv", "a.h5"):
        pose = read_pose(tmp_path / name)
        assert pose.names == NAMES
        assert_array_equal(points(pose)[:7], TRUTH[:7])
    pose = read_pose(tmp_path / "a.slp")
    assert (len(pose.tracks.xy), pose.fps, pose.video) == (8, 25, "absent.mp4")


def test_slp_corrections_win_and_untracked_instances_are_kept(tmp_path):
    sio, labels = sleap_labels()
    fixed = sio.Instance.from_numpy(np.full((2, 2), 7.0), labels.skeleton, track=labels.tracks[0])
    labels[0].instances.append(fixed)
    sio.save_slp(labels, str(path := tmp_path / "a.slp"))
    assert_array_equal(points(read_pose(path))[1], [[[7, 7, 1]] * 2, TRUTH[1, 1]])
    sio.save_slp(sleap_labels(tracked=False)[1], str(path))
    with pytest.raises(DataError, match=r"10 untracked instances.*--animals 2"):
        read_pose(path)
    assert_array_equal(np.sort(points(read_pose(path, animals=2)), 1), np.sort(TRUTH, 1))


@pytest.mark.parametrize("place", [0, 2])
def test_corrections_win_in_the_csv_that_sleap_io_writes(tmp_path, place):
    sio, labels = sleap_labels()
    fixed = sio.Instance.from_numpy(np.full((2, 2), 7.0), labels.skeleton, track=labels.tracks[0])
    labels[0].instances.insert(place, fixed)
    labels[0].instances = [one for one in labels[0].instances if one.track is fixed.track]
    sio.save_csv(labels, path := tmp_path / "a.csv", format="sleap")
    assert_array_equal(read_pose(path).tracks.xy[1], [[[7, 7]] * 2, [[np.nan] * 2] * 2])


@pytest.mark.parametrize("tracked", [True, False])
def test_tracks_that_sleap_io_makes_up_are_reported(tmp_path, tracked):
    sio, labels = sleap_labels(tracked=tracked)
    for k, track in enumerate(labels.tracks):
        track.name = f"track_{k}"
        for frame in labels:
            frame.instances[k].tracking_score = 0.9
    sio.save_analysis_h5(labels, tmp_path / "a.h5")
    assert any("never tracked" in note for note in read_pose(tmp_path / "a.h5").notes) != tracked


def test_slp_opens_no_video(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        (tmp_path / "film.mp4").touch()
        for video in (f"http://127.0.0.1:{server.getsockname()[1]}/a.mp4", f"{tmp_path}/film.mp4"):
            sio, labels = sleap_labels()
            sio.save_slp(labels, str(path := tmp_path / "a.slp"))
            with h5py.File(path, "a") as file:
                stored = file.pop("videos_json")[0]
                video = video.replace("\\", "/")
                file["videos_json"] = [stored.replace(b"absent.mp4", video.encode())]
            touched = []
            with monkeypatch.context() as patch:
                for owner, name in [
                    (sio.Video, "exists"),
                    (sio.Video, "open"),
                    (sio.VideoBackend, "from_filename"),
                ]:
                    patch.setattr(owner, name, lambda *a, log=touched, **k: log.append(a))
                assert read_pose(path).video == video
            assert not touched
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_missing_extra_names_its_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sleap_io", None)
    with h5py.File(tmp_path / "a.slp", "w") as file:
        file["frames"] = file["instances"] = file["videos_json"] = [0]
    with pytest.raises(DataError, match=r'pip install "\.\[sleap\]"'):
        read_pose(tmp_path / "a.slp")


# Identities


@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([0, 0.02, 0.3, 1]), st.booleans())
def test_fragments_become_the_real_animals(seed, animals, breaks, untracked):
    rng = np.random.default_rng(seed)
    truth = 100 + rng.normal(size=(60, animals, 2, 2)).cumsum(0, dtype="f4")
    truth += 200 * np.arange(animals)[:, None, None]
    truth[1:][rng.random((59, animals)) < 0.1] = np.nan
    track = (rng.random((60, animals)) < breaks).cumsum(0) * animals + np.arange(animals)
    frame, animal = rng.permutation(np.argwhere(~np.isnan(truth[:, :, 0, 0]))).T
    track = np.full(len(frame), -1) if untracked else track[frame, animal]
    names = [str(k) for k in range(track.max() + 1)]
    found = Detections(frame, track, truth[frame, animal], None, names, PARTS, n_frames=60)
    xy = assemble(found, "a.slp", animals)[0].xy
    assert_array_equal(xy[:, np.argsort(xy[0, :, 0, 0])], truth)


def test_a_real_animal_is_never_dropped_to_fit_the_number(tmp_path):
    with pytest.raises(DataError, match="shows 2 animals in most frames, not 1"):
        read_pose(save(tmp_path / "a.csv", dlc_rows()), animals=1)


@given(st.lists(st.sampled_from(["nose", "Nose", "snout", "l_ear", "Ear_left", "ear_left", "x"])))
def test_no_two_parts_meet(names):
    mapping = standard_parts(names)
    assert len(set(mapping.values())) == len(mapping) == len(set(names))


# Bad files


@pytest.mark.parametrize(
    ("row", "column", "cell", "message"),
    [
        (5, 0, "-1", "has frame -1"),
        (5, 0, "1.5", "has frame 1.5"),
        (5, 0, "2", "frame 2 more than once"),
        (5, 0, "", "row 6: frame is empty"),
        (5, 0, "labeled-data/a/img1.png", "not labelled images"),
        (5, 1, "inf", "infinite or vast value in frame 1"),
        (5, 1, "lost", "row 6: Mäuschen snout x is 'lost'"),
        (3, 2, "x", "two columns for"),
        (3, 3, "z", "3D points"),
    ],
)
def test_bad_cells_are_named(tmp_path, row, column, cell, message):
    rows = dlc_rows()
    rows[row][column] = cell
    with pytest.raises(DataError, match=message):
        read_pose(save(tmp_path / "a.csv", rows))


def test_cut_and_contradictory_tables_are_refused(tmp_path):
    with pytest.raises(DataError, match="row 13: 2 cells under 13"):
        read_pose(save(tmp_path / "a.csv", [*dlc_rows(), ["8", "12.5"]]))
    with pytest.raises(DataError, match="snout in two places in frame 1"):
        read_pose(save(tmp_path / "a.csv", [*tidy_rows(), [1, "b", "snout", 3, 4, 1]]))


def test_vast_files_are_refused_without_allocating(tmp_path):
    paths = [dlc_table(tmp_path / "table.h5", index=[*range(7), 10**12])]
    for table in TABLES:
        rows = table()
        rows[-1][table is sleap_rows] = str(10**12)
        paths.append(save(tmp_path / table.__name__, rows))
    for write, name, shape in [
        (analysis, "tracks", (2, 2, 2, 10**12)),
        (jabs, "poseest/points", (10**12, 2, 12, 2)),
        (nwb, "processing/behavior/b/snout/data", (10**12, 2)),
    ]:
        paths.append(write(tmp_path / write.__name__))
        with h5py.File(paths[-1], "a") as file:
            del file[name]
            file.create_dataset(name, shape, "f4", chunks=True)
    tracemalloc.start()
    try:
        for path in paths:
            with pytest.raises(DataError, match="frames, and the limit is 50,000,000"):
                read_pose(path)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_a_pickle_that_asks_to_run_code_is_refused(tmp_path):
    class Hostile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(DataError, match=r"ask to run .*open; refused"):
        read_pose(dlc_table(tmp_path / "a.h5", pickle.dumps([Hostile()], 0)))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(DataError, match="column names are damaged"):
        read_pose(dlc_table(tmp_path / "a.h5", b"(lp99999999\n."))


@pytest.mark.parametrize("kind", ["link", "soft link", "storage", "virtual"])
@pytest.mark.parametrize("slp", [False, True])
def test_other_files_are_not_read(tmp_path, kind, slp):
    other, shape = str(analysis(tmp_path / "other.h5")), (2, 2, 2, 8)
    with h5py.File(analysis(tmp_path / "a.h5"), "a") as file:
        del file["tracks"]
        if slp:
            file["frames"] = file["instances"] = file["videos_json"] = [0]
        if kind == "link":
            file["tracks"] = h5py.ExternalLink(other, "tracks")
        elif kind == "soft link":
            file["door"], file["tracks"] = (
                h5py.ExternalLink(other, "/"),
                h5py.SoftLink("door/tracks"),
            )
        elif kind == "storage":
            file.create_dataset("tracks", shape, "u1", external=[(other, 0, 64)])
        else:
            layout = h5py.VirtualLayout(shape, "f4")
            layout[...] = h5py.VirtualSource(other, "tracks", shape)
            file.create_virtual_dataset("tracks", layout)
    with pytest.raises(DataError, match="in another file"):
        read_pose(tmp_path / "a.h5")


def outcome(path, animals=None):
    "The DataError that `path` gives, or None; anything else fails the test."
    try:
        assert not np.isinf(read_pose(path, animals=animals).tracks.xy).any()
    except DataError as error:
        return error
    return None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounds", [60, pytest.param(800, marks=pytest.mark.slow)])
@pytest.mark.parametrize("table", TABLES)
def test_fuzzed_tables(tmp_path, table, rounds):
    rng, path = random.Random(0), tmp_path / "a.csv"
    clean = save(path, table()).read_bytes()
    bits = [b"", b",", b";", b"\n", b'"', b"\0", b"\xff", b"-", b"e99", b"nan", b"x", b".", b" "]
    errors = []
    for _ in range(rounds):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(1 + min(len(data), rng.choice([60, 300, 9999])))
            data[at : at + rng.choice([0, 1, 1, 5, 80, 9999])] = rng.choice(bits)
        path.write_bytes(data)
        errors += filter(None, [outcome(path, rng.choice([None, 2]))])
    assert 0 < len(errors) < rounds
    for error in errors:  # each has a message of its own, not the last resort's
        assert str(path) in str(error)
        assert "damaged or unreadable" not in str(error)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounds", [25, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("write", [*HDF5, jabs])
def test_fuzzed_hdf5(tmp_path, write, rounds):
    rng, path = random.Random(0), tmp_path / "a.h5"
    clean = write(path).read_bytes()
    odd = [0, "text", [], [b"a", b"a"], [-1, 10**12], np.full((8, 2), np.inf), np.zeros((2,) * 4)]
    errors = []
    for _ in range(rounds):
        path.write_bytes(clean)
        with h5py.File(path, "a") as file:
            names = []
            file.visit(names.append)
            old = file.pop(name := rng.choice(names))
            if isinstance(old, h5py.Dataset) and old.shape and rng.random() < 0.5:
                file[name] = rng.choice([old[1:], old[()][::-1], old[()].T])
            elif rng.random() < 0.8:
                file[name] = rng.choice(odd)
        errors += filter(None, [outcome(path)])
    path.write_bytes(clean[: len(clean) // 2])
    assert errors
    assert all(str(path) in str(error) for error in [*errors, outcome(path)])
