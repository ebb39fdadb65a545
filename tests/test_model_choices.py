"""What the model takes from its labels, and what it must survive. All the mice are simulated."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from released.samples import NETWORK
from scipy.spatial.distance import pdist

import mouse_feats as mf
from mouse_feats.behavior.bout_tuning import _outcome
from mouse_feats.behavior.choices import choose_settings, time_scales
from mouse_feats.behavior.config import DamageConfig, inherit_settings
from mouse_feats.behavior.damage import damaged
from mouse_feats.behavior.decoding import BoutRules, Cut, decode
from mouse_feats.behavior.labels import VideoLabels
from mouse_feats.bench.train import with_parts
from mouse_feats.data.bouts import Behavior
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.video import Video
from mouse_feats.lookup.features import pair_features
from mouse_feats.lookup.layout import FeatureSet, Layout
from mouse_feats.review.run_record import Rule

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
QUIET = {"progress": False}
SMALL = {"model": {"width": 24, "depth": 3, "members": 1}, "lr": 0.02, **QUIET}
SMALL["features_config"] = {"frames_in_window": 46, "window_len_seconds": 3}


def labelled(lengths, fps=30, scored=None):
    """Bouts and gaps of these `lengths` in frames, by turns, after a first gap."""
    edges = np.cumsum([5, *lengths]).tolist()
    video = Video.from_row({"lab_id": "A", "video_id": 1, "frames_per_second": fps}, Path(), "a")
    bouts = {Behavior(1, 2, "a"): list(zip(edges[::2], edges[1::2], strict=False))}
    return [VideoLabels(video, scored or ((0, edges[-1] + 5),), bouts)]


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30))
def test_whole_bouts_have_their_ordinary_median(lengths):
    median = time_scales(labelled(lengths), ["a"])["a"].median
    assert median == np.quantile(lengths[::2], 0.5, method="inverted_cdf") / 30


def test_a_bout_that_is_cut_counts_as_at_least_so_long():
    # Bouts of 10, 60 and 60 frames, of which the last two are seen for 4 and for 30.
    labels = labelled([10, 5, 60, 5, 60], scored=((0, 24), (82, 115)))
    assert time_scales(labels, ["a"])["a"].median == pytest.approx(10 / 30)
    labels = labelled([10, 5, 60, 5, 60], scored=((0, 40), (82, 115)))
    # Now fewer than half are seen to end: one does, in 10 + 20 + 30 frames of bout.
    assert time_scales(labels, ["a"])["a"].median == pytest.approx(np.log(2) * 60 / 30)


@pytest.mark.parametrize("scored", [6, 15, 30])
def test_stretches_far_shorter_than_the_bouts_do_not_shorten_them(scored):
    lengths = np.random.default_rng(0).integers(60, 121, 2000)
    clips = tuple((k, k + scored) for k in range(0, lengths.sum(), 100))
    assert 1.5 < time_scales(labelled(lengths, scored=clips), ["a"])["a"].median < 4


def test_one_odd_bout_does_not_set_the_rate():
    labels = labelled([90] * 30)
    labels[0].bouts[Behavior(1, 2, "b")] = [(10, 13)]
    assert choose_settings(mf.TrainConfig(actions=["a", "b"]), labels).features_config.hz == 15


def test_labels_choose_what_pretraining_left_at_its_default():
    start = inherit_settings(mf.TrainConfig(actions=["a"]), mf.TrainConfig(), "pretrained")
    assert choose_settings(start, labelled([4] * 9)).features_config.hz == pytest.approx(30)


def test_only_a_learnt_minimum_spares_the_bouts_that_are_cut():
    p = np.float32([1, 0, 1, 0, 1, np.nan, 1, 0, 1])
    learnt = Cut.of(Rule(min_seconds=2))
    own = BoutRules.of(["a"], min_seconds=2).cut("a", learnt)
    found = [decode({Behavior(1, 2, "a"): p}, np.arange(10.0), {"a": c}) for c in (learnt, own)]
    assert [[bout[1] for bout in bouts] for bouts in found] == [[0, 4, 6, 8], []]


@pytest.mark.parametrize(
    ("frames", "fps", "hz"), [(90, 30, 15), (9, 25, 25), (4, 120, 30), (2, 20, 20), (1, 5, 15)]
)
def test_the_rate_follows_the_briefest_action_within_the_videos(frames, fps, hz):
    config = choose_settings(mf.TrainConfig(actions=["a"]), labelled([frames] * 9, fps))
    assert config.features_config.hz == pytest.approx(hz)


def test_more_labels_train_longer_and_a_users_settings_stand():
    few, many = (labelled([3000] * count) for count in (9, 999))
    small, large = (choose_settings(mf.TrainConfig(actions=["a"]), own) for own in (few, many))
    assert small.steps < large.steps
    assert small.weight_decay > large.weight_decay
    usual = mf.TrainConfig().model_dump() | {"actions": ["a"], "folds": 5}
    kept = mf.TrainConfig.resolve(mf.TrainConfig(**usual))
    assert choose_settings(kept, many) == kept
    assert choose_settings(mf.TrainConfig.resolve(mf.TrainConfig(actions=["a"])), many) == large


@given(st.integers(0, 999), st.integers(0, 4), st.integers(0, 4))
def test_tuning_counts_what_decoding_gives(seed, gap, least):
    p, truth = np.random.default_rng(seed).random((2, 40), np.float32)
    found = np.zeros(40, bool)
    bouts = decode({Behavior(1, 2, "a"): p}, np.arange(41.0), {"a": Cut(0.5, least, gap)})
    for _, start, stop, _ in bouts:
        found[start:stop] = True
    true = truth > 0.5
    wanted = [(found & true).sum(), (found != true).sum(), len(bouts)]
    assert _outcome(p >= 0.5, true.astype("int8"), gap, least)[:3].tolist() == wanted


def random_batch(parts, solo=False):
    draw = torch.Generator().manual_seed(parts)
    batch = {
        "agent": torch.ones(6),
        "target": torch.ones(6) * (2 - solo),
        "body_size": torch.ones(6),
    }
    for who, field in itertools.product(("agent", "target"), "xy"):
        batch[f"{who}_{field}"] = torch.rand(6, 20, parts, generator=draw)
        batch[f"{who}_{field}_mask"] = (torch.rand(6, 20, parts, generator=draw) < 0.1).float()
        batch[f"{who}_seen"] = torch.ones(6, parts, dtype=torch.bool)
    return batch


@given(st.integers(2, 30), st.sampled_from(["pair", "solo", "object"]))
def test_the_chosen_features_are_among_all_pairs_features_by_name(count, kind):
    parts, lengths = (
        [f"p{k}" for k in range(count)],
        pdist(np.random.default_rng(0).random((count, 2))),
    )
    whole = {tuple(range(count)): 1}
    layout = Layout.learn(
        parts, lengths, (whole, {"pair": whole, "solo": {}, "object": {(1,): 1}}[kind])
    )
    batch, found = random_batch(count), []
    for chosen in (FeatureSet(parts, 3, layout), FeatureSet(parts)):
        values, trust = pair_features(batch, chosen, 15, fade=3)
        found.append(dict(zip(chosen.names, (values * trust).unbind(1), strict=True)))
    few, every = found
    assert len(few) < 450 + 16 * count
    assert {name[0] for name in few.keys() - every.keys()} == {"travel", "aim", "lead"}
    for name in few.keys() & every.keys():
        assert torch.allclose(few[name], every[name], atol=1e-5), name


def test_an_object_among_animals_is_an_anchor():
    parts, lengths = [*"abcdefgh", "cup"], np.ones(36)
    layout = Layout.learn(parts, lengths, ({tuple(range(8)): 9}, {tuple(range(8)): 9, (8,): 1}))
    assert "cup" in layout.target[:2]
    assert "cup" not in layout.agent


def test_damage_is_seeded_and_one_animal_gets_it_in_both_roles():
    every, batch = (
        DamageConfig(**dict.fromkeys(DamageConfig.model_fields, 1)),
        random_batch(4, True),
    )
    first, again, other = (damaged(batch, every, 15, seed) for seed in (1, 1, 3))
    torch.testing.assert_close(first, again)
    assert not torch.equal(first["agent_x"], other["agent_x"])
    torch.testing.assert_close(first["agent_x"], first["target_x"])
    torch.testing.assert_close(batch, random_batch(4, True))


def test_a_misjudged_size_moves_no_point():
    only = DamageConfig(**dict.fromkeys(DamageConfig.model_fields, 0) | {"size": 1})
    spoilt = damaged(batch := random_batch(4), only, 15, 0)
    assert torch.equal(spoilt["agent_x"], batch["agent_x"])
    assert (spoilt["body_size"] != batch["body_size"]).all()


def test_a_fold_does_not_learn_its_overlaps_from_its_own_labels(tmp_path):
    how = {"seconds": 20, "fps": 10, "labeled": ["chase", "rear"], "rates": {"chase": 6, "rear": 6}}
    made = [simulate_recording(seed=k, video_id=k, **how) for k in range(4)]
    bouts = made[0].bouts.copy()
    chase = bouts.query("action == 'chase'").iloc[0]
    bouts.loc[len(bouts)] = chase.to_dict() | {"action": "rear", "target_id": "self"}
    videos = mf.write_dataset(tmp_path, [replace(made[0], bouts=bouts), *made[1:]])
    learnt = mf.train(videos, tmp_path / "run", folds=2, steps=1, **SMALL).learnt
    assert learnt.overlaps() == [("chase", "rear", False)]
    for k, fold in enumerate(learnt.folds, 1):
        assert learnt.overlaps(k) == ([] if 0 in fold.videos else learnt.overlaps())


def test_a_released_checkpoint_resumes_with_its_own_command(tmp_path):
    """Defaults have changed since, and the command names none of them."""
    old = Path(__file__).parent / "released/0.1.0"
    run = shutil.copytree(old / "run", tmp_path / "run", ignore=shutil.ignore_patterns("run.json"))
    how = {"steps": 60, "batch_size": 8, "lr": 0.02, "device": "cpu", **QUIET}
    resumed = mf.train(old / "data", run, NETWORK, resume=True, **how)
    torch.testing.assert_close(
        resumed.networks[0].state_dict(), mf.load_run(old / "run").networks[0].state_dict()
    )


@pytest.mark.parametrize("anchors", [{}, {"anchors": 3, "gates": 4}])
def test_a_released_run_is_a_head_start_with_its_features_or_the_new(tmp_path, anchors):
    old = Path(__file__).parent / "released/0.1.0"
    how = {"steps": 1, "lr": 1e-9, "model": {"members": 1, **anchors}, "init": old / "run", **QUIET}
    new, first = (
        mf.train(old / "data", tmp_path, **how).networks[0],
        mf.load_run(old / "run").networks[0],
    )
    ours = dict(zip(new.feature_names, new.members[0].enter.weight.T, strict=True))
    for name, row in zip(first.feature_names, first.members[0].enter.weight.T, strict=True):
        torch.testing.assert_close(ours.pop(name), row)
    assert len(ours) == (24 if anchors else 0)


@pytest.mark.slow
def test_27_parts_lose_nothing_to_all_their_pairs(tmp_path):
    videos = mf.write_dataset(tmp_path, (with_parts(27, seed, 120) for seed in range(9)))
    f1 = {}
    for anchors in (3, 0):
        how = SMALL | {"model": SMALL["model"] | {"anchors": anchors}}
        run = mf.train(videos[:6], tmp_path / str(anchors), steps=200, **how)
        f1[anchors] = mf.score(videos[6:], mf.predict(run, videos[6:], **QUIET)).mean_f1
    print(f1)
    assert f1[3] > max(f1[0] - 0.02, 0.7)
