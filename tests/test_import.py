import json
import pickle
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.data import writer
from mouse_feats.formats import reading as label_files
from mouse_feats.formats.options import Remarks
from mouse_feats.formats.pairing import find_partner, pair_files, video_name
from mouse_feats.video.encode import write_video

DLC = "DLC_resnet50_studyJan1shuffle1_5000"


def pose(folder, name, animals=("a", "b"), frames=300, parts=("snout", "tailbase")):
    """A DeepLabCut file whose x is 100 times the animal's place, plus a tenth of the frame."""
    levels = [[DLC], animals, parts, ["x", "y", "likelihood"]]
    names = ["scorer", "individuals", "bodyparts", "coords"]
    values = np.random.default_rng(list(name.encode())).random(
        (frames, len(animals), len(parts), 3)
    )
    values[..., 0] = (
        100 * np.arange(1, len(animals) + 1)[:, None] + np.arange(frames)[:, None, None] / 10
    )
    values[..., 2] = values[..., 2].clip(0.15)
    table = pd.DataFrame(
        values.reshape(frames, -1), columns=pd.MultiIndex.from_product(levels, names=names)
    )
    table.to_csv(path := folder / f"{name}{DLC}.csv")
    return path


def labels(folder, name, *rows):
    path = folder / f"{name}.csv"
    path.write_text("\n".join(["subject,target,behavior,start_s,stop_s", *rows]) + "\n")
    return path


def run(folder, *args, **settings):
    return mf.import_files(*args, folder / "set", **{"fps": 30} | settings).dataset


def rows(video):
    return video.bouts().iloc[:, 1:].to_numpy().tolist()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "partner"),
    [("10_annot", "10"), ("1_annot", "1"), ("100_annot", None), ("M1-Day2 labels", "m1_day2"),
     ("m1_day3", "m1"), ("m12", None), ("cage_b_boris", None), ("cage_a_boris", "cage_a_pose")],
)  # fmt: skip
def test_names_pair_on_a_whole_stem(name, partner):
    names = ["1", "10", "m1", "m1_day2", "cage_a_pose"]
    place = find_partner(name, names, name)
    assert (None if place is None else names[place]) == partner


def test_a_folder_pairs_and_absence_differs_from_not_looking(tmp_path):
    for name in ("1", "10", "11"):
        pose(tmp_path, name)
    labels(tmp_path, "10_annot", "A,,Attack,1,2")
    labels(tmp_path, "1_annot", "b,,sniff,3,4", "b,,ATTACK,5,6")
    done = mf.import_files(tmp_path, tmp_path / "set", labels=tmp_path, fps=30)
    one, ten, eleven = map(done.dataset.video, (1, 10, 11))
    assert [row[:2] + row[3:] for row in rows(ten)] == [["mouse1", "mouse2", 30, 60]]
    assert one.labeled == ten.labeled
    assert {(*b[:2], b.action.lower()) for b in ten.labeled} == {
        (1, 2, "attack"),
        (2, 1, "attack"),
        (2, 1, "sniff"),
    }
    assert len({b.action for b in ten.labeled}) == 2
    assert (eleven.bouts(), eleven.labeled) == (None, ())
    assert f"10: 10{DLC}.csv + 10_annot.csv" in str(done)
    assert "snout -> nose" in str(done)


@pytest.mark.parametrize(
    ("label", "row", "settings", "message"),
    [
        ("2_annot", "a,b,sniff,1,2", {}, "pairs with none"),
        ("1", "z,b,sniff,1,2", {}, "row 2: the subject 'z'"),
        ("1", "a,z,sniff,1,2", {}, "the target 'z'"),
        ("1", ",,sniff,1,2", {}, "no subject"),
        ("1", "a,,sniff,1,2", {}, "no target, and there are 3"),
        ("1", "a,b,sniff,1,2", {"fps": None}, "Nothing gives the frame rate"),
        ("1", "a,b,sniff,1,19.5", {}, "would fit at 15 fps"),
        ("1", "a,b,sniff,1,2", {"solo": ["snif"]}, "Did you mean 'sniff'"),
        ("1", "a,b,sniff,1,2", {"unscored": ["S1:base"]}, "--unscored names"),
        ("1", "a,b,sniff,1,2", {"drop_parts": ["ear"]}, "--drop-parts names"),
        ("1", "a,b,sniff,1,2", {"rename_parts": {"snout": "tail_base"}}, "its own name"),
        ("1", "a,b,sniff,1,2", {"min_confidence": 1.5}, "no point left"),
    ],
)
def test_what_does_not_match_is_refused_and_nothing_is_written(
    tmp_path, label, row, settings, message
):
    files = pose(tmp_path, "1", ("a", "b", "c")), labels(tmp_path, label, row)
    with pytest.raises(mf.DataError, match=message):
        run(tmp_path, files[0], labels=files[1], **settings)
    assert not (tmp_path / "set").exists()


def test_the_options_for_labels(tmp_path):
    scored = labels(
        tmp_path, "1", "Res,,up,0,1", ",,huddle,1,2", ",,away,4,6", "a,,x,7,8", ",,bite,9,10.2"
    )
    settings = {
        "rename_animals": {"res": "b"}, "rename_actions": {"up": "rear"}, "solo": ["rear"],
        "undirected": ["huddle"], "unscored": ["away"], "drop_actions": ["x"], "agent": "b",
    }  # fmt: skip
    with pytest.warns(mf.DataWarning, match="6 frames past"):
        (video,) = run(tmp_path, pose(tmp_path, "1"), labels=scored, **settings)
    assert rows(video) == [
        ["mouse2", "self", "rear", 0, 30],
        ["mouse1", "mouse2", "huddle", 30, 60],
        ["mouse2", "mouse1", "bite", 270, 300],
    ]
    assert (video.scored, video.undirected) == (((0, 120), (180, 300)), {"huddle"})


def test_what_was_looked_for_can_be_declared(tmp_path):
    scored = labels(tmp_path, "1", "a,,sniff,0,1")
    with pytest.warns(mf.DataWarning, match="in no label file: attack"):
        (video,) = run(
            tmp_path, pose(tmp_path, "1"), labels=scored, looked_for=["sniff", "b,a,attack"]
        )
    assert video.labeled == ((1, 2, "sniff"), (2, 1, "sniff"), (2, 1, "attack"))


def test_the_resident_is_mouse_1_with_its_own_facts(tmp_path):
    facts = tmp_path / "facts.csv"
    facts.write_text(
        "video_name;resident;group;trial_start_s;mouse2_sex\n1;a;wt;0:01,5;f\n2;b;ko;2;m\n"
    )
    scored = labels(tmp_path, "2", "Resident,,attack,0,1", "a,,flee,1,2")
    one, two = run(tmp_path, [pose(tmp_path, "1"), pose(tmp_path, "2")], labels=scored, facts=facts)
    assert [video.tracks().xy[0, :, 0, 0].tolist() for video in (one, two)] == [
        [100, 200],
        [200, 100],
    ]
    assert [row[:3] for row in rows(two)] == [
        ["mouse1", "mouse2", "attack"],
        ["mouse2", "mouse1", "flee"],
    ]
    assert [one.fact(c) for c in ("group", "trial_start_s", "mouse2_sex")] == ["wt", 1.5, "f"]
    assert [two.fact(c) for c in ("mouse1_sex", "mouse1_name", "mouse2_name")] == [
        "m",
        "resident",
        "intruder",
    ]


def test_named_animals_keep_their_places_from_import_to_import(tmp_path):
    run(tmp_path, pose(tmp_path, "1"))
    later = run(tmp_path, pose(tmp_path, "2", ("b", "a")))[1]
    assert later.tracks().xy[0, :, 0, 0].tolist() == [200, 100]


def test_cut_off_drops_and_swaps(tmp_path):
    path, swaps = pose(tmp_path, "1", ("a", "b", "toy")), tmp_path / "swaps.csv"
    swaps.write_text("video_name,mouse_a,mouse_b,start_frame,stop_frame\n1,1,2,100,200\n")
    settings = {"min_confidence": 0.5, "drop_animals": ["toy"], "drop_parts": ["tail_base"]}
    tracks = run(tmp_path, path, swaps=swaps, **settings)[0].tracks()
    raw = np.loadtxt(path, delimiter=",", skiprows=4)[:, 1:].reshape(300, 3, 2, 3)[:, :2, :1]
    raw[100:200] = raw[100:200, ::-1]
    assert_allclose(tracks.xy, np.where(raw[..., 2:] < 0.5, np.nan, raw[..., :2]), rtol=1e-6)


def test_a_table_overrides_the_pairing(tmp_path):
    files, scored = [pose(tmp_path, "1"), pose(tmp_path, "2")], labels(tmp_path, "1", "a,,x,0,1")
    (tmp_path / "pairs.csv").write_text(f"pose,labels\n{files[1].name},1.csv\n")
    videos = run(tmp_path, files, labels=scored, pairs=tmp_path / "pairs.csv")
    assert {video.video_id: bool(video.labeled) for video in videos} == {1: False, 2: True}


def test_the_video_gives_the_rate_and_a_disagreement_is_reported(tmp_path):
    film = write_video(np.zeros((50, 16, 16, 3), np.uint8), tmp_path / "1.mp4", 25)
    path = pose(tmp_path, "1", frames=50)
    (video,) = run(tmp_path / "a", path, videos=film, fps=None)
    assert (video.fps, video.video_path.resolve()) == (25, film.resolve())
    with pytest.warns(mf.DataWarning, match="30 by --fps, 25 by its video"):
        run(tmp_path / "b", path, videos=film)
    with pytest.raises(mf.DataError, match=r"300 frames, and 1\.mp4 has 50"):
        run(tmp_path / "c", pose(tmp_path, "1"), videos=film)


def test_importing_again_adds_nothing_and_replaces_only_when_asked(tmp_path, monkeypatch):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,0,1")
    run(tmp_path, path, labels=scored)
    before = snapshot(tmp_path / "set")
    copy = tmp_path / "copy.csv"
    copy.write_bytes(path.read_bytes())
    with pytest.warns(mf.DataWarning, match="copy.csv is the same recording as day"):
        assert len(run(tmp_path, [path, copy], labels=scored)) == 1
    with pytest.warns(mf.DataWarning, match="copy is there already, as video 1"):
        assert len(run(tmp_path, copy, min_confidence=0.3, overwrite=True)) == 1

    labels(tmp_path, "day", "a,,x,2,3")
    with pytest.raises(mf.DataError, match="--overwrite"):
        run(tmp_path, path, labels=scored)
    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_table", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, [path, pose(tmp_path, "new")], labels=scored, overwrite=True)
    assert snapshot(tmp_path / "set") == before

    day, new = run(tmp_path, [path, pose(tmp_path, "new")], labels=scored, overwrite=True)
    assert (day.video_id, new.video_id, rows(day)[0][3:]) == (1, 2, [60, 90])


def test_a_replaced_video_keeps_the_facts_that_are_not_given_again(tmp_path):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,0,1")
    (facts := tmp_path / "facts.txt").write_text(
        "video_name,group,trial_start_s,mouse2_sex\nday,ko,1.5,female\n"
    )
    table = run(tmp_path, path, labels=scored, facts=facts).table_path
    pd.read_csv(table, dtype=str).assign(cage="007").to_csv(table, index=False)

    def stored():
        wanted = ["group", "trial_start_s", "mouse2_sex", "cage"]
        return pd.read_csv(table, dtype=str).loc[0, wanted].tolist()

    labels(tmp_path, "day", "a,,x,2,3")
    (day,) = run(tmp_path, path, labels=scored, overwrite=True)
    assert (rows(day)[0][3:], stored()) == ([60, 90], ["ko", "1.5", "female", "007"])

    facts.write_text("video_name,group\nday,wt\n")
    run(tmp_path, path, labels=scored, facts=facts, overwrite=True)
    assert stored() == ["wt", "1.5", "female", "007"]

    for resident in "ba":  # which says who is mouse 1
        facts.write_text(f"video_name,resident\nday,{resident}\n")
        with pytest.raises(mf.DataError, match=r"mouse\d_sex in .* may no longer hold"):
            run(tmp_path, path, labels=scored, facts=facts, overwrite=True)
        facts.write_text(f"video_name,resident,mouse1_sex,mouse2_sex\nday,{resident},male,female\n")
        (day,) = run(tmp_path, path, labels=scored, facts=facts, overwrite=True)
        assert day.fact("mouse1_sex") == {"a": "male", "b": "female"}[resident]
    (day,) = run(tmp_path, path, labels=scored, overwrite=True)
    assert day.names == ["resident", "intruder"]
    labels(tmp_path, "day", "a,,x,4,5")
    (day,) = run(tmp_path, path, labels=scored, overwrite=True)
    assert (day.names, day.fact("mouse1_sex"), rows(day)[0][3:]) == (
        ["resident", "intruder"],
        "male",
        [120, 150],
    )


def facts_file(folder, **cells):
    pd.DataFrame([{"video_name": "day", **cells}]).to_csv(path := folder / "facts.txt", index=False)
    return path


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"mouse1_name": "intruder", "mouse2_name": "resident"}, {}, "mouse2_name in .* no longer"),
        ({"frames_per_second": 25}, {}, "25 fps in .* 30 by its files"),
        ({"trial_start_s": 1, "trial_stop_s": 4}, {"trial_start_s": 6}, "stops before it starts"),
    ],
)
def test_replacing_never_moves_labels_or_facts_unasked(tmp_path, first, then, message):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "mouse1,,x,1,2")
    film = write_video([np.zeros((32, 32, 3), np.uint8)] * 300, tmp_path / "day.mp4", 30)
    given = {"labels": scored, "videos": film, "fps": None, "overwrite": True}
    run(tmp_path, path, facts=facts_file(tmp_path, **first), **given)
    before = snapshot(tmp_path / "set")
    with pytest.raises(mf.DataError, match=message):
        run(tmp_path, path, facts=facts_file(tmp_path, **then), **given)
    assert snapshot(tmp_path / "set") == before
    (day,) = run(tmp_path, path, facts=facts_file(tmp_path, **dict.fromkeys(first)), **given)
    assert (day.names, day.fps, day.fact("trial_stop_s")) == (["a", "b"], 30, None)


def test_an_empty_cell_removes_a_fact_that_was_kept(tmp_path):
    path = pose(tmp_path, "day")
    for cells, wanted in [({"cage": "x"}, "x"), ({}, "x"), ({"cage": None}, None)]:
        facts = facts_file(tmp_path, group="ko", mouse5_sex=None, **cells)
        (day,) = run(tmp_path, path, facts=facts, overwrite=True)
        assert day.fact("cage") == wanted


def test_a_replaced_video_keeps_nothing_that_no_longer_fits(tmp_path):
    film = write_video([np.zeros((32, 32, 3), np.uint8)] * 300, tmp_path / "day.mp4", 30)
    facts = facts_file(tmp_path, mouse1_sex="male", mouse3_sex="female")
    run(tmp_path, pose(tmp_path, "day", list("abc")), videos=film, facts=facts)
    (day,) = run(tmp_path, pose(tmp_path, "day", list("abc")), drop_animals=["c"], overwrite=True)
    assert (day.fact("mouse1_sex"), day.fact("mouse3_sex")) == ("male", None)
    assert day.fact("video_path") == "../day.mp4"
    with pytest.warns(mf.DataWarning, match="no longer has the video"):
        (day,) = run(tmp_path, pose(tmp_path, "day", frames=900), overwrite=True)
    assert day.fact("video_path") is None


def test_a_half_replaced_video_is_an_error_until_it_is_imported_again(tmp_path):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,0,1")
    table = run(tmp_path, path, labels=scored).table_path
    pd.read_csv(table, dtype=str).assign(half_replaced="yes").to_csv(table, index=False)
    assert "--overwrite" in str(mf.check_dataset(table.parent).errors["remedy"].tolist())
    with pytest.raises(mf.DataError, match="import was interrupted"):
        mf.train(table.parent, tmp_path / "run", steps=1)
    run(tmp_path, path, labels=scored, overwrite=True)
    assert mf.check_dataset(table.parent).errors.empty


bouts = st.lists(
    st.tuples(st.sampled_from(["a,b,x", "b,a,x", "a,b,é y", "b,self,up"]), st.integers(1, 40)),
    min_size=1,
    max_size=6,
)


@given(bouts, st.sampled_from([25, 29.97, 120]), st.sampled_from(["boris", "frames"]))
def test_exported_bouts_import_as_they_were(tmp_path_factory, drawn, fps, to):
    folder = tmp_path_factory.mktemp("trip")
    lines = [f"{who},{50 * k / fps},{(50 * k + n) / fps}" for k, (who, n) in enumerate(drawn)]
    path = pose(folder, "day 1", parts=["nose"])
    first = run(folder, path, labels=labels(folder, "day 1", *lines), fps=fps)
    assert [row[3:] for row in rows(first[0])] == [
        [50 * k, 50 * k + n] for k, (_, n) in enumerate(drawn)
    ]
    mf.export_bouts(first, first.bouts(), folder / "out", to=to)
    (again,) = run(folder / "again", path, labels=folder / "out", fps=fps)
    assert sorted(rows(again)) == sorted(rows(first[0]))
    assert (again.scored, set(again.labeled)) == (first[0].scored, set(first[0].labeled))


@pytest.mark.parametrize("to", ["boris", "frames"])
def test_corrections_come_back_without_touching_other_labels(tmp_path, to):
    day1, day3 = pose(tmp_path, "day1"), pose(tmp_path, "day3")
    study = run(tmp_path, [day1, day3], labels=labels(tmp_path, "day1", "a,b,attack,1,2"))
    said = [study.bouts().assign(video_id=v.video_id, stop_frame=90) for v in study]
    with pytest.warns(mf.DataWarning, match="videos that have labels: day1. "):
        mf.export_bouts(study, pd.concat(said).assign(trained_on=False), tmp_path / "out", to=to)
    (path,) = (tmp_path / "out").glob("[!.]*")
    old, new = ("[3.0,", "[2.967,") if to == "boris" else ("\n89,1", "\n89,0")
    path.write_text(path.read_text().replace(old, new))
    study = run(tmp_path, day3, labels=tmp_path / "out", overwrite=True)
    assert [rows(video)[0][-2:] for video in mf.load_dataset(study.root)] == [[30, 60], [30, 89]]


def test_every_real_pose_file_imports(shared, tmp_path):
    files = [
        p
        for kind in ("deeplabcut", "sleap", "jabs", "nwb")
        for p in (shared / "data/formats" / kind).iterdir()
    ]
    assert len(files) == 13
    for k, path in enumerate(files):
        with warnings.catch_warnings(action="ignore", category=mf.DataWarning):
            (video,) = run(tmp_path / str(k), path, animals=2 if "centered" in path.name else None)
        assert np.isfinite(video.tracks().xy).mean() > 0.3


def test_rat_video_10_equals_its_copy(shared, tmp_path):
    originals = shared / "data/formats"
    settings = {"labels": originals / "caltech", "unscored": ["S1:base"], "undirected": ["all"]}
    (ours,) = run(tmp_path, list(originals.glob("deeplabcut/10DLC*")), **settings)
    copies = [
        v for split in ("train", "test") for v in mf.load_dataset(shared / "data/rats", split)
    ]
    (theirs,) = (video for video in copies if video.video_id == ours.video_id == 10)
    a, b = ours.tracks(theirs.bodyparts), theirs.tracks(theirs.bodyparts)
    assert_array_equal(np.isnan(a.xy), np.isnan(b.xy))
    assert_allclose(a.xy, b.xy, atol=1e-3)
    seen = ~np.isnan(b.xy[..., 0])
    assert_allclose(a.confidence[seen], b.confidence[seen], atol=0.0051)
    assert ours.scored == theirs.scored
    assert set(theirs.labeled) <= set(ours.labeled)
    assert sorted(row for row in rows(ours) if row[2] in theirs.undirected) == sorted(rows(theirs))


def test_two_real_mice_go_from_their_files_to_bouts(shared, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tracked, scored = (
        str(*shared.glob(f"data/formats/{kind}/e3v*")) for kind in ("deeplabcut", "boris")
    )
    assert main(["import", tracked, "--labels", scored, "--out", "study"]) == 0
    assert rows(mf.load_dataset("study")[0])[1] == ["mouse1", "mouse2", "interact", 1259, 1308]
    assert main(["check", "study"]) == 0
    assert main(["train", "study", "--out", "run", "--steps", "15"]) == 0
    said = capsys.readouterr()
    assert "separated blocks" in said.err
    assert "separated blocks" in said.out
    assert main(["predict", "run", tracked, "--fps", "30", "--out", "direct.csv"]) == 0
    assert main(["predict", "run", "study", "--out", "study.csv"]) == 0
    direct = mf.read_bouts("direct.csv")
    pd.testing.assert_frame_equal(direct, mf.read_bouts("study.csv"))
    assert direct.trained_on.all()
    capsys.readouterr()
    assert main(["score", "study", "direct.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_f1"] > 0.5


def test_predict_reads_pose_files_as_training_did(tmp_path):
    files = [pose(tmp_path, name, parts=("top", "tailbase", "snout")) for name in "12"]
    scored = [labels(tmp_path, name, "a,,x,0,10") for name in "12"]
    videos = run(tmp_path, files, labels=scored, min_confidence=0.3, rename_parts={"top": "neck"})
    model = mf.train(videos, tmp_path / "run", steps=1, batch_size=1, progress=False)
    direct = mf.predict(model, files, fps=30, progress=False)
    pd.testing.assert_frame_equal(direct, mf.predict(model, videos, progress=False))
    assert len(direct)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("exp_DLC_m1DLC_resnet50_xJan1shuffle1_100.csv", "exp_DLC_m1"),
        ("10DLC_dlcrnetms5_DLC_ratJan24shuffle1_5000_el_filtered.csv", "10"),
        ("a_DLC_bDLC_newnet_xshuffle2_1.h5", "a_DLC_b"),
        ("C:\\films\\m1.mp4.predictions.analysis.h5", "m1"),
        ("m1_pose_est_v5.h5", "m1"),
        ("m1_superanimal_topviewmouse_hrnet_w32_fasterrcnn_resnet50_fpn_v2.h5", "m1"),
        ("labels.v001.012_cage_2.analysis.h5", "cage_2"),
        ("m1.mp4.predictions.000_m1.analysis.csv", "m1"),
        ("dose_0.250_m1.mp4.predictions.analysis.h5", "dose_0.250_m1"),
        ("dose_0.250_m1.csv", "dose_0.250_m1"),
        ("m1.boris.gz", "m1"),
    ],
)
def test_a_trackers_suffix_is_seen_through(file, name):
    assert video_name(file) == name


def test_deeplabcuts_by_products_are_passed_over(tmp_path):
    tracked = pose(tmp_path, "m1")
    with h5py.File(tmp_path / f"{tracked.stem}_skeleton.h5", "w") as file:
        file["df/table"] = np.zeros(3, [("index", "i8"), ("values_block_0", "f8", (1,))])
        bones = pickle.dumps([("snout_tailbase", "length")], 0)
        file["df/table"].attrs["values_block_0_kind"] = np.bytes_(bones)
    (drawn := tmp_path / f"{tracked.stem}_p60_labeled.mp4").touch()
    (alone,) = pair_files(tmp_path, (), tmp_path, None, Remarks())
    assert (alone.pose, alone.video) == (tracked, drawn)
    (tmp_path / "m1.avi").touch()
    (beside,) = pair_files(tmp_path, (), tmp_path, None, remarks := Remarks())
    assert beside.video == tmp_path / "m1.avi"
    assert any(drawn.name in note for note in remarks.notes)


@pytest.mark.filterwarnings("ignore:No pose file")
def test_a_label_file_is_read_once(tmp_path, monkeypatch):
    files, read = [pose(tmp_path, name) for name in ("m1", "m2")], []
    rows = ["m1,a,sniff,0,1", "m2,a,sniff,1,2", "m3,a,chase,0,1"]
    (scored := tmp_path / "all.csv").write_text(
        "\n".join(["video,subject,behavior,start_s,stop_s", *rows])
    )
    (pairs := tmp_path / "pairs.csv").write_text(
        f"pose,labels,observation\n{files[0].name},all.csv,m1\n"
    )
    whole = label_files.read_by_rater
    monkeypatch.setattr(label_files, "read_by_rater", lambda p: read.append(p) or whole(p))
    videos = run(tmp_path, files, labels=scored, pairs=pairs)
    assert read == [scored]
    assert {behavior.action for video in videos for behavior in video.labeled} == {"sniff"}


def test_labels_never_fall_to_the_next_best_video(tmp_path):
    (other := tmp_path / "cohort.csv").write_text(
        "video,subject,behavior,start_s,stop_s\ncohort_2,a,x,0,1\n"
    )
    with pytest.raises(mf.DataError, match="pairs with none"):
        run(tmp_path, pose(tmp_path, "cohort_1"), labels=other)
    files = [pose(tmp_path, "m1"), pose(tmp_path, "m1_day2")]
    (tmp_path / "pairs.csv").write_text(f"pose,video_name\n{files[1].name},second\n")
    scored = labels(tmp_path, "m1_day2_annot", "a,,x,0,1")
    with pytest.raises(mf.DataError, match="pairs with none"):
        run(tmp_path, files, labels=scored, pairs=tmp_path / "pairs.csv")


@pytest.mark.parametrize(("tracks", "subject"), [("01", "2"), (["mouse2", "mouse3"], "mouse1")])
def test_a_number_is_no_place_where_tracks_are_numbered_otherwise(tmp_path, tracks, subject):
    scored = labels(tmp_path, "v", f"{subject},,x,0,1")
    with pytest.raises(mf.DataError, match="none of the animals"):
        run(tmp_path, pose(tmp_path, "v", list(tracks)), labels=scored)


def test_a_column_of_zeros_was_looked_for_and_an_empty_one_was_not(tmp_path):
    for name, cells in (("v1", "1,0"), ("v2", ",0")):
        lines = "".join(f"{frame},{cells}\n" for frame in range(300))
        (tmp_path / f"{name}.csv").write_text("frame,a:b:mount,b:self:rear\n" + lines)
        pose(tmp_path, name)
    with pytest.warns(mf.DataWarning, match=r"v2\.csv: The column"):
        one, two = run(tmp_path, tmp_path, labels=tmp_path)
    assert (one.labeled, two.labeled) == (((1, 2, "mount"), (2, 2, "rear")), ((2, 2, "rear"),))


def test_unmatched_labels_make_no_all_zero_target(tmp_path):
    path = pose(tmp_path, "v", ("a", "b", "c"))
    scored = labels(tmp_path, "v", "a,b,sniff,0,1", "c,a,attack,1,2")
    with pytest.raises(mf.DataError, match="'atack', which no file has"):
        run(tmp_path, path, labels=scored, looked_for=["sniff", "atack"])
    assert run(tmp_path, path, labels=scored, drop_animals=["c"])[0].labeled == ((1, 2, "sniff"),)


def test_a_declaration_can_be_corrected_and_labels_are_never_lost(tmp_path):
    path, scored = pose(tmp_path, "v"), labels(tmp_path, "v", "a,,x,0,1")
    run(tmp_path, path, labels=scored)
    with pytest.raises(mf.DataError, match="--overwrite"):
        run(tmp_path, path, labels=scored, looked_for=["x"])
    assert len(run(tmp_path, path, labels=scored, looked_for=["x"], overwrite=True)[0].labeled) == 2
    with pytest.raises(mf.DataError, match="would lose its labels"):
        run(tmp_path, path, min_confidence=0.5, overwrite=True)
    for overwrite in (False, True):
        (video,) = run(tmp_path, tmp_path, overwrite=overwrite)
        assert len(rows(video)) == 1


def test_predict_finds_the_animals_that_training_knew(tmp_path):
    files = [pose(tmp_path, name, ("ghost", "adult", "pup")) for name in "12"]
    scored = [labels(tmp_path, name, "adult,,x,0,10") for name in "12"]
    videos = run(tmp_path, files, labels=scored, drop_animals=["ghost"])
    model = mf.train(videos, tmp_path / "run", steps=1, batch_size=1, progress=False)
    for animals in (("ghost", "adult", "pup"), ("pup", "adult")):
        bouts = mf.predict(model, pose(tmp_path, "new", animals), fps=30, progress=False)
        assert {*zip(bouts.agent_name, bouts.target_name, strict=True)} == {("adult", "pup")}
    with pytest.warns(mf.DataWarning, match="If roles matter"):
        mf.predict(model, pose(tmp_path, "new"), fps=30, progress=False)
