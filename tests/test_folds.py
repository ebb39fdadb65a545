"""Folds, tuning, pretraining and starting from another run."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mabe_rows import recording_like
from test_behavior import CHASES, PARTS, SMALL, recording, relabel, windows_of

import mouse_feats as mf
from mouse_feats.behavior.bout_tuning import tune
from mouse_feats.behavior.folds import cross_folds, group_videos
from mouse_feats.behavior.inference import sweep
from mouse_feats.behavior.labels import VideoLabels
from mouse_feats.behavior.tuning import Tally, context, fit_tuning
from mouse_feats.cli import main
from mouse_feats.data.bouts import BOUT_COLUMNS, Behavior
from mouse_feats.data.video import Video
from mouse_feats.review.study import load_study

FOLDS = SMALL | {"folds": 3, "steps": 60}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    mf.write_dataset(root, [relabel(recording(k), dose=k % 2) for k in range(1, 7)])
    mf.write_dataset(root, map(recording, range(11, 14)), "test")
    mf.train(root, root / "run", **FOLDS)
    return root


def weights(run):
    return [network.state_dict() for network in run.networks]


def test_predict_gives_the_kept_out_of_fold_bouts_under_any_id(study, tmp_path):
    kept = mf.read_bouts(study / "run/out_of_fold.csv")
    assert kept.out_of_fold.all()
    assert not kept.trained_on.any()
    scores = mf.score(study, kept, split="train")
    assert scores.mean_f1 == mf.load_run(study / "run").scores.mean_f1 > 0.6
    assert len(scores.out_of_fold) == 6

    mixed = [relabel(recording(2), video_id=99), relabel(recording(11), video_id=2)]
    bouts = mf.predict(study / "run", mf.write_dataset(tmp_path, mixed), progress=False)
    assert dict(zip(bouts.video_id, bouts.out_of_fold, strict=True)) == {99: True, 2: False}
    columns = [*BOUT_COLUMNS[1:], "confidence"]
    found, wanted = bouts[bouts.video_id == 99], kept[kept.video_id == 2]
    assert found[columns].to_numpy().tolist() == wanted[columns].to_numpy().tolist()


def test_new_videos_get_every_network(study):
    def said(run):
        return mf.predict(run, study, progress=False).confidence.tolist()

    for k in range(3):
        run = mf.load_run(study / "run")
        run.networks[k].members[0].head.bias.data += 1
        assert said(run) != said(study / "run")


def test_a_folds_labels_reach_neither_its_network_nor_the_tally_it_is_tuned_on(study, tmp_path):
    first = mf.load_run(study / "run")
    held = first.learnt.folds[0].videos

    def reversed_roles(one):  # as much of each action, so the folds stay as they are
        bouts = one.bouts.assign(agent_id=one.bouts.target_id, target_id=one.bouts.agent_id)
        return replace(one, bouts=bouts)

    made = [reversed_roles(recording(k)) if k in held else recording(k) for k in range(1, 7)]
    second = mf.train(mf.write_dataset(tmp_path, made), tmp_path / "run", **FOLDS)
    assert second.learnt.folds[0].videos == held
    torch.testing.assert_close(
        weights(first)[0], weights(second)[0], rtol=0, atol=0, check_device=False
    )
    # Its own tally says that the network is always wrong, which would turn the slope over.
    assert second.learnt.folds[0].tuning.pooled["chase"].slope > 0
    counts = second.scores.counts.query("video_id in @held")
    assert counts.tp.sum() < 0.6 * (counts.tp + counts.fp).sum()


def test_each_fold_is_tuned_on_the_others_alone(study, tmp_path, monkeypatch):
    fitted = []

    def spy(*given):
        tuning, tally = tune(*given)
        fitted.append((tuning, tally.of("chase")["A"][1].sum()))
        return tuning, tally

    monkeypatch.setattr("mouse_feats.behavior.train.tune", spy)
    run = mf.train(study, shutil.copytree(study / "run", tmp_path / "run"), resume=True, **FOLDS)
    videos = mf.load_dataset(study, "train")
    bouts = videos.bouts().eval("frames = stop_frame - start_frame")
    for fold in run.learnt.folds:
        others = bouts.query("video_id not in @fold.videos")
        (samples,) = {count for tuning, count in fitted if tuning == fold.tuning}
        assert samples == pytest.approx(others.frames.sum() * 15 / videos[0].fps, abs=len(others))


def test_shuffled_labels_score_about_what_always_saying_yes_does(tmp_path):
    made = [
        replace(recording(k), bouts=recording(k + 20).bouts.assign(video_id=k)) for k in range(6)
    ]
    videos = mf.write_dataset(tmp_path, made)
    true = videos.bouts().eval("stop_frame - start_frame").sum()
    always = 2 * true / (true + 2 * sum(video.n_frames for video in videos))
    assert mf.train(videos, tmp_path / "run", **FOLDS).scores.mean_f1 < always + 0.04


def test_an_interrupted_run_of_folds_resumes_exactly(study, tmp_path):
    run = shutil.copytree(study / "run", tmp_path / "run")
    (run / "run.json").unlink()
    shutil.rmtree(run / "fold_3")
    with pytest.raises(mf.DataError, match="interrupted run"):
        mf.train(study, run, resume=True, **FOLDS | {"folds": 1})
    mf.train(study, run, resume=True, **FOLDS)
    assert (run / "run.json").read_text() == (study / "run/run.json").read_text()

    mf.train(study, run, overwrite=True, steps=1, **SMALL)
    assert not [*run.glob("fold_*"), *run.glob("*.csv")]


def test_the_report_takes_its_methods_and_bias_from_the_run(study, tmp_path):
    unlabelled = [replace(relabel(recording(k), dose=k % 2), bouts=None) for k in range(11, 15)]
    shutil.copytree(study, tmp_path / "data")  # the run keeps no dose, so its videos must be there
    videos = mf.write_dataset(tmp_path / "data", unlabelled, "new")
    mf.predict(study / "run", videos, tmp_path / "bouts.csv", progress=False)
    made = mf.report(
        videos, tmp_path / "bouts.csv", tmp_path / "r.html", compare="dose", progress=False
    )
    scores = mf.load_run(study / "run").scores
    assert "3 folds" in made.methods
    assert f"{scores.mean_f1:.3f}" in made.methods
    dosed = scores.counts.query("video_id % 2 == 1")
    bias = dosed.predicted_seconds.sum() / dosed.true_seconds.sum() - 1
    assert made.tables["groups"]["bias"].iloc[0] == pytest.approx(bias, abs=1e-3)


def labelled(k, seconds=1, **row):
    row |= {"lab_id": "A", "video_id": k, "frames_per_second": 1, "body_parts_tracked": ["a"]}
    bouts = {
        Behavior(1, 2, "common"): [(0, 9)],
        Behavior(1, 2, "rare"): [(0, seconds)] * bool(seconds),
    }
    return VideoLabels(Video.from_row(row, Path(), "a"), ((0, 9),), bouts)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=2, max_size=12))
def test_no_animal_is_on_both_sides_of_a_fold(pairs):
    labels = [labelled(k, mouse1_id=a, mouse2_id=float(b)) for k, (a, b) in enumerate(pairs)]
    labels.append(labelled(99, mouse1_id=98, mouse2_id=99))
    groups = group_videos(labels, [str(k) for k in range(len(labels))], "animal")
    splits = cross_folds(labels, ["common"], 2, groups)
    assert sorted(one.video.video_id for _, held in splits for one in held) == [
        *range(len(pairs)),
        99,
    ]
    for sides in splits:
        first, second = ({o.video.row[f"mouse{m}_id"] for o in s for m in (1, 2)} for s in sides)
        assert not first & second


@given(st.permutations(range(12)), st.permutations(range(12)))
def test_every_fold_has_the_rare_action_and_each_stratum(rare, treated):
    labels = [labelled(k, int(rare[k] < 3), drug=treated[k] < 3) for k in range(12)]
    for _, held in cross_folds(labels, ["common", "rare"], 3, range(12), "drug"):
        assert sum(one.video.row["drug"] for one in held) == 1
        assert sum(len(one.bouts[Behavior(1, 2, "rare")]) for one in held) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--folds 7", "7 folds need 7 separate videos"),
        ("--folds 0", "folds: Input should be greater"),
        ("--folds 2 --group-by doze", "Did you mean 'dose'"),
        ("--folds 2 --stratify-by doze", "Did you mean 'dose'"),
        ("--folds 3 --group-by dose", "there are 2"),
        ("--group-by lab_id", "linked through their lab_id"),
        ("--init nowhere", "holds no finished run"),
        ("--folds 2 --init RUN", "no fold would be new"),
    ],
)
def test_impossible_folds_are_refused_before_anything_is_written(
    study, tmp_path, capsys, flags, message
):
    words = [str(study / "run") if word == "RUN" else word for word in flags.split()]
    assert main(["train", str(study), "--out", str(tmp_path / "run"), *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@given(st.floats(0.3, 2), st.floats(-3, 1), st.floats(0, 1))
def test_tuning_recovers_the_truth_and_nearly_the_best_f1(slope, offset, weight):
    rng = np.random.default_rng(0)
    seen = np.stack([rng.normal(-2, 2, 60_000), rng.uniform(-2, 2, 60_000)]).astype("float32")
    p = 1 / (1 + np.exp(-(slope * seen[0] + weight * seen[1] + offset)))
    truth, tally = rng.random(len(p)) < p, Tally()
    tally.add("A", "a", seen, truth.astype("int8"))
    rule = fit_tuning(tally, ["a"], hz=1).pooled["a"]
    assert np.abs(rule.probabilities(seen) - p).mean() < 0.01
    ranked = truth[np.argsort(-p)].cumsum()
    best = (2 * ranked / (np.arange(len(p)) + 1 + ranked[-1])).max()
    said = rule.probabilities(seen) >= rule.threshold
    assert 2 * (said & truth).sum() / (said.sum() + truth.sum()) > best - 0.015


@given(st.lists(st.floats(0.01, 0.99), min_size=1, max_size=30), st.integers(1, 9))
def test_context_is_two_rolling_means(p, half):
    around = pd.Series(p)
    for _ in range(2):
        around = around.rolling(2 * half + 1, center=True, min_periods=1).mean()
    found = context(np.float32(p), 2 * half)
    np.testing.assert_allclose(found, np.log(10 * around + 0.1), atol=1e-5)


def test_long_gaps_leave_no_seams(tmp_path):
    one = recording(1, seconds=30)
    one.tracks.xy[100:400, 0, :2] = np.nan
    videos = mf.write_dataset(tmp_path, [one])
    config = mf.TrainConfig(actions=["a"], model={"depth": 1}, features_config={"bodyparts": PARTS})
    windows = windows_of(videos, config)
    network = config.new_network(windows.lookup.vocabularies).eval()
    query = lambda batch: network(batch).sigmoid().mean(0), network, config, windows
    short, long = (sweep(*query, videos[0], (1, 2), piece) for piece in (20, 2048))
    np.testing.assert_allclose(short, long, atol=1e-4)


def test_pretraining_reads_no_label_and_cannot_predict(study, tmp_path):
    bare = [replace(relabel(recording(k), behaviors_labeled=None), bouts=None) for k in range(1, 7)]
    with_labels, without = (
        mf.pretrain(videos, tmp_path / name, steps=3, **SMALL)
        for name, videos in {"a": study, "b": mf.write_dataset(tmp_path / "bare", bare)}.items()
    )
    torch.testing.assert_close(weights(with_labels), weights(without), rtol=0, atol=0)
    with pytest.raises(mf.DataError, match="train --init"):
        mf.predict(tmp_path / "a", study)
    run = mf.train(study, tmp_path / "c", init=tmp_path / "a", folds=2, steps=2, progress=False)
    assert run.config.model.width == 24
    with pytest.raises(mf.DataError, match=r"model\.width of 24, not 8"):
        mf.train(study, tmp_path / "d", init=tmp_path / "a", model={"width": 8})


def test_a_size_that_was_given_counts_even_if_it_is_the_default(study, tmp_path):
    (toml := tmp_path / "wide.toml").write_text("[model]\nwidth = 64\n")
    wide, changed = {"model": {"width": 64}}, mf.TrainConfig()
    changed.model.width = 64
    for way in (wide, *({"config": c} for c in (wide, toml, mf.TrainConfig(**wide), changed))):
        with pytest.raises(mf.DataError, match=r"model\.width of 24, not 64"):
            mf.train(study, tmp_path / "a", init=study / "run", **way)
    toml.write_text("steps = 1\n[model]\ndepth = 5\nmembers = 1\n")
    run = mf.train(study, tmp_path / "a", toml, split="test", init=study / "run", progress=False)
    assert (run.config.model.width, run.config.model.depth) == (24, 5)
    assert run.config == mf.load_run(tmp_path / "a").config


def test_another_labs_run_is_a_head_start(study, tmp_path):
    lab = {"lab_id": "B", "fps": 12, "bodyparts": ["tail_base", "neck", "nose", "ear_left"]}
    actions = [*CHASES, "mouse1,self,rear"]
    mf.write_dataset(tmp_path, [recording(k, actions, **lab) for k in range(21, 25)])
    mf.write_dataset(tmp_path, [recording(k, actions, **lab) for k in range(25, 28)], "test")

    def f1(name, **start):
        run = mf.train(tmp_path, tmp_path / name, **SMALL | {"steps": 3, "lr": 1e-3}, **start)
        bouts = mf.predict(run, tmp_path, progress=False)
        return mf.score(tmp_path, bouts, actions=["chase"]).mean_f1

    assert f1("a", init=study / "run") > max(0.55, f1("b") + 0.2)

    foreign = [recording(k, bodyparts=["neck", "nose"], seconds=30) for k in (1, 2)]
    with pytest.raises(mf.DataError, match="at least two the same names"):
        mf.train(mf.write_dataset(tmp_path / "f", foreign), tmp_path / "c", init=study / "run")


def test_what_the_first_run_was_trained_on_stays_marked(study, tmp_path):
    run = mf.train(study, tmp_path, split="test", init=study / "run", steps=1, progress=False)
    assert mf.predict(run, study, split="train", progress=False).trained_on.all()


def test_a_video_is_recognised_with_other_body_parts(study, tmp_path):
    fewer = {"features_config": {"bodyparts": PARTS[:3]}, "steps": 1, "progress": False}
    with pytest.raises(mf.DataError, match="no fold would be new"):
        mf.train(study, tmp_path / "a", init=study / "run", folds=2, **fewer)
    run = mf.train(study, tmp_path / "b", split="test", init=study / "run", **fewer)
    bouts = mf.predict(run, study, split="train", progress=False)
    assert len(bouts)
    assert bouts.trained_on.all()


def test_a_video_that_was_never_predicted_is_not_a_zero(study, tmp_path):
    grown = mf.write_dataset(tmp_path, map(recording, range(1, 8)))
    for run in (None, study / "run"):
        with pytest.warns(mf.DataWarning, match="not run on them: videos 7"):
            found = load_study(grown, study / "run/out_of_fold.csv", run=run)
        assert [trial.video.video_id for trial in found.trials] == [1, 2, 3, 4, 5, 6]
        assert found.scores.mean_f1 == mf.load_run(study / "run").scores.mean_f1
        assert "3 folds" in found.joined.provenance.methods


def test_a_lab_that_a_fold_never_saw_is_the_unknown_lab(tmp_path):
    made = [recording(k, seconds=30, lab_id="AB"[k % 2]) for k in range(1, 5)]
    videos = mf.write_dataset(tmp_path, made)
    run = mf.train(videos, tmp_path / "run", folds=2, group_by="lab_id", steps=10, **SMALL)
    for network, fold in zip(run.networks, run.learnt.folds, strict=True):
        rows = network.members[0].codes["lab_id"].weight
        held = run.vocabularies.code("lab_id", videos.video(fold.videos[0]).lab_id)
        assert rows[0].any()
        assert rows[held].equal(rows[0])
        assert not rows[3 - held].equal(rows[0])


def test_a_stray_space_does_not_make_another_cage(tmp_path):
    cages = enumerate(["c1", "c1 ", "c2", " c2"])
    videos = mf.write_dataset(tmp_path, [recording(k, seconds=5, cage=c) for k, c in cages])
    labels = [VideoLabels(video, video.scored, {}) for video in videos]
    assert group_videos(labels, list("abcd"), "cage") == [0, 0, 1, 1]


def test_pretraining_over_a_run_leaves_none_of_its_bouts(study, tmp_path):
    run = shutil.copytree(study / "run", tmp_path / "run")
    mf.pretrain(study, run, overwrite=True, steps=1, **SMALL)
    assert not [*run.glob("out_of_fold*")]


@pytest.mark.slow
def test_a_corpus_simulated_on_the_real_mabe_rows_gives_a_submission(shared, tmp_path, capsys):
    table = pd.read_csv(shared / "data/mabe/train.csv")

    def simulated(row, seed):
        one = recording_like(row, seed=seed, seconds=8)
        return replace(one, row=row | {"cnt_frames": len(one.tracks.xy)})

    kinds = table.drop_duplicates(["lab_id", "body_parts_tracked", "frames_per_second"])
    for split, rows, seed in (("train", table, 0), ("test", kinds, 10_000)):
        made = (simulated(row, k) for k, row in enumerate(rows.to_dict("records"), seed))
        mf.write_dataset(tmp_path / "data", made, split)
    (tmp_path / "quick.toml").write_text(
        "steps = 300\nvalidate_every = 0\n[model]\nmembers = 1\ndepth = 3\n"
        "[features_config]\nframes_in_window = 46\nwindow_len_seconds = 3\n"
    )
    data, run, bouts, config = (str(tmp_path / n) for n in ("data", "run", "s.csv", "quick.toml"))
    assert main(["train", data, "--out", run, "--config", config]) == 0
    assert main(["predict", run, data, "--kaggle", "--out", bouts]) == 0
    capsys.readouterr()
    assert main(["score", data, bouts, "--kaggle", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_f1"] > 0.1
    sample = pd.read_csv(shared / "data/mabe/sample_submission.csv")
    assert list(pd.read_csv(bouts)) == list(sample)
    assert len(mf.load_run(run).learnt.tuning.labs) > table.lab_id.nunique() / 2
