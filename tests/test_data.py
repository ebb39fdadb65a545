import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mouse_feats.core.errors import DataError
from mouse_feats.data.bouts import BOUT_COLUMNS, read_bouts
from mouse_feats.data.dataset import as_dataset, load_dataset
from mouse_feats.data.tables import read_table, write_table
from mouse_feats.data.tracks import Tracks, read_points, read_tracks
from mouse_feats.data.writer import Recording, update_rows, write_dataset

ROW = {"lab_id": "A", "video_id": 1, "frames_per_second": 30}
STILL = Tracks(np.ones((5, 2, 1, 2), "float32"), (1, 2), ("nose",))


def test_the_real_mabe_table_opens_without_its_tracks(shared):
    videos = load_dataset(shared / "data/mabe")
    table = pd.read_csv(shared / "data/mabe/train.csv")
    assert [video.video_id for video in videos] == table.video_id.tolist()
    assert sum(not video.labeled for video in videos) == 15
    for video, cell in zip(videos, table.behaviors_labeled.fillna("[]"), strict=True):
        assert sorted(map(str, video.labeled)) == sorted({*json.loads(cell.replace("'", ""))})


@pytest.mark.parametrize("column", ["mouse1_id", "mouse2_name", "cage", "Ear tag"])
@pytest.mark.parametrize("ids", [["3.1", "3.10"], ["007", "7"], ["1e3", "1000"], ["3.0", "3.00"]])
def test_ids_that_look_like_one_number_stay_apart_through_every_rewrite(tmp_path, column, ids):
    rows = [ROW | {"video_id": k, column: text} for k, text in enumerate(ids)]
    write_dataset(tmp_path, [Recording(row, STILL) for row in rows])
    write_dataset(tmp_path, [Recording(ROW | {"video_id": 9}, STILL)])
    update_rows(tmp_path, "train", {9: {"genotype": "+/+"}})
    assert [video.fact(column) for video in load_dataset(tmp_path)] == [*ids, None]


def test_update_rows_refuses_what_would_lose_a_video(tmp_path):
    before = write_dataset(tmp_path, [Recording(ROW, STILL)]).table_path.read_bytes()
    for changes, message in [
        ({2: {"genotype": "wt"}}, "has no video 2"),
        ({1: {"lab_id": "B"}}, "names the files"),
        ({1: {"frames_per_second": None}}, "must be the video's frame rate"),
    ]:
        with pytest.raises(DataError, match=message):
            update_rows(tmp_path, "train", changes)
    assert (tmp_path / "train.csv").read_bytes() == before


def test_a_video_that_release_0_1_half_replaced_is_refused_until_written_again(tmp_path):
    write_dataset(tmp_path, [Recording(ROW | {"half_replaced": "yes"}, STILL)])
    with pytest.raises(DataError, match="import was interrupted"):
        load_dataset(tmp_path)
    write_dataset(tmp_path, [Recording(ROW, STILL)], overwrite=True)
    assert "half_replaced" not in load_dataset(tmp_path).table


def test_real_tracks_equal_what_pandas_reads(shared):
    video = load_dataset(shared / "data/rats", "test")[0]
    tracks, rows = video.tracks(), pd.read_parquet(video.tracking_path)
    at = rows.video_frame, rows.mouse_id - 1, [tracks.bodyparts.index(p) for p in rows.bodypart]
    assert_array_equal(tracks.xy[at], rows[["x", "y"]])
    assert np.isfinite(tracks.xy[..., 0]).sum() == rows.x.notna().sum()


@given(st.integers(0, 2**32 - 1), st.integers(1, 9), st.sets(st.integers(0, 7), min_size=1))
def test_tracks_round_trip_in_any_row_order(tmp_path_factory, seed, frames, mice):
    rng = np.random.default_rng(seed)
    xy = rng.normal(size=(frames, len(mice), 3, 2)).astype("float32")
    xy[rng.random(xy.shape) < rng.random()] = np.nan
    tracks = Tracks(xy, tuple(sorted(mice)), ("nose", "é,", "1"))
    video = write_dataset(tmp_path_factory.mktemp("set"), [Recording(ROW, tracks)])[0]
    pd.read_parquet(video.tracking_path).sample(frac=1, random_state=0).to_parquet(
        video.tracking_path, row_group_size=7
    )
    assert video.tracks().mice == tracks.mice
    assert_array_equal(video.tracks(tracks.bodyparts).xy, xy)


@given(st.lists(st.text("=+-@'\",\n a0é", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_text_survives_csv_and_is_no_formula(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    write_table(pd.DataFrame({"name": names}), path)
    assert read_table(path, text=["name"]).name.tolist() == names
    assert not pd.read_csv(path, dtype=str).name.str.match(r"[=+\-@]").any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frames_per_second": 0}, "frames_per_second"),
        ({"frames_per_second": "fast"}, "frames_per_second"),
        ({"frames_per_second": np.nan}, "frames_per_second"),
        ({"video_id": 1.5}, "whole number"),
        ({"lab_id": "../up"}, "cannot name a folder"),
        ({"lab_id": np.nan}, "cannot name a folder"),
        ({"cnt_frames": 10**12}, "limit"),
        ({"cnt_frames": -1}, "cnt_frames"),
        ({"behaviors_labeled": "attack"}, "JSON list"),
        ({"behaviors_labeled": '["mouse1,attack"]'}, "not like"),
        ({"scored_frames": "[[9, 3]]"}, "scored_frames"),
        ({"scored_frames": "[1, 2]"}, "scored_frames"),
    ],
)
def test_a_bad_row_names_its_file_and_cause(tmp_path, change, message):
    pd.DataFrame([ROW | change]).to_csv(tmp_path / "train.csv", index=False)
    with pytest.raises(DataError, match=f"train.csv.*{message}"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [np.inf, 0]}, "infinite"),
        ({"y": [0, -1e300]}, "infinite"),
        ({"x": ["left", "1"]}, "numbers"),
        ({"video_frame": [0, 10**12]}, "limit"),
        ({"video_frame": [-1, 0]}, "count from 0"),
        ({"video_frame": [0.5, 1]}, "whole numbers"),
        ({"video_frame": [np.nan, 1]}, "empty"),
        ({"video_frame": [1, 1]}, "two places"),
        ({"mouse_id": ["a", "b"]}, "whole numbers"),
        ({"bodypart": [None, "nose"]}, "empty"),
        ({"y": None}, "no column y"),
        ({"bodypart": None}, "no column bodypart"),
    ],
)
def test_bad_tracks_name_their_file_and_cause(tmp_path, change, message):
    good = {"video_frame": [0, 1], "mouse_id": 1, "bodypart": "nose", "x": [0, 1], "y": 0.0}
    columns = {name: v for name, v in (good | change).items() if v is not None}
    pd.DataFrame(columns).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(DataError, match=f"1.parquet.*{message}"):
        read_points(tmp_path / "1.parquet")


def test_a_truncated_file_is_refused(tmp_path):
    video = write_dataset(tmp_path, [Recording(ROW, STILL)])[0]
    video.tracking_path.write_bytes(video.tracking_path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not a whole Parquet file"):
        video.tracks()


def test_no_labels_differ_from_no_bouts(tmp_path):
    looked = Recording(ROW | {"video_id": 2}, STILL, pd.DataFrame())
    unknown, nothing = write_dataset(tmp_path, [Recording(ROW, STILL), looked])
    assert unknown.bouts() is None
    assert nothing.bouts().empty
    pd.DataFrame().to_parquet(nothing.annotation_path)
    assert list(nothing.bouts()) == BOUT_COLUMNS


def test_adding_keeps_the_rows_that_were_there(tmp_path):
    first = ROW | {"video_id": 2**60 + 1, "cage": "007", "genotype": "+/-", "dose": 0.1}
    write_dataset(tmp_path, [Recording(first, STILL)])
    videos = write_dataset(tmp_path, [Recording(ROW | {"sex": "male"}, STILL)])
    assert {name: videos[0].row[name] for name in first} == first
    assert [video.fact("sex") for video in videos] == [None, "male"]


def test_a_later_format_is_refused(tmp_path):
    write_dataset(tmp_path, [Recording(ROW, STILL)])
    stamp = tmp_path / "dataset.json"
    stamp.write_text(stamp.read_text().replace("1", "99"))
    with pytest.raises(DataError, match="Upgrade"):
        as_dataset([ROW], root=tmp_path)
    with pytest.raises(DataError, match="Upgrade"):
        load_dataset(tmp_path)


def test_rows_in_any_form_find_their_split(tmp_path):
    write_dataset(tmp_path, [Recording(ROW | {"video_id": 5}, STILL)])
    videos = write_dataset(tmp_path, [Recording(ROW, STILL)], "test")
    table = videos.table
    for rows in (table, table.to_dict("records"), list(table.itertuples()), [table.iloc[0]]):
        assert as_dataset(rows, tmp_path)[0].tracking_path == videos[0].tracking_path
    assert as_dataset(list(videos)).split == "test"


@pytest.mark.parametrize(
    "row", ["1,mouse1,self,rear,5,2", "1,rat,self,rear,0,2", "1,mouse1,self,,0,2", "1,mouse1,self"]
)
def test_a_bad_bout_names_its_row(tmp_path, row):
    (tmp_path / "b.csv").write_text(f"{','.join(BOUT_COLUMNS)}\n\n{row}\n")
    with pytest.raises(DataError, match=r"b\.csv, row 3"):
        read_bouts(tmp_path / "b.csv")


@pytest.mark.parametrize("kind", ["whole", "gaps", "shuffled", "late mouse", "late part", "twice"])
def test_a_file_read_in_pieces_is_the_file_read_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("mouse_feats.data.tracks._PIECE_ROWS", 25)
    cells = pd.MultiIndex.from_product([range(40), [1, 3], ["nose", "ear", "neck"]])
    table = cells.to_frame(False, ["video_frame", "mouse_id", "bodypart"])
    table[["x", "y", "confidence"]] = np.random.default_rng(0).random((240, 3))
    late = table["video_frame"] > 20
    table = {
        "whole": table,
        "gaps": table[(table.index < 6) | (table["x"] > 0.2)],
        "shuffled": table.sample(frac=1, random_state=0),
        "late mouse": table[late | (table["mouse_id"] == 1)],
        "late part": table[late | (table["bodypart"] != "ear")],
        "twice": pd.concat([table[:50], table[49:].assign(x=9.0)]),
    }[kind]
    table.to_parquet(path := tmp_path / "1.parquet", row_group_size=50, index=False)
    if kind == "twice":
        with pytest.raises(DataError, match="two places"):
            read_tracks(path, 45)
        return
    whole = read_points(path, 45).dense()
    if kind in ("whole", "gaps"):
        monkeypatch.delattr("mouse_feats.data.tracks.read_points")
    pieces = read_tracks(path, 45)
    assert (pieces.mice, pieces.bodyparts) == (whole.mice, whole.bodyparts)
    np.testing.assert_array_equal(pieces.xy, whole.xy)
    np.testing.assert_array_equal(pieces.confidence, whole.confidence)
