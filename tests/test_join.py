"""Bouts reach the video and the animals that they were found in, or are refused."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mouse_feats import (
    DataError,
    DataWarning,
    Recording,
    Tracks,
    animal_table,
    export_bouts,
    load_dataset,
    load_study,
    read_bouts,
    score,
)
from mouse_feats.data.bouts import BOUT_COLUMNS, write_bouts
from mouse_feats.data.clock import Clock
from mouse_feats.data.identity import counterparts, identify, same_recording
from mouse_feats.data.join import join_bouts
from mouse_feats.data.provenance import (
    Provenance,
    Searched,
    attach_provenance,
    read_provenance,
    write_provenance,
)
from mouse_feats.data.writer import write_dataset

pytestmark = pytest.mark.filterwarnings("error::mouse_feats.DataWarning")
ATTACK = (1, 2, "attack")


def walk(seed, frames=200, parts=3):
    return np.random.default_rng(seed).normal(size=(frames, 2, parts, 2)).cumsum(0) + 100


def tracks(xy):
    mice, parts = xy.shape[1:3]
    return Tracks(xy.astype("f4"), tuple(range(1, mice + 1)), tuple(map(str, range(parts))))


def dataset(folder, videos, **row):
    """`videos` are (name, xy), and get the ids 1, 2, ... Each has an attack on frames 10 to 20."""
    row = {"lab_id": "A", "frames_per_second": 10, "behaviors_labeled": ["1,2,attack"], **row}
    label = pd.DataFrame([(*ATTACK, 10, 20)], columns=BOUT_COLUMNS[1:])
    recordings = [
        Recording({**row, "video_id": k, "video_name": name}, tracks(xy), label)
        for k, (name, xy) in enumerate(videos, 1)
    ]
    return write_dataset(folder, recordings)


def predicted(videos, quiet=(), unlearnt=None, asked=(ATTACK,)):
    """As `predict` gives them: in video k, one attack from frame 10 that lasts k frames."""
    rows = [
        (v.video_id, "mouse1", "mouse2", "attack", 10, 10 + v.video_id, 0.9, False, v.name)
        for v in videos
        if v.video_id not in quiet
    ]
    bouts = pd.DataFrame(rows, columns=[*BOUT_COLUMNS, "confidence", "trained_on", "video_name"])
    searched = [
        Searched.of(v, behaviors=list(asked), n_bouts=int(v.video_id not in quiet)) for v in videos
    ]
    model = {"methods": "", "thresholds": {"attack": 0.5}, "unlearnt": unlearnt or {}}
    attach_provenance(bouts, Provenance(videos=searched, **model))
    return bouts


def lengths(joined):
    return dict(zip(joined.bouts["video_id"], joined.bouts["stop_frame"] - 10, strict=True))


@given(st.integers(0, 999), st.floats(0, 0.4), st.integers(2, 6), st.integers(1500, 3000))
def test_a_copy_is_known_through_cuts_and_reordering(seed, lost, parts, frames):
    whole = walk(seed, 3000, 6)
    copy = whole[:frames, ::-1, -parts:].copy()
    copy[np.random.default_rng(seed).random(copy.shape[:3]) < lost / 2] = np.nan
    ours, theirs = identify(tracks(whole)), identify(tracks(copy))
    assert same_recording(ours, theirs)
    assert counterparts(ours, theirs) == {1: [2], 2: [1]}


def test_coarse_tracks_and_shared_landmarks_do_not_make_videos_alike():
    for k in range(20):  # head-fixed, and tracked in whole pixels
        a, b = (np.random.default_rng([k, j]).normal(50, 0.5, (500, 1, 4, 2)) for j in (0, 1))
        assert not same_recording(identify(tracks(a.round())), identify(tracks(b.round())))
    landmark = np.full((200, 1, 3, 2), 7.0)
    found = [identify(tracks(np.hstack([(5 * walk(k)).round(), landmark]))) for k in range(60)]
    assert not any(same_recording(a, b) for k, a in enumerate(found) for b in found[:k])


def test_the_stored_identity_never_changes():
    xy = np.array([[1.5, 2], [3, 4]]).reshape(2, 1, 1, 2)

    def mix(value):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            value = (value ^ value >> shift) * factor % 2**64
        return value ^ value >> 31

    here, there = 0x40000000_3FC00000, 0x40800000_40400000
    assert identify(tracks(xy)) == {1: f"{mix(mix(mix(1) ^ here) ^ there) % 2**32:08x}"}


@given(st.lists(st.integers(1, 40), min_size=1, max_size=50), st.sampled_from([10, 29.97, 120]))
def test_frames_come_back_from_their_seconds(gaps, fps):
    times = np.cumsum([0, *gaps]) / fps
    clock, frames = Clock(fps, times), np.arange(len(times) + 3)
    np.testing.assert_allclose(clock.seconds(frames)[: len(times)], times)
    assert clock.frames(clock.seconds(frames).round(3)).tolist() == frames.tolist()


@pytest.mark.parametrize("names", [("b", "a"), ("renamed", "too"), (None, None), ("a", "b")])
def test_bouts_follow_their_tracks_whatever_the_ids_and_names(tmp_path, names):
    loose = dataset(tmp_path / "loose", [("a", walk(1)), ("b", walk(2))])
    study = dataset(tmp_path / "study", zip(names, [walk(2), walk(1)], strict=True))
    assert lengths(join_bouts(study, predicted(loose))) == {2: 1, 1: 2}


def test_bouts_with_no_provenance_follow_their_names(tmp_path):
    loose = dataset(tmp_path / "loose", [("a", walk(1)), ("b", walk(2))])
    study = dataset(tmp_path / "study", [("B", walk(2)), ("a", walk(1))])
    predicted(loose).to_csv(tmp_path / "bouts.csv", index=False)
    assert lengths(join_bouts(study, tmp_path / "bouts.csv")) == {2: 1, 1: 2}


def test_two_predictions_of_a_video_1_can_be_pasted_together(tmp_path):
    each = [dataset(tmp_path / name, [(name, walk(k))]) for k, name in enumerate("ab")]
    study = dataset(tmp_path / "study", [("b", walk(1)), ("a", walk(0))])
    bouts = pd.concat([predicted(each[0]), predicted(each[1]).assign(stop_frame=15)])
    assert lengths(join_bouts(study, bouts)) == {2: 1, 1: 5}


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize("name", ["other", None])
def test_another_video_1_is_refused(tmp_path, kept, name):
    bouts = predicted(dataset(tmp_path / "loose", [("new", walk(1))]))
    bouts.attrs = bouts.attrs if kept else {}
    with pytest.raises(DataError, match=r"video 1 \('new'\), which .*train\.csv lacks"):
        join_bouts(dataset(tmp_path / "study", [(name, walk(2))]), bouts)


def test_a_name_alone_matches_only_at_the_same_length_and_aloud(tmp_path):
    bouts = predicted(dataset(tmp_path / "loose", [("cage1", walk(1))]))
    with pytest.warns(DataWarning, match="by name alone: cage1"):
        join_bouts(dataset(tmp_path / "retracked", [("cage1", walk(1) + 0.5)]), bouts)
    with pytest.raises(DataError, match="lacks"):
        join_bouts(dataset(tmp_path / "cohort", [("cage1", walk(2, 300))]), bouts)


def test_animals_follow_their_tracks_and_undone_swaps_are_refused(tmp_path):
    bouts = predicted(dataset(tmp_path / "loose", [("a", xy := walk(1))]))
    joined = join_bouts(dataset(tmp_path / "turned", [("a", xy[:, ::-1])]), bouts)
    assert joined.bouts[["agent_id", "target_id"]].to_numpy().tolist() == [["mouse2", "mouse1"]]
    assert joined.searched[1].behaviors == [(2, 1, "attack")]
    with pytest.raises(DataError, match="exchanged in part"):
        join_bouts(dataset(tmp_path / "fixed", [("a", np.vstack([xy[:99], xy[99:, ::-1]]))]), bouts)
    with pytest.raises(DataError, match="an animal that video 1 lacks"):
        join_bouts(dataset(tmp_path / "alone", [("a", xy[:, 1:])]), bouts)


@pytest.fixture
def study(tmp_path):
    return dataset(tmp_path / "study", [(None, walk(k)) for k in range(4)])


@pytest.mark.parametrize("on_disk", [True, False])
def test_what_was_predicted_survives_an_edit(study, tmp_path, on_disk):
    bouts = predicted(study[:3], quiet=[3])
    edited = bouts[1:]
    if on_disk:
        write_provenance(read_provenance(bouts), tmp_path / "bouts.csv")
        edited.to_csv(edited := tmp_path / "bouts.csv", sep=";", index=False)
    with pytest.warns(DataWarning, match="count as having none: 1"):
        scores = score(study, edited)
    assert scores.counts[["video_id", "tp", "fn"]].to_numpy().tolist() == [
        [1, 0, 10],
        [2, 2, 8],
        [3, 0, 10],
    ]
    assert "Left out, as the model was not run on them: videos 4." in scores.notes


def test_with_no_record_a_silent_video_is_spoken_of(study):
    bouts = predicted(study[:3])
    bouts.attrs = {}
    with pytest.warns(DataWarning, match="Left out, as they have no bout.*videos 4"):
        assert len(join_bouts(study, bouts).videos) == 3
    with pytest.warns(DataWarning, match="Counted as having no bout.*videos 4"):
        assert len(join_bouts(study, bouts[BOUT_COLUMNS]).videos) == 4


def test_what_is_said_of_videos_with_no_row_is_kept_apart(tmp_path):
    study = dataset(tmp_path / "study", [(name, walk(k)) for k, name in enumerate("abcd")])
    loose = dataset(tmp_path / "loose", [(v.name, v.tracks().xy + 0.5) for v in study[:3]])
    bouts = predicted(loose, quiet=[2]).query("video_id == 1")  # and video 3 has lost its bout
    joined, alone = (join_bouts(videos, bouts, warn=False) for videos in (study, study[:1]))
    assert len(joined.doubts) == 2
    assert joined.row_doubts == alone.doubts
    assert [doubt.rpartition(": ")[2] for doubt in joined.row_doubts] == ["a."]
    assert joined.left_out == joined.notes != ()
    bouts.attrs = {}
    lost, assumed = (join_bouts(study, b, warn=False) for b in (bouts, bouts[BOUT_COLUMNS]))
    assert lost.left_out == lost.doubts != ()
    assert len(assumed.doubts) == 1
    assert lost.row_doubts == assumed.row_doubts == assumed.left_out == ()


def test_a_side_file_of_version_1_lends_no_bare_id_to_another_dataset(tmp_path):
    study = dataset(tmp_path / "study", [("c", walk(3)), ("d", walk(4)), ("a", walk(1))])
    loose = dataset(tmp_path / "loose", [("a", walk(1)), ("b", walk(2))])
    write_bouts(predicted(loose, quiet=[2]), tmp_path / "b.csv")
    origin = {"methods": "", "thresholds": {}, "facts": {}, "predicted": [1, 2]}
    stamp = {"format": "mouse_feats.origin", "format_version": 1, "bouts_sha256": ""}
    (tmp_path / "b.run.json").write_text(json.dumps({**stamp, "origin": origin}))
    assert [video.name for video in join_bouts(study, tmp_path / "b.csv").videos] == ["a"]


def test_seconds_that_were_edited_without_their_frames_are_named(study):
    bouts = predicted(study).assign(start_s=1.0, stop_s=[1.1, 1.2, 7.0, np.nan])
    with pytest.warns(DataWarning, match="disagree.*: video 3 from frame 10.$"):
        assert join_bouts(study, bouts).bouts["stop_s"].tolist() == [1.1, 1.2, 1.3, 1.4]


def test_labels_are_known_and_an_unlabelled_video_is_left_out(study):
    study[3].annotation_path.unlink()
    joined = join_bouts(study, study.bouts())
    assert joined.are_labels
    assert [video.video_id for video in joined.videos] == [1, 2, 3]
    assert not join_bouts(study[:3], study.bouts().assign(stop_frame=19)).are_labels


def test_only_what_the_model_looked_for_or_failed_at_is_scored(tmp_path):
    listed = ["1,2,attack", "2,1,attack", "1,2,sniff", "1,2,mount"]
    study = dataset(tmp_path, [("a", walk(1))], behaviors_labeled=listed)
    with pytest.warns(DataWarning, match="did not look for them: mouse2,mouse1,attack, .*sniff"):
        scores = score(study, predicted(study, unlearnt={"mount": "It was never found."}))
    assert scores.table["action"].tolist() == ["attack", "mount"]


@given(st.text("ab '\",", min_size=1).map(str.strip).filter(bool))
def test_an_action_keeps_its_own_quotes(tmp_path_factory, action):
    label = pd.DataFrame([(1, 2, action, 10, 20)], columns=BOUT_COLUMNS[1:])
    row = {"lab_id": "A", "video_id": 1, "frames_per_second": 10}
    row["behaviors_labeled"] = [f"mouse1,mouse2,{action}"]
    write_dataset(folder := tmp_path_factory.mktemp("q"), [Recording(row, tracks(walk(1)), label)])
    videos = load_dataset(folder)
    write_bouts(videos.bouts(), folder / "bouts.csv")
    with warnings.catch_warnings(action="error"):
        table = score(videos, folder / "bouts.csv").table
    assert table[["action", "f1"]].to_numpy().tolist() == [[action, 1]]


def test_a_table_that_is_read_keeps_its_side_file_and_takes_typed_rows(study, tmp_path):
    bouts = predicted(study[:3], quiet=[3])
    write_provenance(read_provenance(bouts), path := tmp_path / "bouts.csv")
    path.write_text(bouts.to_csv(index=False) + "2,mouse1,mouse2,attack,50,60,,,\n")
    joined = join_bouts(study, read_bouts(path))
    assert (len(joined.videos), len(joined.bouts), joined.edited) == (3, 3, True)


@pytest.mark.parametrize(("name", "saved"), [("007", "7"), ("2024-01-05", "05/01/2024")])
def test_a_name_that_a_spreadsheet_rewrote_is_still_its_video(tmp_path, name, saved):
    study = dataset(tmp_path, [(name, walk(1))])
    assert lengths(join_bouts(study, predicted(study).assign(video_name=saved))) == {1: 1}


def test_corrected_ids_are_not_undone_by_stale_names(tmp_path):
    study = dataset(tmp_path, [("a", walk(1))], mouse1_name="host", mouse2_name="guest")
    bouts = predicted(study).assign(agent_name="guest", target_name="host")
    bouts.attrs = {}
    with pytest.warns(DataWarning, match="the ids are used"):
        assert join_bouts(study, bouts).bouts["agent_id"].tolist() == ["mouse1"]
    with pytest.warns(DataWarning, match="the names are used"):
        assert join_bouts(study, bouts.assign(video_id=9)).bouts["agent_id"].tolist() == ["mouse2"]


def test_two_recordings_of_one_name_are_spoken_of(study):
    with pytest.warns(DataWarning, match="overlap"):
        join_bouts(study, pd.concat([predicted(study)] * 2))


def test_another_frame_rate_is_spoken_of(tmp_path):
    bouts = predicted(dataset(tmp_path / "loose", [("a", walk(1))], frames_per_second=12))
    with pytest.warns(DataWarning, match="another frame rate"):
        join_bouts(dataset(tmp_path / "study", [("a", walk(1))]), bouts)


def test_filtered_or_corrected_labels_give_no_false_zero(tmp_path):
    study = dataset(tmp_path, [(None, walk(k)) for k in range(5)], scored_frames=[[0, 100]])
    labels = study.bouts()[:4].assign(stop_frame=[20, 20, 20, 30])
    with pytest.warns(DataWarning, match="without any of the following.*video 5"):
        table = animal_table(load_study(study, labels))
    assert table[["video_id", "observed_s", "total_s"]].to_numpy().tolist() == [
        [k, 10, 2 if k == 4 else 1] for k in (1, 2, 3, 4)
    ]


def test_a_frame_table_is_blank_where_a_partner_is_away(tmp_path):
    xy = walk(1)
    xy[:5, 1] = xy[100:, 1] = np.nan
    study = dataset(tmp_path / "study", [("a", xy)])
    study[0].annotation_path.unlink()
    bouts = predicted(study, asked=[ATTACK, (1, 1, "attack")])
    (path,) = export_bouts(study, bouts, tmp_path / "out", to="frames")
    blank = pd.read_csv(path).isna().sum()
    assert blank.to_dict() == {"frame": 0, "mouse1:mouse2:attack": 100, "mouse1:self:attack": 0}
