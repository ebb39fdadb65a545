"""What a model must not say, what a run must not keep, and defaults that need no warning."""

import json
import shutil
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_behavior import CHASES, PARTS, SMALL, recording, relabel
from test_folds import labelled

import mouse_feats as mf
from mouse_feats.behavior.folds import divide, hold_out, known_animals
from mouse_feats.behavior.labels import VideoLabels
from mouse_feats.behavior.tuning import Tally, evidence, fit_tuning
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior
from mouse_feats.data.clock import Clock
from mouse_feats.data.presence import presence
from mouse_feats.data.provenance import read_provenance
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.video import Video
from mouse_feats.review.run_record import Rule

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
QUIET = {"progress": False}
RELEASED = Path(__file__).parent / "released/0.1.0"
IMPORTED = {"min_confidence": 0.55, "rename_parts": {"tip": "nose"}}


def private(k):
    "A simulated video with secrets in its row, and an action that pose tells nothing of."
    one = recording(k)
    start = np.random.default_rng(k).integers(0, 1700, 3)
    noise = {"agent_id": "mouse1", "target_id": "mouse2", "action": "noise", "video_id": k}
    noise = pd.DataFrame(noise | {"start_frame": start, "stop_frame": start + 15})
    columns = ["genotype", "notes", "video_name", "arena_type", "mouse1_strain", "mouse2_condition"]
    row = {name: f"SECRET {name} {k}" for name in columns}
    row |= {
        "mouse1_id": f"SECRET{k // 2}",
        "mouse1_name": f"SECRET{k // 2}",
        "mouse2_name": "other",
    }
    row |= {"behaviors_labeled": [*CHASES, "mouse1,mouse2,noise"]}
    row |= {"import_settings": json.dumps(IMPORTED)}
    return replace(relabel(one, **row), bouts=pd.concat([one.bouts, noise]))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("unknown")
    mf.write_dataset(root, map(private, range(6)))
    mf.write_dataset(root, map(private, (11, 12)), "test")
    mf.train(root, root / "run", steps=60, **SMALL)
    mf.train(root, root / "folded", steps=60, folds=3, **SMALL)
    return root


def unlisted(one, **row):
    return replace(relabel(one, behaviors_labeled=None, **row), bouts=None)


def eager(study):
    "A run that finds a chase wherever it may."
    run = mf.load_run(study / "run")
    run.learnt.tuning.pooled["chase"] = Rule(slope=0, offset=5)
    return run


def spans(bouts):
    return sorted({*zip(bouts.start_frame, bouts.stop_frame, strict=True)})


def test_a_pair_has_bouts_only_while_both_are_there(study, tmp_path):
    one = recording(11, seconds=80, fps=30, dropped=0)
    for start, stop in [(0, 60), (62, 300), (450, 780), (1000, 1600), (2300, 2400)]:
        one.tracks.xy[start:stop, 1] = np.nan
    bouts = mf.predict(eager(study), mf.write_dataset(tmp_path, [one]), **QUIET)
    assert spans(bouts) == [(300, 1000), (1600, 2300)]


def test_animals_that_never_meet_are_unknown_and_not_zero(study, tmp_path):
    apart = recording(11)
    apart.tracks.xy[:900, 0] = apart.tracks.xy[800:, 1] = np.nan
    videos = mf.write_dataset(tmp_path, [apart, recording(12)])
    with pytest.warns(mf.DataWarning, match="never there together.*in video 11"):
        first, second = read_provenance(mf.predict(study / "run", videos, **QUIET)).videos
    assert (first.behaviors, first.n_bouts) == ([], 0)
    assert second.behaviors == [(1, 2, "chase"), (2, 1, "chase")]


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 12)), min_size=1, max_size=8))
def test_presence_equals_a_rule_applied_frame_by_frame(stretches):
    seen = np.concatenate([[False] * gap + [True] * length for gap, length in stretches])
    xy = np.where(seen[:, None, None, None], np.ones((1, 1, 1, 2), np.float32), np.nan)
    (found,) = presence(Tracks(xy, (1,), ("nose",)), Clock(2)).values()  # a frame is no stray
    points = np.flatnonzero(seen)
    for frame in range(len(seen)):
        before, after = points[points <= frame], points[points >= frame]
        there = len(before) and after[0] - before[-1] - 1 <= 30
        assert any(start <= frame < stop for start, stop in found) == bool(there)


def test_an_object_is_there_though_it_is_marked_once_and_a_sleeper_may_be_away():
    xy = np.full((600, 4, 2, 2), np.nan, np.float32)
    xy[:, 0], xy[0, 1, 0] = np.arange(600)[:, None, None], 5
    xy[:100, 2] = xy[500:, 2] = xy[300, 3, 0] = 9
    found = presence(Tracks(xy, (1, 2, 3, 4), ("nose", "tail")), Clock(10))
    assert found == {1: [(0, 600)], 2: [(0, 600)], 3: [(0, 100), (500, 600)], 4: []}


@pytest.mark.parametrize("name", ["run", "folded"])
def test_an_unlearnt_action_has_a_reason_and_no_bouts(study, name):
    run = mf.load_run(study / name)
    with pytest.warns(mf.DataWarning, match=r"failed to learn.*noise \(.*held-out F1"):
        bouts = mf.predict(run, study, **QUIET)
    provenance = read_provenance(bouts)
    assert set(bouts.action) == set(provenance.thresholds) == {"chase"}
    assert list(provenance.unlearnt) == ["noise"]
    assert {b[2] for one in provenance.videos for b in one.behaviors} == {"chase"}
    assert all("failed to learn noise" in text for text in (repr(run), provenance.methods))

    run.learnt.tuning.pooled["noise"].offset = 99  # it would win every frame
    run.learnt.overlapping = []
    pd.testing.assert_frame_equal(mf.predict(run, study, **QUIET), bouts)


def test_an_unlearnt_action_counts_against_the_score(study):
    scores = mf.load_run(study / "folded").scores
    f1 = scores.table.set_index("action")["f1"]
    assert (f1["noise"], scores.mean_f1) == (0, f1["chase"] / 2)
    assert (
        mf.score(study, study / "folded/out_of_fold.csv", split="train").mean_f1 == scores.mean_f1
    )


def test_a_model_that_learnt_nothing_says_nothing(study, tmp_path):
    with pytest.warns(mf.DataWarning, match="failed to learn.*chase"):
        run = mf.train(study, tmp_path / "run", steps=1, folds=2, **SMALL | {"lr": 1e-6})
    bouts = mf.predict(run, study, tmp_path / "bouts.csv", **QUIET)
    assert (len(bouts), run.scores.mean_f1) == (0, 0)
    assert [one.behaviors for one in read_provenance(tmp_path / "bouts.csv").videos] == [[], []]


@given(st.floats(0.002, 0.9))
def test_chance_is_unlearnt_however_common_the_action_and_for_one_lab_alone(share):
    rng, tally = np.random.default_rng(0), Tally()
    truth = rng.random(30_000) < share
    for lab, signal in {"sharp": 4, "blind": 0}.items():
        logits = rng.normal(signal * (truth - 1.0), 1)
        tally.add(lab, "a", evidence(1 / (1 + np.exp(-logits)), 0 * logits), truth.astype("int8"))
    tuning = fit_tuning(tally, ["a"], hz=1)
    assert list(tuning.unlearnt("blind")) == ["a"]
    assert not tuning.labs["sharp"]["a"].unlearnt


def contents(path):
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))
    return path.read_bytes()


def test_runs_and_side_files_keep_no_column_of_the_training_videos(study, tmp_path):
    mf.pretrain(study, tmp_path / "pretrained", steps=1, **SMALL)
    videos = mf.write_dataset(tmp_path / "data", [recording(21)])
    mf.predict(study / "folded", videos, tmp_path / "bouts.csv", **QUIET)
    folders = study / "run", study / "folded", tmp_path
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert {"checkpoint.pth", "out_of_fold.csv", "bouts.run.json"} <= {path.name for path in files}
    assert b"SECRET" in contents(study / "train.csv")
    assert not [path for path in files if b"secret" in contents(path).lower()]


def test_the_provenance_says_which_videos_were_met_and_how(study):
    run, videos = mf.load_run(study / "folded"), mf.load_dataset(study, "train")
    kept = read_provenance(study / "folded/out_of_fold.csv")
    assert kept.counted == {video.video_id: video.identity for video in videos}
    assert [(one.out_of_fold, one.trained_on) for one in kept.videos] == [(True, False)] * 6
    counts = mf.read_bouts(study / "folded/out_of_fold.csv").video_id.value_counts()
    assert {one.video_id: one.n_bouts for one in kept.videos} == counts.to_dict()
    assert sorted(fold.videos for fold in run.learnt.folds) == [[0, 1], [2, 3], [4, 5]]
    assert "known animals" not in repr(run) + kept.methods


def test_a_video_keeps_its_fold_with_fewer_points_and_its_animals_exchanged(study, tmp_path):
    one = recording(3)
    xy = one.tracks.xy[:, ::-1].copy()
    xy[np.random.default_rng(0).random(xy.shape[:3]) < 0.2] = np.nan
    other = replace(relabel(one, video_id=77), tracks=replace(one.tracks, xy=xy))
    videos = mf.write_dataset(tmp_path, [other])
    assert mf.predict(study / "folded", videos, **QUIET).out_of_fold.unique().tolist() == [True]
    assert mf.predict(study / "run", videos, **QUIET).trained_on.unique().tolist() == [True]


def test_prediction_reads_each_video_once_and_times_bouts_by_its_film(study, tmp_path, monkeypatch):
    one = recording(11, fps=30, dropped=0)
    one.tracks.xy[:600, 1] = np.nan
    times = (np.arange(1800) + 48 * (np.arange(1800) >= 100)) / 30  # 48 frames were dropped
    videos = mf.write_dataset(tmp_path, [replace(one, times=times)])
    read, points = [], Video.points
    monkeypatch.setattr(Video, "points", lambda video: read.append(video.video_id) or points(video))
    bouts = mf.predict(eager(study), videos, **QUIET)
    assert (read, {*bouts.start_s}, {*bouts.stop_s}) == ([11], {21.6}, {61.6})


def test_a_submission_leaves_no_side_file_of_earlier_bouts(study, tmp_path):
    mf.predict(study / "run", study, tmp_path / "b.csv", **QUIET)
    assert (tmp_path / "b.run.json").exists()
    mf.predict(study / "run", study, tmp_path / "b.csv", kaggle=True, **QUIET)
    assert [path.name for path in tmp_path.iterdir()] == ["b.csv"]


def pose_file(path, parts=PARTS, animals=("a", "b")):
    "A DeepLabCut table of simulated mice, in which a fifth of the points are unsure and wrong."
    xy, rng = np.nan_to_num(recording(11, fps=30, dropped=0).tracks.xy), np.random.default_rng(0)
    unsure = rng.random(xy.shape[:3]) < 0.2
    xy[unsure] = rng.uniform(0, 500, (unsure.sum(), 2))
    values = np.concatenate([xy, np.where(unsure, 0.4, 0.9)[..., None]], -1).reshape(len(xy), -1)
    levels = [["DLC"], animals, parts, ["x", "y", "likelihood"]]
    names = ["scorer", "individuals", "bodyparts", "coords"]
    pd.DataFrame(values, columns=pd.MultiIndex.from_product(levels, names=names)).to_csv(path)
    return path


def test_a_runs_import_settings_hold_by_both_routes(study, tmp_path):
    run = mf.load_run(study / "run")
    run.learnt.behaviors, run.learnt.casts = [(1, 2, "chase")], [["b", "a"]]
    file = pose_file(tmp_path / "cage.csv", ["tip", *PARTS[1:]])
    columns = ["agent_name", "target_name", *BOUT_COLUMNS[3:], "confidence"]
    direct = mf.predict(run, file, fps=30, **QUIET)
    assert {*direct.agent_name} == {"b"}
    for cut in (0, 0.3, 0.55):
        videos = mf.import_files(file, tmp_path / str(cut), fps=30, min_confidence=cut).dataset
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            pd.testing.assert_frame_equal(
                mf.predict(run, videos, **QUIET)[columns], direct[columns]
            )
        assert not [one for one in said if "confidence" in str(one.message)]
    assert spans(mf.predict(run, file, fps=30, min_confidence=0, **QUIET)) != spans(direct)
    harder = mf.import_files(file, tmp_path / "harder", fps=30, min_confidence=0.8).dataset
    with pytest.warns(mf.DataWarning, match=r"higher --min-confidence than the model's 0\.55"):
        mf.predict(run, harder, **QUIET)


def test_predict_takes_the_flags_that_it_advises_and_records_them(study, tmp_path, cli):
    pose_file(tmp_path / "cage.csv", ["p", "q", "r", "tip"])
    Path("facts.csv").write_text("video_name,genotype\ncage,SECRET\n")
    shutil.copytree(study / "run", "run")
    cli("predict run cage.csv", error="--fps")
    cli("predict run cage.csv --fps 30", error="--rename-parts")
    renames = {"p": "nose", "q": "ear_left", "r": "ear_right", "tip": "tail_base"}
    flag = ",".join(f"{old}={new}" for old, new in renames.items())
    cli(f"predict run cage.csv --fps 30 --facts facts.csv --rename-parts {flag}")
    assert len(mf.read_bouts("bouts.csv"))
    importing = read_provenance("bouts.csv").importing
    assert (importing["fps"], importing["min_confidence"]) == (30, 0.55)
    assert importing["rename_parts"] == renames
    assert not any(word in Path("bouts.run.json").read_text() for word in ("SECRET", "facts.csv"))


def sides(rows, **config):
    "The held-out videos of each fold, and what is said of their animals."
    labels = [labelled(k, **row) for k, row in enumerate(rows)]
    splits = divide(labels, mf.TrainConfig(actions=["common"], **config), range(len(rows)))
    held = sorted([one.video.video_id for one in held] for _, held in splits)
    return held, known_animals(labels, splits)


@pytest.mark.parametrize("column", ["mouse1_id", "mouse2_id", "animal", "Ear tag", "mouse1_name"])
def test_one_animals_videos_stay_together_unasked(column):
    rows = [{column: f"F{4711 + k % 3}"} for k in range(6)]
    assert sides(rows, folds=3) == ([[0, 3], [1, 4], [2, 5]], "")
    assert sides(rows)[0][0] in ([0, 3], [1, 4], [2, 5])
    held, said = sides(rows, folds=4)
    assert (len(held), said.partition(":")[0]) == (4, "This is a score on known animals")


def test_a_stimulus_animal_or_a_slot_number_does_not_link_everything():
    held, said = sides([{"mouse1_id": 10 + k % 3, "mouse2_id": 99} for k in range(6)], folds=3)
    assert held == [[0, 3], [1, 4], [2, 5]]
    assert "is a score on known animals" in said
    for row in ({"mouse1_id": 1, "mouse2_id": 2}, {"mouse1_name": "resident"}, {}):
        held, said = sides([row] * 6, folds=3)
        assert [len(own) for own in held] == [2, 2, 2]
        assert "may be a score on known animals" in said


def test_the_animal_with_most_videos_is_the_one_trained_on():
    assert sides([{"mouse1_id": 7}] * 5 + [{"mouse1_id": 8}]) == ([[5]], "")


def test_the_mabe_table_keeps_animals_apart_but_in_the_lab_that_has_one(shared):
    rows = pd.read_csv(shared / "data/mabe/train.csv").to_dict("records")
    bouts = {Behavior(1, 2, "a"): [(0, 5)]}
    labels = [VideoLabels(Video.from_row(row, Path(), "a"), ((0, 9),), bouts) for row in rows]
    splits = divide(labels, mf.TrainConfig(actions=["a"], folds=5), range(len(rows)))
    folds = {one.video.video_id: k for k, (_, held) in enumerate(splits) for one in held}
    table = pd.DataFrame(rows).assign(fold=lambda t: t.video_id.map(folds))
    spread = table.groupby(["lab_id", "mouse1_id"]).fold.nunique()
    assert {lab for lab, _ in spread.index[spread > 1]} == {"DeliriousFly"}
    assert table.groupby("lab_id").fold.nunique().min() > 1


def test_a_score_on_known_animals_says_so_everywhere(tmp_path):
    videos = mf.write_dataset(tmp_path, [recording(k, seconds=30, mouse1_id=7) for k in (1, 2)])
    run = mf.train(videos, tmp_path / "run", folds=2, steps=1, **SMALL)
    methods = read_provenance(tmp_path / "run/out_of_fold.csv").methods
    for text in (repr(run), " ".join(run.scores.notes), methods):
        assert "This is a score on known animals" in text


def test_every_action_that_can_be_spared_is_tuned():
    def having(k, action):
        one = labelled(k)
        return replace(one, bouts={Behavior(1, 2, action): [(0, 5)]})

    labels = [having(k, action) for k, action in enumerate("aabbcc")]
    _, held = hold_out(labels, list("abc"), 1 / 6, range(6))
    assert sorted(one.video.video_id // 2 for one in held) == [0, 1, 2]


def test_thresholds_are_tuned_on_videos_that_the_first_run_never_trained_on(study, tmp_path):
    first, how = mf.load_run(study / "run"), {"steps": 1, **QUIET}
    renumbered = [
        relabel(recording(k), video_id=50 - k) for k in (*first.learnt.trained_videos, 20)
    ]
    videos = mf.write_dataset(tmp_path / "data", renumbered)
    second = mf.train(videos, tmp_path / "a", init=first, **how)
    assert (second.learnt.held_out_videos, second.learnt.tuned_on_seen) == ([30], False)
    assert mf.train(videos, tmp_path / "b", init=second, **how).learnt.held_out_videos == [30]
    with pytest.warns(mf.DataWarning, match="trained on every video that could be held out"):
        assert "earlier model" in repr(mf.train(videos[:-1], tmp_path / "c", init=first, **how))

    folded = mf.load_run(study / "folded")
    run = mf.train(study, tmp_path / "d", init=folded, model={"members": 1}, **how)
    assert run.learnt.held_out_videos == folded.learnt.folds[0].videos


def test_runs_of_version_1_know_their_videos_and_pass_that_on(tmp_path):
    data = RELEASED / "data"
    second = mf.train(data, tmp_path / "a", split="test", init=RELEASED / "run", steps=1, **QUIET)
    for run, flags in [
        (RELEASED / "run", (True, False)),
        (RELEASED / "folded_run", (False, True)),
        (second, (True, False)),
    ]:
        found = read_provenance(mf.predict(run, data, split="train", **QUIET)).videos
        assert [(one.trained_on, one.out_of_fold) for one in found] == [flags] * 3
    (new,) = read_provenance(mf.predict(RELEASED / "folded_run", data, **QUIET)).videos
    assert (new.trained_on, new.out_of_fold) == (False, False)


@pytest.mark.parametrize("name", ["run", "folded_run"])
def test_a_run_of_version_1_gives_up_an_action_that_scored_0(tmp_path, name):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    content = json.loads((folder / "run.json").read_text())
    learnt = content["learnt"]
    learnt["held_out_f1"] = dict.fromkeys(learnt["held_out_f1"], 0)
    learnt["counts"] = [row | {"tp": 0} for row in learnt["counts"]]
    (folder / "run.json").write_text(json.dumps(content))
    bouts = mf.predict(folder, RELEASED / "data", **QUIET)
    assert (len(bouts), read_provenance(bouts).unlearnt) == (
        0,
        {"chase": "its held-out F1 is 0.00"},
    )


def test_a_checkpoint_of_version_1_resumes_on_the_videos_that_it_held_out(tmp_path):
    data, run = (shutil.copytree(RELEASED / name, tmp_path / name) for name in ("data", "run"))
    pd.read_csv(data / "train.csv").assign(mouse1_id=[7, 7, 8]).to_csv(
        data / "train.csv", index=False
    )
    before = mf.load_run(run)
    after = mf.train(data, run, before.config, resume=True, **QUIET)
    assert after.learnt.held_out_videos == before.learnt.held_out_videos == [1]
    assert "This is a score on known animals" in repr(after)
    torch.testing.assert_close(*(own.networks[0].cpu().state_dict() for own in (before, after)))
