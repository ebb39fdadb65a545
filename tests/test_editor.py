"""The kernel's half of the editor, with this file in the browser's place."""

import json

import numpy as np
import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.core.files import write_json
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.workbench.rows import Said

anywidget = pytest.importorskip("anywidget")
SNIFF = {"sniff": "directed"}


def recording(video_id, lab="A", action=None, animals=2, **cells):
    row = {"lab_id": lab, "video_id": video_id, "frames_per_second": 30, **cells}
    tracks = Tracks(np.ones((300, animals, 1, 2), np.float32), (1, 2)[:animals], ("nose",))
    if action is None:
        return Recording(row, tracks)
    bouts = pd.DataFrame([("mouse1", "mouse2", action, 5, 9)], columns=BOUT_COLUMNS[1:])
    return Recording(row | {"behaviors_labeled": [f"mouse1,mouse2,{action}"]}, tracks, bouts)


def clips(*video_ids, **cells):
    starts = 60 * np.arange(len(video_ids))
    return pd.DataFrame(
        {"video_id": video_ids, "start_frame": starts, "stop_frame": starts + 30, **cells}
    )


@pytest.fixture(autouse=True)
def sent(monkeypatch):
    messages = []
    monkeypatch.setattr(anywidget.AnyWidget, "send", lambda _, said, *more: messages.append(said))
    return messages


@pytest.fixture
def ask(sent):
    def ask(editor, do, **request):
        if do == "confirm":
            scene = ask(editor, "scene")["scene"]
            seen = {row["key"]: row["layers"]["label"] for row in scene["rows"]}
            own = {"scene": scene["key"], "stretch": scene["clip"]["frames"], "pair": None}
            request = own | {"seen": seen, "bouts": []} | request
        editor._receive(None, json.loads(json.dumps({"id": 1, "do": do, **request})), None)
        return sent[-1]

    return ask


def rows(answer):
    return [row["key"] for row in answer["scene"]["rows"]]


def test_an_audit_sends_no_prediction_and_no_name(tmp_path, ask, sent, monkeypatch):
    facts = {"video_name": "mutant_3", "mouse1_name": "mutant", "video_path": "mutant/lost.mp4"}
    videos = write_dataset(tmp_path, [recording(1), recording(2, **facts)])
    bouts = pd.DataFrame([(2, "mouse1", "mouse2", "sniff", 70, 77)], columns=BOUT_COLUMNS)
    said = Said(bouts, {Behavior(1, 2, "sniff"): np.ones(300, np.float32)})
    monkeypatch.setattr("mouse_feats.workbench.player.said_of", lambda *_: said)
    for chance, blind in ((None, False), (0.1, True)):
        sent.clear()
        editor = mf.annotate(videos, clips(1, 2, probability=chance, reason="likely"), None, SNIFF)
        for do, request in [
            ("confirm", {}),
            ("undo", {}),
            *[("step", {"by": 1})] * 2,
            ("open", {}),
        ]:
            ask(editor, do, **request)
            ask(editor, "curves", start=0, stop=5)
        told = json.dumps(sent)
        assert [x in told for x in ("mutant", "likely", "[70, 77]", "[100, ")] == [not blind] * 4
    ask(editor, "step", by=-1)
    ask(editor, "confirm")
    assert [(one.probability, one.reason) for one in videos.video(2).audit] == [(0.1, "likely")]


def test_opening_an_audit_warns_of_no_file(tmp_path, recwarn):
    videos = write_dataset(tmp_path, [recording(1, video_path="mutant.mp4")])
    recwarn.clear()
    mf.annotate(videos, clips(1, probability=0.1), actions=SNIFF)
    assert not [one for one in recwarn if "mutant" in str(one.message)]


def test_a_lab_is_not_asked_about_the_actions_of_another(tmp_path, ask):
    write_dataset(tmp_path, [recording(1, "A", "sniff"), recording(2, "B", "chase")])
    editor = mf.annotate(tmp_path, clips(1, 2))
    first = ask(editor, "scene")
    assert (rows(first), first["scene"]["clip"]["done"]) == (["mouse1,mouse2,sniff"], True)
    ask(editor, "name", action="huddle", kind="undirected")
    ask(editor, "confirm")
    again = mf.annotate(tmp_path, clips(1, 2))  # as after a restart
    assert rows(ask(again, "scene")) == ["mouse1,mouse2,chase", "mouse1,mouse2,huddle"]
    assert "directed already" in ask(again, "name", action="Sniff", kind="solo")["note"]
    assert "mouse2,mouse1,sniff" in rows(ask(again, "name", action="Sniff", kind="directed"))


def test_one_animal_is_asked_about_solo_actions_only(tmp_path, ask):
    videos = write_dataset(tmp_path, [recording(1, animals=1)])
    given = {"clips": clips(1, 1), "actions": SNIFF | {"dig": "solo"}}
    assert rows(ask(mf.annotate(videos, **given), "confirm")) == ["mouse1,self,dig"]
    assert ask(mf.annotate(videos, **given), "scene")["scene"]["clip"]["title"] == "Clip 2 of 2"


def test_a_confirmation_of_other_rows_or_another_clip_is_refused(tmp_path, ask):
    editor = mf.annotate(write_dataset(tmp_path, [recording(1)]), clips(1), actions=SNIFF)
    for wrong in ({"seen": {"mouse1,mouse2,sniff": []}}, {"scene": "1"}):
        assert ask(editor, "confirm", **wrong)["failed"]
    assert mf.label_history(tmp_path).empty


def test_undo_takes_back_only_this_editors_work(tmp_path, ask):
    write_dataset(tmp_path, [recording(1), recording(2)])
    mine, theirs = (mf.annotate(tmp_path, clips(k), None, SNIFF, "same") for k in (1, 2))
    ask(mine, "confirm")
    mf.undo_labels(tmp_path)
    ask(theirs, "confirm")  # which gets the same number
    assert "Nothing is left" in ask(mine, "undo")["note"]
    assert mf.label_history(tmp_path)["videos"].tolist() == ["2"]


def test_a_video_that_cannot_be_read_is_reported_and_can_be_skipped(tmp_path, ask):
    videos = write_dataset(tmp_path, [recording(1), recording(2)])
    editor = mf.annotate(videos, clips(1, 2, 1), actions=SNIFF)
    videos.video(2).tracking_path.unlink()
    assert ask(editor, "confirm")["note"].startswith("Saved 0 bouts. The next clip fails")
    assert ask(editor, "step", by=1)["scene"]["clip"]["title"] == "Clip 3 of 3"


def test_a_killed_round_is_reported_and_leaves_the_list(tmp_path, ask):
    editor = mf.annotate(write_dataset(tmp_path, [recording(1)]), clips(1), actions=SNIFF)
    ask(editor, "train")
    editor._round.process.kill()
    editor._round.process.wait()
    answer = ask(editor, "poll", idle=True)
    assert ("The round stopped" in answer["note"], answer["round"][1]) == (True, False)
    assert ask(editor, "confirm")["number"] == 1
    assert ask(mf.annotate(tmp_path), "scene")["scene"]["list"] is None


def test_the_demo_does_not_replace_labels_that_were_added(tmp_path, ask, cli):
    (tmp_path / "demo").mkdir()
    write_json(tmp_path / "demo" / "demo.json", {}, "demo", 1)
    videos = write_dataset(tmp_path / "demo" / "data", [recording(1)])
    ask(mf.annotate(videos, clips(1), actions=SNIFF), "confirm")
    cli("demo", error="Labels have been added")


def test_bouts_given_as_clips_are_padded_and_count_as_picked(tmp_path, ask):
    videos = write_dataset(tmp_path, [recording(1)])
    bouts = [(1, "mouse2", "mouse1", "sniff", *span) for span in ((10, 20), (280, 290))]
    editor = mf.annotate(videos, pd.DataFrame(bouts, columns=BOUT_COLUMNS), actions=SNIFF)
    assert ask(editor, "confirm")["scene"]["clip"]["frames"] == (250, 300)
    assert [*videos[0].suggested[Behavior(2, 1, "sniff")]] == [(0, 50)]


@pytest.mark.parametrize("as_file", [False, True])
def test_the_hits_of_a_search_are_labelled_with_ones_own_action(tmp_path, ask, as_file, recwarn):
    made = simulate_recording(seed=1, video_id=1, seconds=20, mice=2)
    row = {"lab_id": "A", "frames_per_second": 30}
    for number, split in enumerate(["train", "test"], 1):
        write_dataset(tmp_path, [Recording(row | {"video_id": number}, made.tracks)], split=split)
    mf.index_similar("pose", tmp_path, tmp_path / "i.h5", progress=False)
    hits = mf.search_similar(tmp_path / "i.h5", 2, 5, 7, tmp_path / "hits.csv", top=3)
    agent, target, _, start, stop = hits.loc[0, BOUT_COLUMNS[1:]]
    given = tmp_path / "hits.csv" if as_file else hits

    assert "no action" in ask(mf.annotate(tmp_path, given), "confirm")["note"]
    editor = mf.annotate(tmp_path, given, actions=SNIFF | {"dig": "solo"})
    scene = (first := ask(editor, "scene"))["scene"]
    assert scene["clip"]["title"] == f"Clip 1 of 3: similar ({agent}, {target})"
    assert len(rows(first)) == 4  # either animal may be the one that acts
    assert not any(row["layers"]["proposal"] for row in scene["rows"])
    ask(editor, "confirm", bouts=[[f"{target},{agent},sniff", int(start), int(stop)]])
    ask(editor, "confirm")
    stored = mf.load_dataset(tmp_path, "test")
    assert stored.bouts()[BOUT_COLUMNS].to_numpy().tolist() == [
        [2, target, agent, "sniff", start, stop]
    ]
    assert {one.action for one in stored[0].labeled} == {"sniff", "dig"}
    assert not [one for one in recwarn if one.category is mf.DataWarning]
    with pytest.raises(mf.DataError, match="hits of `similar search`"):
        mf.add_labels(stored, given, given)
