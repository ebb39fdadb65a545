"""Label files in and out: real samples, each format's rules, round trips and damaged files."""

import csv
import gzip
import json
import random
import tempfile
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mouse_feats.cli import main
from mouse_feats.core.errors import DataError, DataWarning
from mouse_feats.data.bouts import BOUT_COLUMNS, write_bouts
from mouse_feats.data.clock import Clock
from mouse_feats.data.dataset import Dataset, load_dataset
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.formats.exporter import export_bouts
from mouse_feats.formats.importer import import_files
from mouse_feats.formats.label_bouts import Cast, score_video
from mouse_feats.formats.options import ImportConfig
from mouse_feats.formats.reading import label_format, read_observations

SAMPLES = {
    "boris/e3v813a-20210610T122332-122642_reencode.csv": "boris-tabular",
    "boris/test-multi-behaviors.boris": "boris-project",
    "boris/test.boris": "boris-project",
    "boris/test_export_aggregated_events_test_full_1.tsv": "boris-aggregated",
    "boris/test_export_events_tabular.tsv": "boris-tabular",
    "caltech/10_annot.txt": "caltech",
    "ethovision/raw_export.xlsx": "EthoVision",
    "simba/video_25.csv": "SimBA",
}
FACTS = "Observation id,Observation type,Source,Time offset (s),Media duration (s)"
SOURCE = "day 1,Media file(s),player #1:C:/films/a.mp4,10.5,60.000,25.000"
TABULAR = f"""{FACTS},FPS,Subject,Behavior,Modifier #1,Modifier #2,Behavior type,Time,Image index
{SOURCE},mâle,chase,None,pup,START,11.500,25
{SOURCE},pup,squeak,,,POINT,11.900,35
{SOURCE},mâle,chase,None,pup,STOP,12.500,50
"""
AGGREGATED = f"""{FACTS},FPS (frame/s),Subject,Behavior,Modifier #1,Behavior type,Start (s),Stop (s)
{SOURCE},mâle,chase,pup,STATE,11.500,12.500
{SOURCE},pup,squeak,,POINT,11.900,11.900
"""
OLD_TABULAR = """Observation id,day 1
Player #1,C:/films/a.mp4
Time offset (s),-0.5
Time,Media file path,Total length,FPS,Subject,Behavior,Modifier 1,Status
0.500,C:/films/a.mp4,60.000,25.0,mâle,chase,pup,START
0.900,C:/films/a.mp4,60.000,25.0,pup,squeak,None,POINT
1.500,C:/films/a.mp4,60.000,25.0,mâle,chase,pup,STOP
"""
SECONDS = "agent,target,action,start_s,stop_s\nmâle,pup,chase,1.0,2.0\npup,,squeak,1.4,1.44\n"
CLOCK = "subject,target,behaviour,onset,duration\nmâle,pup,chase,0:01.0,1\npup,,squeak,0:01.4,0\n"
FRAMES = "agent,target,action,start_frame,stop_frame\nmâle,pup,chase,25,50\npup,,squeak,35,36\n"
FLAGS = "frame,mâle:pup:chase,pup::squeak\n" + "".join(
    f"{k},{int(25 <= k < 50)},{int(k == 35)}\n" for k in range(55)
)
TABLES = dict(enumerate([TABULAR, AGGREGATED, OLD_TABULAR, SECONDS, CLOCK, FRAMES, FLAGS]))
TRUTH = [["mâle", "pup", "chase", 25, 50], ["pup", None, "squeak", 35, 36]]
CALTECH = "Caltech Behavior Annotator - Annotation File\nS1: start end type\n---\n1 5 other\n"


def read(folder, text):
    (folder / "labels.csv").write_text(text, encoding="utf-8")
    return read_observations(folder / "labels.csv")


def bouts_of(observation, fps=25):
    columns = ["agent", "target", "action", "start_frame", "stop_frame"]
    return observation.in_frames(Clock(fps))[columns].to_numpy().tolist()


def times(observation):
    return observation.events[["start", "stop"]].to_numpy().tolist()


def project(events, **facts):
    kinds = {"chase": "State event", "bite": "Point event"}
    ethogram = {code: {"code": code, "type": kind} for code, kind in kinds.items()}
    subjects = {name: {"name": name} for name in "abc"}
    seen = {"file": {"1": ["a.mp4"]}, "events": [[*event, ""] for event in events], **facts}
    content = {"behaviors_conf": ethogram, "subjects_conf": subjects, "observations": {"x": seen}}
    return json.dumps(content)


@pytest.fixture
def samples(shared):
    return shared / "data/formats"


def test_only_the_label_samples_are_taken_for_labels(samples):
    files = [path for path in samples.rglob("*") if path.is_file()]
    kinds = {path.relative_to(samples).as_posix(): label_format(path) for path in files}
    assert {name: kind for name, kind in kinds.items() if kind} == SAMPLES
    assert label_format(samples.parent / "rats/train.csv") is None


def test_two_mice_tabular_export(samples):
    path = samples / next(iter(SAMPLES))
    (seen,) = read_observations(path)
    presses = [row for row in csv.reader(path.read_text().splitlines()) if row[5] == "interact"]
    frames = [int((Decimal(row[0]) * 30).quantize(1, ROUND_HALF_UP)) for row in presses]
    pairs = zip(frames[::2], frames[1::2], strict=True)
    assert bouts_of(seen, 30) == [["adult", None, "interact", *pair] for pair in pairs]
    assert (seen.name, seen.fps, seen.duration, seen.events["row"][0]) == ("DLC3", 30, 190, 17)
    assert [Path(file).stem for file in seen.media] == [path.stem]


def test_a_compressed_project(tmp_path, monkeypatch):
    packed = gzip.compress(project([[1, "a", "chase", "b"], [2, "a", "chase", "b"]]).encode())
    (path := tmp_path / "day.boris.gz").write_bytes(packed)
    assert label_format(path) == "boris-project"
    assert bouts_of(*read_observations(path)) == [["a", "b", "chase", 25, 50]]
    (tmp_path / "a.csv").write_text("frame,mouse_id,bodypart,x,y\n99,a,nose,1,2\n99,b,nose,3,4\n")
    import_files(tmp_path / "a.csv", tmp_path / "s", labels=[tmp_path], fps=25, progress=False)
    assert load_dataset(tmp_path / "s").bouts()["start_frame"].tolist() == [25]
    with monkeypatch.context() as patch:
        patch.setattr("mouse_feats.formats.boris.MAX_LABEL_BYTES", len(packed) + 1)
        with pytest.raises(DataError, match="may have"):
            read_observations(path)
    for damaged in (packed[:-20], packed[:30] + bytes(9) + packed[39:]):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match=r"day\.boris\.gz is not a whole"):
            read_observations(path)


def test_times_that_count_from_the_videos_creation_date(tmp_path):
    made = 1_717_243_200
    events = [[made + 10 + t, "a", "chase", "b"] for t in (1.02, 2)]
    facts = {"media_creation_date_as_offset": True, "time offset": 10}
    info = {"media_creation_time": {"a.mp4": made}}
    (seen,) = read(tmp_path, project(events, media_info=info, **facts))
    assert (times(seen), bouts_of(seen)) == ([[1.02, 2]], [["a", "b", "chase", 26, 50]])
    (undated,) = read(tmp_path, project(events, **facts))
    assert "creation date" in undated.problem


def test_project_with_interleaved_states(samples):
    (seen,) = read_observations(samples / "boris/test-multi-behaviors.boris")
    assert times(seen) == [[9.955, 11.256], [26.605, 31.705], [28.205, 30.63]]
    assert seen.events["action"].tolist() == ["mm", "mm", "aa"]
    assert (seen.actions, seen.fps, seen.duration) == (("aa", "mm"), 30, 336)


def test_project_agrees_with_what_boris_exported_from_it(samples):
    seen = read_observations(samples / "boris/test.boris")
    (tabular,) = read_observations(samples / "boris/test_export_events_tabular.tsv")
    (first,) = (one for one in seen if one.name == "observation #1")
    assert times(first) == [[3.3, 7.75], [9.9, 16.2], [18.35, 24.475], [38.425, 46.1]]
    assert bouts_of(first) == bouts_of(tabular)
    assert (first.media, first.duration) == (tabular.media, tabular.duration)

    path = samples / "boris/test_export_aggregated_events_test_full_1.tsv"
    queue = [one for one in seen if one.name == "observation #2"]
    by_video = pd.read_csv(path, sep="\t").groupby("Media file")
    for one, (file, rows), begins in zip(queue, by_video, [0, 179.96], strict=True):
        assert one.media == (file,)
        np.testing.assert_allclose(times(one), rows[["Start (s)", "Stop (s)"]] - begins)
        assert one.events["agent"].fillna("No focal subject").tolist() == rows["Subject"].tolist()
    (aggregated,) = read_observations(path)
    with pytest.raises(DataError, match=r"runs through 2 videos.*Import the BORIS project"):
        aggregated.in_frames(Clock(25))


def test_one_bad_observation_spares_the_rest_of_its_project(samples):
    seen = {one.name: one for one in read_observations(samples / "boris/test.boris")}
    assert [name for name, one in seen.items() if one.problem] == ["live not paired"]
    assert "row 12: the START of 's' at 26.862 s has no STOP" in seen["live not paired"].problem
    assert seen["modifiers"].events["target"].tolist() == ["m1", "m2", "m3", "m1", None]
    assert [Path(file).name for file in seen["2 video"].media] == ["video1.mp4", "video2.mp4"]
    assert seen["offset positif"].media == ("video_test_25fps_360s.mp4",)
    assert "scored live" in seen["live"].notes[0]
    assert bouts_of(seen["observation without events"]) == []
    assert seen["observation without events"].actions == tuple("psqrm")


def test_caltech_sample_equals_its_copy_in_the_rats_dataset(samples):
    (seen,) = read_observations(samples / "caltech/10_annot.txt")
    splits = [load_dataset(samples.parent / "rats", split) for split in ("train", "test")]
    (video,) = (video for split in splits for video in split if video.video_id == 10)
    columns, bouts = ["action", "start_frame", "stop_frame"], seen.in_frames(Clock(30))
    kept = bouts[bouts["action"].isin([behavior.action for behavior in video.labeled])]
    assert sorted(kept[columns].values.tolist()) == sorted(video.bouts()[columns].values.tolist())
    base = bouts[(bouts["action"] == "base") & (bouts["channel"] == "S1")]
    assert ((base["stop_frame"].iloc[0], base["start_frame"].iloc[1]),) == video.scored_frames
    assert (len(seen.actions), seen.n_frames) == (11, 14957)


def test_raters_table_has_one_incomplete_row(shared):
    path = shared / "data/raters/AllLabDataOFT_final.csv"
    seen, table = read_observations(path), pd.read_csv(path, sep=";")
    assert [one.name for one in seen] == table["file"].unique().tolist()
    for one in seen:
        np.testing.assert_allclose(times(one), table[table["file"] == one.name][["from", "to"]])
    faulty = table[~(table["to"] >= table["from"])]
    assert [one.name for one in seen if one.problem] == faulty["file"].unique().tolist()
    assert any("row 5032" in (one.problem or "") for one in seen)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("form", ["plain", "german", "tabs", "titled", "xlsx"])
def test_every_table_gives_the_same_bouts_however_it_was_saved(tmp_path, table, form):
    rows, path = [line.split(",") for line in TABLES[table].splitlines()], tmp_path / "labels"
    delimiter, encoding = {"german": (";", "cp1252"), "tabs": ("\t", "utf-16")}.get(form, (",", ""))
    if form == "german":
        rows = [[c if ".mp4" in c else c.replace(".", ",") for c in row] for row in rows]
    if form == "titled":
        header = rows[0] if TABLES[table] == FLAGS else [rows[0][0].upper(), *rows[0][1:]]
        rows = [["Scores of cage 3"], [], header, [], *([f" {c} " for c in r] for r in rows[1:])]
    if form == "xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in rows:
            book.active.append([float(c) if c.replace(".", "").isdigit() else c for c in row])
        book.save(path)
    else:
        path.write_bytes("\r\n".join(map(delimiter.join, rows)).encode(encoding or "utf-8-sig"))
    (seen,) = read_observations(path)
    assert bouts_of(seen) == TRUTH
    if "a.mp4" in TABLES[table]:
        assert (seen.name, seen.fps, seen.duration) == ("day 1", 25, 60)
        assert seen.media == ("C:/films/a.mp4",)


def test_current_export_of_queued_videos_is_split(tmp_path):
    text = AGGREGATED.replace("a.mp4,10.5,60.000", "a.mp4;b.mp4,10.5,1.200;60.000")
    first, second = read(tmp_path, text)
    assert bouts_of(first) == [["mâle", "pup", "chase", 25, 30]]
    assert bouts_of(second) == [["mâle", "pup", "chase", 0, 20], ["pup", None, "squeak", 5, 6]]


def test_project_offset_interval_and_modifiers(tmp_path):
    events = [[6, "a", "chase", "b"], [7, "a", "chase", "c"], [8, "a", "chase", "b"]]
    events += [[9, "a", "chase", "c"], [9, "", "bite", "hard|b,c"]]
    facts = {"time offset": 5, "observation time interval": [0.5, 10]}
    (seen,) = read(tmp_path, project(events, **facts))
    assert bouts_of(seen, 10) == [
        ["a", "b", "chase", 10, 30],
        ["a", "c", "chase", 20, 40],
        [None, "hard|b,c", "bite", 40, 41],
    ]
    assert seen.scored_frames(Clock(10), 500) == [(5, 100)]


@pytest.mark.parametrize(
    ("text", "happens", "scored"),
    [
        ("rear\n0\n1\n1\n0", [[1, 3]], [(0, 4)]),
        ("frame,rear\n1,1\n2,0", [[0, 1]], [(0, 2)]),
        ("frame,rear\n3,1\n4,\n5,1\n8,1", [[3, 4], [5, 6], [8, 9]], [(3, 4), (5, 6), (8, 9)]),
        (",rear,never scored\n0,FALSE,\n1,TRUE,", [[1, 2]], [(0, 2)]),
        ("frame,rear,groom\n0,1,\n1,1,0", [[0, 2]], [(1, 2)]),
        ("time,rear\n0.0,0\n0.2,1\n0.4,0", [[5, 10]], [(0, 15)]),
        (CALTECH + "8 9 rear", [[0, 5], [7, 9]], [(0, 5), (7, 9)]),
    ],
)
def test_what_a_file_leaves_out_stays_unknown(tmp_path, text, happens, scored):
    (seen,) = read(tmp_path, text)
    assert [bout[3:] for bout in bouts_of(seen)] == happens
    assert seen.scored_frames(Clock(25), 100) == scored
    assert "never scored" not in seen.actions


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABULAR.replace("STOP", "START"), "row 2: the START of 'chase'.*Also unpaired: row 4"),
        (TABULAR.replace("START", "STOP"), "row 2: the STOP of 'chase' at 11.500 s has no START"),
        (TABULAR.replace("POINT", "MAYBE"), "row 3: Behavior type is 'MAYBE'"),
        (AGGREGATED.replace("12.500", "NA"), "row 2: 'chase' has no stop"),
        (AGGREGATED.replace(",10.5,", ",20,"), "row 2: .*before the video does"),
        (project([[1, "a", "dance", ""]]), "row 1: 'dance' is not in the ethogram"),
        (project([], type="IMAGES"), "scores pictures"),
        (project([])[:-9], "not a whole BORIS project"),
        (FRAMES.replace("50", str(10**12)), "row 2: .*past the limit"),
        (FRAMES.replace("50", "20"), "row 2: 'chase' stops at 20, before it starts"),
        (FRAMES.replace("50", "50.5"), "row 2: .*whole number"),
        (FRAMES.replace("_frame", ""), "could be seconds or frames"),
        (SECONDS.replace("2.0", "4000000.0"), "row 2: .*past the limit"),
        (FLAGS.replace("\n54,", f"\n{10**12},"), "row 56: .*past the limit"),
        (FLAGS.replace("\n54,", "\n53,"), "row 56: .*not after the row above"),
        (FLAGS.replace("\n54,0", "\n54,0.7"), "row 56: .*must be 0, 1 or empty"),
        ("rear,groom\n0,1\n,\n1,0", "row 3 is empty"),
        (CALTECH + "6 rear", "row 5: '6 rear' is not"),
        (CALTECH.replace("1 5", "0 5"), "row 4: frames 0 to 5"),
        ("", "is not a label file"),
    ],
    ids=lambda value: value[-24:],
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(DataError, match=f"labels.csv.*{message}"):
        bouts_of(read(tmp_path, text)[0])


def dataset(folder, *rows):
    usual = {"lab_id": "lab", "frames_per_second": 30, "cnt_frames": 100}
    table = pd.DataFrame([{**usual, "video_id": k, **row} for k, row in enumerate(rows, 1)])
    return Dataset(table, folder, "test")


def table_of(*bouts):
    return pd.DataFrame(bouts, columns=BOUT_COLUMNS)


SPANS = st.tuples(st.integers(0, 299), st.integers(1, 60)).map(lambda s: (s[0], min(sum(s), 300)))
ACTIONS = st.sampled_from(["attack", "=1+1", "nose, to: tail", "flüchten", 'say "x"', "frame", "1"])
BOUTS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), ACTIONS, SPANS), min_size=1)
RATES = st.sampled_from([29.97, 30000 / 1001, 10, 25, 59.94, 120, 499, 2000])


@pytest.mark.filterwarnings("ignore:.*bouts in unscored time")
@pytest.mark.parametrize("to", ["boris", "frames"])
@settings(max_examples=30)
@given(BOUTS, RATES, st.none() | st.lists(SPANS, min_size=1, max_size=3), st.booleans())
def test_export_reads_back_to_the_frame(to, bouts, fps, scored, named):
    late = 400_000 if to == "boris" else 0  # hours in, where any drift would show
    names = ["résident", "+/- pup", "mouse3"] if named else ["mouse1", "mouse2", "mouse3"]
    row = {"frames_per_second": fps, "cnt_frames": late + 300}
    row |= {"mouse1_name": names[0], "mouse2_name": names[1]} if named else {}
    row |= (
        {"scored_frames": json.dumps([[late + a, late + b] for a, b in scored])} if scored else {}
    )
    known = {late + k for span in scored or [(0, 300)] for k in range(*span)}
    expected = {
        (names[agent - 1], "self" if agent == target else names[target - 1], action, late + k)
        for agent, target, action, span in bouts
        for k in range(*span)
        if to == "boris" or late + k in known
    }
    table = table_of(*((1, a, t, action, late + i, late + j) for a, t, action, (i, j) in bouts))
    with tempfile.TemporaryDirectory() as folder:
        (path,) = export_bouts(dataset(folder, row), table, folder, to=to)
        (seen,) = read_observations(path)
    assert {(*b[:3], k) for b in bouts_of(seen, fps) for k in range(*b[3:])} == expected
    spans = seen.scored_frames(Clock(fps), late + 300)
    assert {k for a, b in spans for k in range(max(a, late), b)} == known
    assert set(seen.actions) == {bout[2] for bout in bouts}


@pytest.mark.parametrize("to", ["boris", "frames"])
def test_exported_files_import_as_the_same_labels(tmp_path, to):
    rng, poses = np.random.default_rng(0), [tmp_path / "1.csv", tmp_path / "10.csv"]
    levels = [["net"], ["dam", "pup"], ["nose", "tail_base"], ["x", "y", "likelihood"]]
    names = ["scorer", "individuals", "bodyparts", "coords"]
    for path in poses:
        columns = pd.MultiIndex.from_product(levels, names=names)
        pd.DataFrame(rng.uniform(0.5, 1, (90, 12)), columns=columns).to_csv(path)
    import_files(poses, tmp_path / "first", fps=29.97, progress=False)
    first = load_dataset(tmp_path / "first")
    first = Dataset(first.table.assign(scored_frames="[[2, 40], [50, 90]]"), first.root, "train")
    one, ten = (video.video_id for video in first)
    bouts = [[one, "mouse2", "mouse1", "lick", 2, 17], [ten, "mouse1", "self", "rear", 89, 90]]
    export_bouts(first, table_of(*bouts), tmp_path / "out", to=to)
    import_files(poses, tmp_path / "again", labels=[tmp_path / "out"], fps=29.97, progress=False)
    again = load_dataset(tmp_path / "again")
    assert again.bouts()[BOUT_COLUMNS].values.tolist() == bouts
    assert [video.scored for video in again] == [((2, 40), (50, 90))] * 2


@pytest.mark.parametrize("to", ["boris", "frames"])
def test_an_export_of_a_film_with_dropped_frames_returns_to_its_frames(tmp_path, to):
    times = np.delete(np.arange(300), np.s_[100:160]) / 30
    tracks = Tracks(np.ones((240, 2, 1, 2), "float32"), (1, 2), ("nose",))
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 30, "scored_frames": [(5, 200)]}
    write_dataset(tmp_path / "study", [Recording(row, tracks, times=times)])
    videos, spans = load_dataset(tmp_path / "study"), [(90, 100), (120, 150)]
    bouts = table_of(*((1, 1, 2, "chase", *span) for span in spans))
    (seen,) = read_observations(*export_bouts(videos, bouts, tmp_path / "out", to=to))
    cast, notes = Cast(("mouse1", "mouse2"), ("mouse1", "mouse2")), []
    scoring = score_video(seen, cast, 240, videos[0].clock, ImportConfig(), {}, notes)
    assert scoring.bouts == [((1, 2, "chase"), *span) for span in spans]
    assert (scoring.scored, notes) == ([(5, 200)], [])


def test_names_that_could_not_pair_again_give_way_to_numbers(tmp_path):
    names = ["cage 1", "../up", "Twin", "twin", "3"]
    rows = [{"video_name": name, "mouse1_name": "a", "mouse2_name": "A"} for name in names]
    bouts = table_of(*((k, 1, 2, "chase", 0, 5) for k in range(1, 6)))
    paths = export_bouts(dataset(tmp_path, *rows), bouts, tmp_path / "out", to="frames")
    assert [path.stem for path in paths] == ["cage 1", "2", "3", "4", "5"]
    assert sorted(paths) == sorted(tmp_path.rglob("*.csv"))
    assert pd.read_csv(paths[0]).columns.tolist() == ["frame", "mouse1:mouse2:chase"]


def test_export_claims_no_absence_that_it_cannot_know(tmp_path):
    labeled = {"behaviors_labeled": '["mouse1,mouse2,chase", "mouse1,self,rear"]'}
    videos = dataset(tmp_path, {"scored_frames": "[[3, 9]]"}, labeled, {})
    with pytest.warns(DataWarning) as caught:
        paths = export_bouts(videos, table_of((1, 1, 2, "chase", 0, 5)), tmp_path, to="frames")
    said = " ".join(str(warning.message) for warning in caught)
    assert "in: 3. They were left out" in said
    assert "bouts in unscored time" in said
    first, second = (pd.read_csv(path, index_col="frame") for path in paths)
    assert first.iloc[:, 0].dropna().to_dict() == {3: 1, 4: 1, 5: 0, 6: 0, 7: 0, 8: 0}
    assert second.to_dict("list") == {"mouse1:mouse2:chase": [0] * 100}


def test_export_replaces_only_an_export_and_only_on_request(tmp_path):
    videos, bouts = dataset(tmp_path, {}), table_of((1, 1, 2, "chase", 0, 5))
    for to in ("boris", "frames"):
        (path,) = export_bouts(videos, bouts, tmp_path, to=to)
        with pytest.raises(DataError, match="--overwrite"):
            export_bouts(videos, bouts, tmp_path, to=to)
        export_bouts(videos, bouts.assign(stop_frame=9), tmp_path, to=to, overwrite=True)
        assert bouts_of(read_observations(path)[0], 30)[0][3:] == [0, 9]
        path.write_text("my notes")
        with pytest.raises(DataError, match="not an earlier export"):
            export_bouts(videos, bouts, tmp_path, to=to, overwrite=True)
        assert path.read_text() == "my notes"
    with pytest.raises(DataError, match="has 100 frames"):
        export_bouts(videos, bouts.assign(stop_frame=101), tmp_path / "out")
    with pytest.raises(DataError, match="video 7"):
        export_bouts(videos, bouts.assign(video_id=7), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_command(tmp_path, capsys):
    dataset(tmp_path, {"video_name": "cage"}).table.to_csv(tmp_path / "test.csv", index=False)
    write_bouts(table_of((1, 1, 2, "chase", 3, 5)), bouts := tmp_path / "bouts.csv")
    assert not main(["export", str(tmp_path), str(bouts), "--to", "boris", "--out", str(tmp_path)])
    assert "test.boris" in capsys.readouterr().out
    (seen,) = read_observations(tmp_path / "test.boris")
    assert (seen.name, seen.media, seen.fps) == ("cage", ("cage.mp4",), 30)
    assert bouts_of(seen, 30) == bouts_of(read_observations(bouts)[0], 30)


JUNK = ["", "NA", "nan", "inf", "-1", "1e400", "9" * 400, "1e12", "0", "1:99", "٣", "²", ";", "|"]
JUNK += ['"', "\n", ",", "\0", "START", "STOP", "frame", "time", "player #1:", "video", "'=a"]
VALUES = [None, [], {}, "", "NA", -1, 0, 1e308, 10**400, float("nan"), float("inf"), [[]], True]


def damage_json(node, rng):
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if node[key] and isinstance(node[key], dict | list) and rng.random() < 0.85:
        damage_json(node[key], rng)
    elif rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)


def damaged(text, rng):
    if text.startswith("{") and rng.random() < 0.8:
        damage_json(content := json.loads(text), rng)
        return json.dumps(content).encode()
    rows = [line.split(",") for line in text.splitlines()]
    for _ in range(rng.randint(1, 3)):
        row = rng.choice(rows[:5])
        k = rng.randrange(len(row) + 1)
        row[k : k + 1] = rng.choice([[], [rng.choice(JUNK)], [rng.choice(JUNK)], row[:1]])
    data = bytearray("\n".join(map(",".join, rows)).encode())
    if data and rng.random() < 0.2:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return data[: rng.randint(0, len(data))] if rng.random() < 0.2 else data


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rounds", [40, pytest.param(400, marks=pytest.mark.slow)])
def test_damaged_files_are_read_or_refused_clearly(tmp_path, rounds):
    info = {"length": {"a": 2, "b": 9}, "fps": {"a": 25, "b": 25}, "offset": {"2": 1}}
    facts = {"file": {"1": ["a", "b"], "2": ["c"]}, "media_info": info, "time offset": 0.5}
    whole = project([[1, "a", "chase", "b"], [3, "a", "chase", "b"]], **facts)
    seeds = [*TABLES.values(), whole, whole, CALTECH.replace(" ", ","), "time,a\n0,1\n0.5,0"]
    rng, path, usable, refusals = random.Random(rounds), tmp_path / "labels.csv", 0, []
    for text in seeds * rounds:
        path.write_bytes(damaged(text, rng))
        label_format(path)
        try:
            for seen in read_observations(path):
                bouts = seen.in_frames(Clock(29.97))
                assert (bouts["start_frame"] >= 0).all()
                assert (bouts["stop_frame"] > bouts["start_frame"]).all()
                assert all(0 <= a < b <= 99 for a, b in seen.scored_frames(Clock(29.97), 99))
            usable += 1
        except DataError as error:
            refusals.append(str(error))
    assert min(usable, len(refusals)) > rounds
    assert [message for message in refusals if "labels.csv" not in message] == []
