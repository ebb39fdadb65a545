"""Clips and predictions on their way to a scorer and back. The tracks and the edits are made up."""

import json
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from test_import import labels, pose, rows, run
from test_report import predicted, table

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.data.bouts import Behavior, frame_states
from mouse_feats.formats.shards import ShardLayout, _labels
from mouse_feats.review.clips import join_clips
from mouse_feats.review.errors import uncertain_table

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
ATTACK, DIG = "mouse1,mouse2,attack", "mouse1,self,dig"
BEHAVIORS = [Behavior(1, 2, "attack"), Behavior(1, 1, "dig"), Behavior(2, 2, "dig")]


@pytest.fixture
def study(tmp_path):
    """Videos 1 and 2 are labelled throughout, and 3 is not. Each has 300 frames, at 30 a second."""
    for name in ("pose", "labels"):
        (tmp_path / name).mkdir()
    for name in ("day1", "day2", "day3"):
        pose(tmp_path / "pose", name)
    for name in ("day1", "day2"):
        labels(tmp_path / "labels", name, "a,b,attack,1,2", "a,b,attack,7,8")
    return run(tmp_path, tmp_path / "pose", labels=tmp_path / "labels")


def again(study, **options):
    folder = study.root.parent
    return run(folder, folder / "pose", **{"overwrite": True} | options)


def states(videos):
    found = {}
    for video in videos:
        marks = {} if (bouts := video.bouts()) is None else video.by_behavior(bouts)
        for b in BEHAVIORS:
            own = frame_states(marks.get(b, []), video.scored_for(b), np.arange(300))
            found[video.video_id, str(b)] = own.tolist()
    return found


def clips(*spans, **columns):
    return pd.DataFrame(spans, columns=["video_id", "start_frame", "stop_frame"]).assign(**columns)


def said(study):
    return predicted(table(*((k, ATTACK, 101, 131) for k in (1, 2, 3)), confidence=0.6), study)


def edit(path, name, *presses):
    project = json.loads(path.read_text())
    project["observations"][name]["events"] += [[*press, ""] for press in presses]
    path.write_text(json.dumps(project))
    return path


def as_boris_writes(path, kind, folder):
    """A stand-in for BORIS: the project saved again, or its table of events, in another folder."""
    project, found = json.loads(path.read_text()), []
    folder.mkdir()
    for name, seen in project["observations"].items():
        seen["events"] = sorted([*event, "NA"] for event in seen["events"])
        facts, opened = {"Observation id": name, "Description": seen["description"]}, {}
        for time, subject, code, modifier, *_ in seen["events"]:
            row = facts | {"Subject": subject, "Behavior": code, "Modifier #1": modifier}
            start = opened.pop((subject, code, modifier), None)
            if start is None:
                opened[subject, code, modifier] = time
            if kind == "tabular":
                status = "START" if start is None else "STOP"
                found.append(row | {"Behavior type": status, "Time": time})
            elif start is not None:
                found.append(row | {"Behavior type": "STATE", "Start (s)": start, "Stop (s)": time})
    if kind == "project":
        (path := folder / "saved.boris").write_text(json.dumps(project, indent=1, sort_keys=True))
    else:
        pd.DataFrame(found).to_csv(path := folder / "events.tsv", sep="\t", index=False)
    return path


@pytest.mark.parametrize("kind", ["project", "tabular", "aggregated", "frames", "raw"])
def test_predictions_that_nobody_touched_are_never_labels(study, tmp_path, kind):
    before, to = states(study), "frames" if kind == "frames" else "boris"
    paths = mf.export_bouts(study, said(study), tmp_path / "out", to=to, include_labelled=True)
    if kind == "raw":
        names = {"video_name": ["day1", "day2", "day3"], "trained_on": False}
        said(study).assign(**names).to_csv(back := tmp_path / "bouts.csv", index=False)
    else:
        back = tmp_path / "out" if to == "frames" else as_boris_writes(*paths, kind, tmp_path / "b")
    with pytest.warns(mf.DataWarning, match="labels of day3 are passed over"):
        assert states(again(study, labels=back)) == before
    assert run(tmp_path / "new", tmp_path / "pose", labels=back).bouts().empty


@pytest.mark.parametrize("model", [True, False])
def test_a_table_that_was_moved_is_known_to_its_dataset(study, tmp_path, model):
    bouts = said(study) if model else table((3, ATTACK, 5, 9))
    mf.export_bouts(study, bouts, tmp_path / "out", to="frames")
    moved = shutil.copy(tmp_path / "out/day3.csv", tmp_path)
    assert again(study, labels=moved).video(3).bouts() is None


def test_only_the_video_that_was_edited_is_taken(study, tmp_path):
    (path,) = mf.export_bouts(study, said(study), tmp_path / "out", include_labelled=True)
    edit(path, "day3", (5, "a", "attack", "b"), (6, "a", "attack", "b"))
    spans = [[row[3:] for row in rows(video)] for video in again(study, labels=path)]
    assert spans == [[[30, 60], [210, 240]]] * 2 + [[[101, 131], [150, 180]]]


def test_an_old_export_of_labels_does_not_undo_later_ones(study, tmp_path):
    mf.export_bouts(study, study.bouts(), tmp_path / "out")
    again(study, labels=labels(tmp_path, "day1", "a,b,attack,3,4"))
    assert rows(again(study, labels=tmp_path / "out")[0]) == [
        ["mouse1", "mouse2", "attack", 90, 120]
    ]


@pytest.mark.parametrize("kind", ["project", "tabular", "aggregated"])
def test_clips_go_to_boris_and_change_only_themselves(study, tmp_path, kind):
    wanted = clips((1, 90, 180), (3, 30, 120), agent_id=[None, "a"], target_id=[None, "b"])
    wanted.assign(reason="doubt").to_csv(listed := tmp_path / "clips.csv", index=False)
    assert not main(["export", str(study.root), str(listed), "--out", str(tmp_path / "out")])
    expected, path = states(study), tmp_path / "out/train.boris"
    assert states(again(study, labels=as_boris_writes(path, kind, tmp_path / "a"))) == expected

    edit(path, "day1", (4, "a", "attack", "b"), (5, "a", "attack", "b"))
    back = as_boris_writes(path, kind, tmp_path / "b")
    with pytest.raises(mf.DataError, match="scores clips, and not whole videos"):
        again(study, labels=back)
    assert not main(["labels", "add", str(study.root), str(back), "--watched", str(listed)])
    expected[1, ATTACK][120:150], expected[3, ATTACK][30:120] = [1] * 30, [0] * 90
    assert states(videos := mf.load_dataset(study.root)) == expected
    assert {b.action for video in videos for b in video.labeled} == {"attack"}


def test_a_watched_stretch_of_an_export_confirms_its_predictions(study, tmp_path):
    (path,) = mf.export_bouts(study, said(study), tmp_path / "out", to="frames")
    with pytest.raises(mf.DataError, match="says nothing of these watched videos: day1"):
        mf.add_labels(study, path, clips((3, 90, 120), (1, 0, 90)))
    mf.add_labels(study, path, clips((3, 90, 120)))
    assert states(study)[3, ATTACK] == [-1] * 90 + [0] * 11 + [1] * 19 + [-1] * 180


@pytest.fixture
def added(study):
    """Video 1 has a new action in a suggested clip and an audit's, and 3 has only a clip."""
    watched = clips((1, 0, 30), (1, 90, 150), reason="why", probability=[None, 0.1])
    mf.add_labels(study, table((1, DIG, 100, 110)), watched, actions="dig")
    return mf.add_labels(study, table((3, ATTACK, 40, 50)), clips((3, 30, 60), reason="why"))


def everything(videos):
    return states(videos), [(video.suggested, video.audit) for video in videos]


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize("change", ["nothing", "cut-off", "swaps", "facts"])
def test_additions_outlive_another_import(added, tmp_path, change, with_labels):
    before, options = everything(added), {"labels": tmp_path / "labels"} if with_labels else {}
    files = {
        "swaps": "video_name,mouse_a,mouse_b,start_frame,stop_frame\nday1,1,2,5,9\nday3,1,2,5,9",
        "facts": "video_name,genotype\nday1,wt",
    }
    if change in files:
        (tmp_path / "table.csv").write_text(files[change])
        options[change] = tmp_path / "table.csv"
    if change == "cut-off":
        options["min_confidence"] = 0.3
        if not with_labels:
            next(tmp_path.glob("pose/day2*")).unlink()  # which would need its label file
    assert everything(again(added, **options)) == before
    mf.undo_labels(added.root)
    assert mf.load_dataset(added.root).video(3).bouts() is None


def test_a_trial_hides_additions_and_gives_them_back(added, tmp_path):
    before, facts = everything(added), tmp_path / "facts.csv"
    facts.write_text("video_name,trial_start_s\nday1,0.5")
    assert states(again(added, facts=facts))[1, DIG] == [-1] * 15 + before[0][1, DIG][15:]
    facts.write_text("video_name,trial_start_s\nday1,0")
    assert everything(again(added, facts=facts)) == before


def test_additions_are_not_moved_to_other_frames(added, tmp_path):
    pose(tmp_path / "pose", "day3", frames=200)
    with pytest.raises(mf.DataError, match="day3 now has other frames"):
        again(added)


def test_labels_that_replace_additions_say_so_and_leave_no_stale_cell(added, tmp_path):
    with pytest.warns(mf.DataWarning, match="day1 had labels that were added clip by clip"):
        video = again(added, labels=labels(tmp_path, "day1", "a,b,attack,3,4"))[0]
    assert (video.scored_behaviors, video.suggested, video.audit) == ({}, {}, ())


@pytest.mark.parametrize("to", ["boris", "frames"])
def test_unknown_stays_unknown_through_an_export(added, tmp_path, to):
    mf.export_bouts(added, added.bouts(), tmp_path / "out", to=to)
    assert states(run(tmp_path / "new", tmp_path / "pose", labels=tmp_path / "out")) == states(
        added
    )


def test_shards_know_each_behaviour_in_its_own_frames_and_not_in_an_audit(added):
    layout = ShardLayout(1, 1, 2, [], ["attack", "dig"])
    found = np.array([*_labels(added[0], [1, 2], np.arange(300), layout)])
    assert found[:, 0, 0, 1].tolist() == [0] * 30 + [-1] * 270
    assert found[:, 0, 1, 0].tolist() == states(added)[1, ATTACK]


def test_the_reports_uncertain_stretches_are_cut_and_added(study, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        stretches = uncertain_table(mf.load_study(study, said(study)), seconds=0.2)
    stretches.to_csv(listed := tmp_path / "uncertain.csv", index=False)
    cut = mf.cut_clips(study.root, listed, tmp_path / "cut", pad_seconds=0, progress=False)
    ((start, stop),) = cut[["clip_start_frame", "clip_stop_frame"]].to_numpy().tolist()
    assert mf.get_video_length(tmp_path / "cut" / cut["file"][0]) == stop - start == 6
    assert join_clips(study, tmp_path / "cut")[1] == []
    mf.add_labels(study, None, tmp_path / "cut/clips.csv")
    assert study.video(3).suggested[BEHAVIORS[0]] == ((start, stop),)


def test_a_list_is_cut_whole_and_shows_nothing_of_the_model(study, tmp_path):
    plain = clips(*((3, k, k + 1) for k in range(6)), agent_id="a", probability=0.1)
    films = []
    for k, listed in enumerate([plain, plain.assign(reason="attack", confidence=0.9)]):
        cut = mf.cut_clips(study, listed, out := tmp_path / str(k), pad_seconds=0, count=1)
        films.append((cut["file"][0], (out / cut["file"][0]).read_bytes()))
    assert films[0] == films[1]
    assert len(mf.cut_clips(study, plain, tmp_path / "all", pad_seconds=0)) == 6


@pytest.mark.parametrize(
    ("name", "harm"), [("day1", r"its 2 bout\(s\) with 1"), ("day3", "mark 10.0 s of unscored")]
)
def test_import_says_what_the_labels_of_one_stretch_would_do(study, tmp_path, name, harm):
    (tmp_path / "one").mkdir()
    labels(tmp_path / "one", name, "a,b,attack,4,5")
    before, said = states(study), f"{harm}.*labels add"
    with pytest.raises(mf.DataError, match=said):
        run(
            tmp_path,
            *(tmp_path / "pose").glob(f"{name}*"),
            labels=tmp_path / "one",
            overwrite=False,
        )
    assert states(mf.load_dataset(study.root, "train")) == before
    with pytest.warns(mf.DataWarning, match=said):
        run(
            tmp_path, *(tmp_path / "pose").glob(f"{name}*"), labels=tmp_path / "one", overwrite=True
        )


def test_an_export_needs_no_marks_in_the_dataset(study, tmp_path):
    (study.root / ".exported").touch()  # in the way for any user, as a read-only folder is not
    mf.export_bouts(study, said(study), tmp_path / "out", to="frames")
    before = states(study)
    with pytest.warns(mf.DataWarning, match="untouched"):
        assert states(again(study, labels=tmp_path / "out")) == before


def test_a_new_split_is_scored_for_the_same_actions_of_the_same_kinds(study, tmp_path):
    mf.add_labels(study, None, clips((1, 0, 30)), actions="huddle", undirected="huddle")
    row = {"lab_id": study[0].lab_id, "video_id": 9, "frames_per_second": 30}
    test = mf.write_dataset(study.root, [mf.Recording(row, study[2].tracks())], "test")
    (path,) = mf.export_bouts(test, watched := clips((9, 0, 90)), tmp_path / "out")
    assert "huddle" in path.read_text()
    seen = table((9, "mouse2,mouse1,huddle", 10, 20))
    with pytest.raises(mf.DataError, match="--split"):
        mf.add_labels(study.root, seen, watched)
    (video,) = mf.add_labels(test, seen, watched)
    assert video.undirected == {"huddle"}
    assert video.scored_for(BEHAVIORS[0]) == ((0, 90),)
