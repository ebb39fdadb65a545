"""`check` against faults planted in simulated data, where the right answer is known."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from mouse_feats.cli import main
from mouse_feats.core.errors import DataError
from mouse_feats.data.audit import check_dataset, refuse_errors
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.dataset import load_dataset
from mouse_feats.data.simulate import simulate_dataset, simulate_recording
from mouse_feats.data.tracking_errors import (
    SWAP_COLUMNS,
    body_length,
    find_doubles,
    find_jumps,
    find_swaps,
    read_swaps,
    undo_swaps,
)
from mouse_feats.data.tracks import Tracks, write_tracks
from mouse_feats.data.writer import Recording, write_dataset

SNIFFS = [("mouse1", "mouse2", "sniff", 20 * k, 20 * k + 10) for k in range(12)]


def recording(video_id=1, bouts=SNIFFS, change=None, seed=None, **row):
    """Ten simulated seconds at 30 fps, with nothing wrong until `change` edits the points."""
    tracks = simulate_recording(seed=video_id if seed is None else seed, seconds=10).tracks
    if change:
        change(tracks.xy)
    facts = {"lab_id": "lab", "video_id": video_id, "frames_per_second": 30}
    facts["behaviors_labeled"] = ["mouse1,mouse2,sniff"]
    table = None if bouts is None else pd.DataFrame(bouts, columns=BOUT_COLUMNS[1:])
    return Recording(facts | row, tracks, table)


def audited(root, *recordings):
    write_dataset(root, recordings)
    return check_dataset(root)


def only(audit, kind, severity="warning"):
    assert audit.findings[["severity", "kind"]].to_numpy().tolist() == [[severity, kind]], audit
    return audit.findings.iloc[0]


def put(index, value):
    return lambda xy: xy.__setitem__(index, value(xy) if callable(value) else value)


@pytest.mark.parametrize("seed", range(2))
def test_quiet_on_clean_simulated_data(tmp_path, seed):
    simulate_dataset(tmp_path, seed=seed, test_videos_per_lab=1)
    audit = check_dataset(tmp_path)
    assert audit.findings.empty
    assert audit.swaps.empty
    assert str(audit) == "Checked 15 videos (12 in train, 3 in test): 0 errors, 0 warnings."


@pytest.mark.parametrize("seed", range(5))
def test_planted_swaps_and_jumps_are_found_and_the_table_undoes_the_swaps(tmp_path, seed):
    data, rng, truth = tmp_path / "data", np.random.default_rng(seed), {}
    videos = simulate_dataset(data, seed=seed, videos_per_lab=1, test_videos_per_lab=0, seconds=30)
    for video in videos:  # two, three and four mice, at 30, 25 and 15 fps
        tracks = video.tracks()
        xy, count, jumps = tracks.xy, len(tracks.mice), set()
        for frame in rng.choice(np.arange(5, len(xy) - 5, 20), 4, replace=False).tolist():
            mouse = rng.integers(count)
            steady = ~np.isnan(xy[frame - 1 : frame + 2, mouse, :, 0]).any(0)
            xy[frame, mouse, steady.argmax()] += 40 * video.fact("pix_per_cm_approx")
            jumps.add((tracks.mice[mouse], frame, frame + 2))  # there, and back
        truth[video.video_id] = xy.copy(), jumps
        edges = [*np.sort(rng.choice(np.arange(15, len(xy), 20), 5, replace=False)), len(xy)]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):  # the last never ends
            pair = rng.choice(count, 2, replace=False)
            xy[start:stop, pair] = xy[start:stop, pair[::-1]]
        write_tracks(tracks, video.tracking_path)

    assert main(["check", str(data), "--swaps-out", str(tmp_path / "swaps.csv")]) == 0
    table, found = read_swaps(tmp_path / "swaps.csv"), check_dataset(data).findings
    assert set(found["kind"]) - {"rare"} == {"swap", "jump"}
    for video in videos:
        xy, jumps = truth[video.video_id]
        mended = undo_swaps(video.tracks(), table[table["video_id"] == video.video_id])
        assert_array_equal(mended.xy, xy)
        own = found[(found["kind"] == "jump") & (found["video_id"] == video.video_id)]
        assert {(row.mice[0], *span) for row in own.itertuples() for span in row.spans} == jumps


@given(st.lists(st.permutations(range(4)), max_size=8))
def test_any_chain_of_exchanges_among_still_animals_is_undone(chain):
    corners = np.float32([[0, 0], [100, 0], [0, 100], [100, 100]])
    truth = np.tile(corners[:, None] + np.float32([[0, 0], [10, 0]]), (20, 1, 1, 1))
    xy = truth.copy()
    for k, (a, b, *_) in enumerate(chain):
        xy[2 * k + 1 :, [a, b]] = xy[2 * k + 1 :, [b, a]]
    tracks = Tracks(xy, (1, 2, 5, 9), ("nose", "tail_base"))
    rows = pd.DataFrame(find_swaps(tracks, 30, 10), columns=SWAP_COLUMNS[2:])
    assert_array_equal(undo_swaps(tracks, rows).xy, truth)


@pytest.mark.filterwarnings("error")
@given(
    arrays(
        np.float32,
        st.tuples(st.integers(1, 8), st.integers(1, 3), st.integers(1, 3), st.just(2)),
        elements=st.sampled_from([np.nan, 0, 5, 1e9]),
    )
)
def test_detectors_take_any_tracks(xy):
    tracks = Tracks(xy, (1, 2, 3)[: xy.shape[1]], ("nose", "neck", "tail_tip")[: xy.shape[2]])
    assert not body_length(tracks) <= 0
    assert not find_jumps(tracks, 4, 1)[np.isnan(xy).any(-1)].any()
    spans = [row[2:] for row in find_swaps(tracks, 4, 1)]
    spans += [span for own in find_doubles(tracks, 4, 1).values() for span in own]
    assert all(0 <= start < stop <= len(xy) for start, stop in spans)


def test_a_bystander_is_not_taken_for_the_partner_of_a_swap():
    body = np.float32([[0, 0], [0, 10]])
    xy = np.tile(np.float32([[0, 0], [4, 0], [100, 0]])[:, None] + body, (9, 1, 1, 1))
    xy[3:6, [1, 2]] = xy[3:6, [2, 1]]
    assert find_swaps(Tracks(xy, (1, 2, 3), ("nose", "tail_base")), 30, 10) == [(2, 3, 3, 6)]


def test_a_swap_says_when_it_may_have_ended_unseen(tmp_path):
    def change(xy):
        xy[100:] = xy[100:, ::-1]
        xy[200:240, 0] = np.nan

    found = only(audited(tmp_path, recording(bouts=SNIFFS[:10], change=change)), "swap")
    assert "ended unseen" in found.message


def test_missing_points(tmp_path):
    found = only(audited(tmp_path, recording(change=put(np.s_[:, 1, 0], np.nan))), "missing")
    assert found.mice == [2]
    assert "nose 100%" in found.message


def test_long_gap(tmp_path):
    one = recording(change=put(np.s_[240:, 0], np.nan), seed=3)
    found = audited(tmp_path, one).warnings.set_index("kind").loc["gap"]
    assert (found.mice, found.spans, found.start_s) == ([1], [[240, 300]], 8)
    assert "0:08.0-0:10.0" in found.message


def test_two_identities_on_one_animal(tmp_path):
    one = recording(change=put(np.s_[:, 1], lambda xy: xy[:, 0] + 1))
    assert only(audited(tmp_path, one), "double").spans == [[0, 300]]


@pytest.mark.parametrize("declared", [False, True])
def test_scale_unlike_the_other_videos(tmp_path, declared):
    scales = [{"pix_per_cm_approx": 12 * k} if declared else {} for k in (1, 1, 2)]
    double = put(np.s_[:], lambda xy: 2 * xy)
    others = recording(1, **scales[0]), recording(2, **scales[1])
    audit = audited(tmp_path, *others, recording(3, change=double, **scales[2]))
    assert audit.findings.empty if declared else only(audit, "scale").video_id == 3


def test_one_point_an_animal_says_what_was_not_checked(tmp_path):
    one = recording()
    centres = Tracks(one.tracks.xy[:, :, 4:5], (1, 2), ("body_center",))
    found = audited(tmp_path, replace(one, tracks=centres)).warnings.set_index("kind")
    assert "could not be looked for" in found.loc["scale", "message"]


@pytest.mark.parametrize(("stop", "severity"), [(330, "warning"), (331, "error")])
def test_labels_outside_the_video(tmp_path, stop, severity):
    audit = audited(tmp_path, recording(bouts=[*SNIFFS, ("mouse1", "mouse2", "sniff", 290, stop)]))
    assert only(audit, "outside", severity).spans == [[290, stop]]
    if severity == "error":
        with pytest.raises(DataError, match="frame 331, past the 300 frames"):
            refuse_errors(load_dataset(tmp_path))
    table = pd.read_csv(tmp_path / "train.csv")  # with no stated length, tracks may just end early
    table.drop(columns="cnt_frames").to_csv(tmp_path / "train.csv", index=False)
    only(check_dataset(tmp_path), "outside")
    refuse_errors(load_dataset(tmp_path))


def test_labels_on_absent_animals(tmp_path):
    labeled = ["mouse1,mouse2,sniff", "mouse3,mouse1,sniff"]
    assert only(audited(tmp_path / "a", recording(behaviors_labeled=labeled)), "absent").mice == [3]
    hidden = recording(change=put(np.s_[40:50, 1], np.nan))
    assert only(audited(tmp_path / "b", hidden), "absent").spans == [[40, 50]]
    refuse_errors(load_dataset(tmp_path / "a"))


def test_overlaps(tmp_path):
    again = recording(bouts=[*SNIFFS, ("mouse1", "mouse2", "sniff", 5, 20)])
    assert only(audited(tmp_path / "a", again), "overlap").spans == [[5, 10]]
    attacks = [("mouse2", "mouse1", "attack", start + 9, start + 15) for *_, start, _ in SNIFFS]
    labeled = ["mouse1,mouse2,sniff", "mouse2,mouse1,attack"]
    both = {"bouts": SNIFFS + attacks, "behaviors_labeled": labeled}
    assert audited(tmp_path / "b", recording(**both)).findings.empty  # each has its own agent
    found = only(
        audited(tmp_path / "c", recording(**both, undirected_actions=["attack"])), "overlap"
    )
    assert "attack with sniff" in found.message
    assert found.spans == [[start + 9, start + 10] for *_, start, _ in SNIFFS]


def test_duplicates_across_and_within_splits(tmp_path):
    write_dataset(tmp_path, [recording(1), recording(2)])
    write_dataset(
        tmp_path, [recording(3, seed=2, change=put(np.s_[:], lambda xy: xy[:, ::-1]))], "test"
    )
    found = only(check_dataset(tmp_path), "duplicate")
    assert (found.split, found.video_id) == ("test", 3)
    assert "video 2 of train" in found.message
    assert check_dataset(tmp_path, "train").findings.empty
    refuse_errors(write_dataset(tmp_path, [recording(4, seed=1)]))
    assert only(check_dataset(tmp_path, "train"), "duplicate").video_id == 4


def test_rare_actions(tmp_path):
    assert "9 bout" in only(audited(tmp_path / "a", recording(bouts=SNIFFS[:9])), "rare").message
    unscored = recording(scored_frames=[[0, 50]])
    assert "3 bout" in only(audited(tmp_path / "b", unscored), "rare").message
    lonely = audited(tmp_path / "c", recording(1), recording(2, bouts=[]))
    assert "one video only" in only(lonely, "rare").message


def test_unlabelled_videos_and_unlisted_bouts(tmp_path):
    write_dataset(tmp_path / "a", [recording(3, bouts=None)], "test")
    audit = audited(tmp_path / "a", recording(1), recording(2, bouts=None))
    assert only(audit, "unlabelled").video_id == 2
    stray = recording(bouts=[*SNIFFS, ("mouse2", "self", "rear", 3, 9)])
    assert "mouse2,self,rear" in only(audited(tmp_path / "b", stray), "unlisted").message


def test_every_bad_cell_and_file_is_listed_at_once(tmp_path):
    videos = write_dataset(tmp_path, [recording(k) for k in range(1, 8)])
    videos[0].tracking_path.unlink()
    videos[0].annotation_path.write_text("not Parquet")
    videos[1].tracking_path.write_text("nor this")
    with pytest.raises(DataError, match=r"(?s)3 error.*1.parquet is missing.*1.parquet.*2.parquet"):
        refuse_errors(videos)

    table = pd.read_csv(videos.table_path, dtype=str)
    table.loc[1, ["frames_per_second", "behaviors_labeled"]] = "fast", "sniff"
    table.loc[[2, 3], "video_id"] = "three", "1"
    table.loc[4, "lab_id"] = "../lab"
    table.to_csv(videos.table_path, index=False)
    lines = videos.table_path.read_text().splitlines()
    videos.table_path.write_text("\n".join([*lines, lines[-1] + ",a", lines[-1] + ",b,c"]))
    (tmp_path / "test.csv").write_text("video_id\n1\n")
    errors = check_dataset(tmp_path).errors
    wanted = ["row 3: frames_per", "row 3: behaviors_labeled", "row 4: video_id", "as in row 2"]
    wanted += ["row 6: lab_id", "row 9", "row 10", "1.parquet is missing", "1.parquet is not"]
    wanted += ["2.parquet is not", "test.csv has no column lab_id"]
    counts = {text: errors["message"].str.contains(text, regex=False).sum() for text in wanted}
    assert counts == dict.fromkeys(wanted, 1)
    assert len(errors) == len(wanted)


def test_command(tmp_path, capsys):
    data, out = tmp_path / "data", tmp_path / "swaps.csv"
    swapped = put(np.s_[90:150], lambda xy: xy[90:150, ::-1])
    videos = write_dataset(data, [recording(1, change=swapped, video_name="=007"), recording(2)])
    assert main(["check", str(data), "--json", "--swaps-out", str(out)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["errors"], result["warnings"][0]["spans"]) == ([], [[90, 150]])
    assert read_swaps(out).to_numpy().tolist() == [[1, "=007", 1, 2, 90, 150]]

    out.write_text("edited")
    assert main(["check", str(data), "--swaps-out", str(out)]) == 1
    assert out.read_text() == "edited"
    assert main(["check", str(data), "--split", "tarin"]) == 1
    assert "Did you mean 'train'" in capsys.readouterr().err
    shutil.rmtree(videos[0].tracking_path.parent)
    assert main(["check", str(data), "--swaps-out", str(out), "--overwrite"]) == 1
    assert "2 errors" in capsys.readouterr().out
    assert read_swaps(out).empty


def test_noisy_real_data_has_no_error_and_fits_a_page(shared):
    audit = check_dataset(shared / "data" / "rats", "test")
    assert audit.errors.empty
    assert audit.warnings.query("kind == 'missing'")["video_id"].nunique() == 10
    assert len(str(audit).splitlines()) < 70


def test_a_table_from_a_spreadsheet_is_read_as_training_reads_it(tmp_path):
    videos = write_dataset(tmp_path, [recording(k, frames_per_second=29.97) for k in (1, 2)])
    table = pd.read_csv(videos.table_path).rename(columns={"lab_id": "Lab ID"})
    text = "Cohort A\n" + table.to_csv(index=False, sep=";", decimal=",")
    videos.table_path.write_text(text, encoding="utf-16")
    assert check_dataset(tmp_path).findings.empty
    videos.table_path.write_text(text.replace("29,97", "0", 1), encoding="utf-16")
    assert "row 3: frames_per" in only(check_dataset(tmp_path), "table", "error").message


def test_points_outside_the_picture(tmp_path):
    small = recording(video_width_pix=64, video_height_pix=48)
    found = only(audited(tmp_path / "small", small), "picture")
    assert "outside the picture of 64 x 48 pixels" in found.message
    width, height = np.ceil(np.nanmax(small.tracks.xy, (0, 1, 2))).tolist()
    whole = recording(video_width_pix=width, video_height_pix=height)
    assert audited(tmp_path / "whole", whole).findings.empty


def test_a_part_that_the_tracker_only_guesses(tmp_path):
    one = recording()
    sure = np.ones(one.tracks.xy.shape[:3], np.float32)
    sure[:150, 1, 0] = 0.002
    audit = audited(tmp_path, replace(one, tracks=replace(one.tracks, confidence=sure)))
    found = only(audit, "unsure")
    seen = np.flatnonzero(~np.isnan(one.tracks.xy[:, 1, 0, 0]))
    assert found.message == f"mouse2 has a confidence below 0.1 for nose {np.mean(seen < 150):.0%}."
    assert "--min-confidence" in found.remedy


def test_times_are_the_films(tmp_path):
    times = np.arange(300) / 30
    times[50:] += 2  # the camera dropped 60 frames
    one = replace(recording(bouts=None, change=put(np.s_[150:210, 0], np.nan)), times=times)
    gap = audited(tmp_path, one).findings.set_index("kind").loc["gap"]
    assert (gap.start_s, gap.message) == (
        7,
        "mouse1 has no point for 2.0 s in all, at 0:07.0-0:09.0.",
    )
    load_dataset(tmp_path, "train")[0].timestamps_path.write_text("damaged")
    assert check_dataset(tmp_path).errors["kind"].tolist() == ["clock"]
