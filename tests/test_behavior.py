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
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mouse_feats as mf
from mouse_feats.behavior.decoding import Cut, decode
from mouse_feats.behavior.folds import hold_out
from mouse_feats.behavior.labels import Timeline, VideoLabels, read_labels
from mouse_feats.behavior.network import BehaviorNetwork
from mouse_feats.behavior.own_code import OwnCode
from mouse_feats.behavior.pipeline import BehaviorPipeline, LabelledWindows
from mouse_feats.data.bouts import UNKNOWN, Behavior
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.video import Video
from mouse_feats.lookup.bodies import PairWindows
from mouse_feats.lookup.features import pair_features
from mouse_feats.lookup.layout import FeatureSet, Layout
from mouse_feats.scoring.kaggle import score_kaggle
from mouse_feats.training import StepState

PARTS = ["nose", "ear_left", "ear_right", "tail_base"]
CHASES = ["mouse1,mouse2,chase", "mouse2,mouse1,chase"]
SMALL = {
    "lr": 0.01,
    "model": {"width": 24, "depth": 3, "members": 1},
    "features_config": {"frames_in_window": 46, "window_len_seconds": 3},
    "progress": False,
}


def recording(video_id, labeled=CHASES, seconds=60, **options):
    options = {"bodyparts": PARTS, "mice": 2, "lab_id": "A"} | options
    return simulate_recording(
        seed=video_id, video_id=video_id, seconds=seconds, labeled=labeled, **options
    )


def relabel(one, **row):
    return replace(one, row={**one.row, **row})


def windows_of(videos, config):
    lookup = mf.FeaturesLookup(videos, config.features_config, config.aug, "cpu")
    return PairWindows(lookup, videos)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    mf.write_dataset(root, map(recording, range(1, 7)))
    mf.write_dataset(root, map(recording, range(11, 14)), "test")
    mf.train(root, root / "run", steps=150, **SMALL)
    return root


def test_chaser_and_chased_are_told_apart(study):
    bouts = mf.predict(study / "run", study, progress=False)
    swapped = bouts.assign(agent_id=bouts.target_id, target_id=bouts.agent_id)
    assert mf.score(study, bouts).mean_f1 > 0.7
    assert mf.score(study, swapped).mean_f1 < 0.05


class PerSample(BehaviorNetwork):
    """A second architecture, which shares no layer's name, stride or reach with the first."""

    def __init__(self, config, vocabularies, code=None):
        super().__init__(config, code or OwnCode(), stride=1, context=0)
        self.first = torch.nn.Linear(self.n_features, config.model.width)
        self.last = torch.nn.Linear(config.model.width, self.n_outputs)

    def encode(self, x, batch):
        return [self.first(x).relu()]

    def heads(self):
        return [self.last]

    def copy_member(self, k, source, j, copy_rows):
        copy_rows("features", self.first.weight.zero_().T, source.first.weight.T)
        self.first.bias.copy_(source.first.bias)


def test_another_architecture_needs_only_to_be_named_in_the_config(study, tmp_path, monkeypatch):
    monkeypatch.setattr(mf.TrainConfig, "new_network", lambda *given: PerSample(*given))
    mf.pretrain(study, tmp_path / "pre", steps=3, **SMALL)
    mf.train(study, tmp_path / "run", init=tmp_path / "pre", steps=100, **SMALL)
    stored = {key.split(".")[1] for key in torch.load(tmp_path / "run/weights.pt")}
    assert stored == {"mean", "std", "first", "last"}
    assert mf.score(study, mf.predict(tmp_path / "run", study, progress=False)).mean_f1 > 0.6
    similar = mf.train_similar(
        study, tmp_path / "similar", init=tmp_path / "pre", steps=1, batch_size=4, progress=False
    )
    assert isinstance(similar.encoder.network, PerSample)


def test_a_run_names_the_code_that_ran_whatever_is_installed(study, tmp_path, monkeypatch):
    monkeypatch.setattr(mf, "__version__", "7.7.7")
    mf.train(study, tmp_path, steps=1, **SMALL)
    assert mf.load_run(tmp_path).learnt.release == "7.7.7"


def test_what_nobody_looked_for_gives_no_gradient(study, tmp_path):
    one = relabel(recording(1, CHASES[:1]), scored_frames=[[300, 400]])
    videos, run = mf.write_dataset(tmp_path, [one]), mf.load_run(study / "run")
    config = mf.TrainConfig.resolve(run.config, actions=["chase", "rear"])
    timeline = Timeline(read_labels(videos), config.actions)
    batch = LabelledWindows(windows_of(videos, config), timeline, config)[0]
    pipeline = BehaviorPipeline(config.new_network(run.vocabularies))
    outputs, losses = pipeline(batch)
    outputs["logits"].retain_grad()
    pipeline.process_entire_batch(batch, outputs, losses, StepState())["loss"].backward()

    (pulled,) = outputs["logits"].grad != 0
    scored = (batch["frame_times"] >= 299.5) & (batch["frame_times"] < 399.5)
    assert 0 < scored.sum() < scored.numel()
    assert torch.equal(pulled[..., 0], scored)
    assert not pulled[..., 1].any()


def test_labelling_a_batch_fetches_nothing_from_its_device(tmp_path):
    videos = mf.write_dataset(tmp_path, [recording(1, seconds=5)])
    config = mf.TrainConfig(actions=["chase"], features_config={"bodyparts": PARTS})
    windows = windows_of(videos, config)

    def elsewhere(*query):  # a meta tensor has no values, and raises if any is asked for
        return {name: value.to("meta") for name, value in windows(*query).items()}

    elsewhere.lookup = windows.lookup
    labels = LabelledWindows(elsewhere, Timeline(read_labels(videos), ["chase"]), config)[0][
        "labels"
    ]
    assert (labels.device.type, labels.shape) == ("meta", (16, 256, 1))


def test_training_reads_sound_tracks_once_and_lists_all_that_are_not(tmp_path, monkeypatch):
    videos = mf.write_dataset(tmp_path, [recording(k, seconds=30) for k in (1, 2, 3)])
    read, points = [], Video.points
    monkeypatch.setattr(Video, "points", lambda video: read.append(video.video_id) or points(video))
    for start in (mf.train, mf.pretrain):
        read.clear()
        start(tmp_path, tmp_path / start.__name__, steps=1, **SMALL)
        assert sorted(read) == [1, 2, 3]

    late = pd.read_parquet(videos[0].annotation_path).assign(stop_frame=9000)
    late.to_parquet(videos[0].annotation_path)
    with pytest.raises(mf.DataError, match=r"(?s)1 error.*Labels run to frame 9,000"):
        mf.train(tmp_path, tmp_path / "late", steps=1, **SMALL)
    for video in videos[1:]:
        video.tracking_path.write_bytes(b"cut short")
    for start in (mf.train, mf.pretrain):
        with pytest.raises(mf.DataError, match="3 error"):
            start(tmp_path, tmp_path / "broken", steps=1, **SMALL)


@pytest.mark.parametrize("parts", [PARTS, ["nose"]])
@pytest.mark.parametrize("camera", [(1, 900 - 50j), (np.exp(2j), 0), (3.7, 0), (0.2j, 40)])
def test_features_do_not_depend_on_the_camera(tmp_path, camera, parts):
    still = recording(1, seconds=8, bodyparts=parts)
    points = (still.tracks.xy @ [1, 1j]) * camera[0] + camera[1]
    xy = np.stack([points.real, points.imag], -1).astype("float32")
    moved = relabel(replace(still, tracks=replace(still.tracks, xy=xy)), video_id=2)
    config = mf.TrainConfig(features_config={"bodyparts": [*parts, "never_seen"]})
    windows = windows_of(mf.write_dataset(tmp_path, [still, moved]), config)
    names = config.features_config.bodyparts
    parents = dict(zip(parts, np.roll(parts, 1).tolist(), strict=True))
    chosen = FeatureSet(names, 1, Layout(names, names, parents))
    for pair in ([1, 2], [2, 2]):
        batch = windows(torch.tensor([[1, *pair], [2, *pair]]), torch.tensor([100, 100]))
        values, known = pair_features(batch, chosen, 15, fade=3)
        torch.testing.assert_close(*(values * known), atol=2e-3, rtol=0)
        assert (values * known).std() > 0.05


spans = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 9)).map(lambda s: (s[0], sum(s))))


@given(spans, spans, st.integers(0, 20), st.integers(1, 20))
def test_the_timeline_equals_labels_painted_frame_by_frame(first, second, start, length):
    video = Video.from_row({"lab_id": "A", "video_id": 1, "frames_per_second": 2}, Path(), "a")
    bouts = {Behavior(1, 2, "a"): first, Behavior(2, 1, "b"): second}
    timeline = Timeline([VideoLabels(video, ((start, start + length),), bouts)], ["a", "b"])
    painted = np.full((2, 45, 2), UNKNOWN)
    for k, own in enumerate((first, second)):
        for frame in range(start, start + length):
            painted[k, frame, k] = any(a <= frame < b for a, b in own)
    states = timeline.at(torch.arange(2), torch.arange(45.0).repeat(2, 1))
    assert (states.numpy() == painted).all()
    assert timeline.seconds().tolist() == ((painted == 1).sum((0, 1)) / 2).tolist()


@given(st.integers(0, 999), st.integers(1, 9), st.booleans())
def test_decoding_equals_a_choice_made_frame_by_frame(seed, chunk, may_overlap):
    p = np.random.default_rng(seed).random((3, 20)).astype("float32")
    behaviors, cuts = [Behavior(1, 2, a) for a in "abc"], {"a": 0.3, "b": 0.5, "c": 0.6}
    allowed = [("a", "b", True)] if may_overlap else []
    found = np.zeros((3, 20), bool)
    rules = {action: Cut(cut) for action, cut in cuts.items()}
    bouts = decode(dict(zip(behaviors, p, strict=True)), np.arange(21.0), rules, (), allowed, chunk)
    for behavior, start, stop, confidence in bouts:
        k = behaviors.index(behavior)
        assert not found[k, max(start - 1, 0) : stop + 1].any()
        assert confidence == pytest.approx(p[k, start:stop].mean())
        found[k, start:stop] = True
    for frame, margins in enumerate(p.T - list(cuts.values())):
        wanted = {margins.argmax()} | ({0, 1} if may_overlap and margins.argmax() < 2 else set())
        assert set(np.flatnonzero(found[:, frame])) == {k for k in wanted if margins[k] >= 0}


def test_the_same_seed_gives_the_same_model(study, tmp_path):
    state = torch.get_rng_state()
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        mf.train(study, tmp_path / name, steps=4, seed=seed, **SMALL)
    a, b, c = ((tmp_path / name / "run.json").read_text() for name in "abc")
    assert a == b
    assert json.loads(a)["weights_sha256"] != json.loads(c)["weights_sha256"]
    assert torch.equal(state, torch.get_rng_state())


def test_held_out_videos_do_not_move_the_weights(study, tmp_path):
    first = mf.train(study, tmp_path / "a", steps=4, **SMALL)
    (held,) = first.learnt.held_out_videos
    noisy = [recording(k, jitter_cm=2) if k == held else recording(k) for k in range(1, 7)]
    second = mf.train(mf.write_dataset(tmp_path / "data", noisy), tmp_path / "b", steps=4, **SMALL)
    torch.testing.assert_close(
        *(r.networks[0].state_dict() for r in (first, second)), atol=0, rtol=0
    )
    assert first.learnt.identities[held] != second.learnt.identities[held]


def test_bouts_know_their_tracks_were_trained_on_under_any_id(study, tmp_path):
    renamed = [relabel(recording(1), video_id=99), relabel(recording(11), video_id=1)]
    bouts = mf.predict(study / "run", mf.write_dataset(tmp_path, renamed), progress=False)
    assert dict(zip(bouts.video_id, bouts.trained_on, strict=True)) == {99: True, 1: False}


def test_a_video_that_lists_nothing_gets_what_was_trained_on(study, tmp_path):
    one = relabel(recording(5, mice=3, seconds=120), behaviors_labeled=None, lab_id="new")
    videos = mf.write_dataset(tmp_path, [replace(one, bouts=None)])
    for all_pairs in (False, True):
        bouts = mf.predict(study / "run", videos, all_pairs=all_pairs, progress=False)
        assert ("mouse3" in {*bouts.agent_id, *bouts.target_id}) == all_pairs
        assert len(bouts)


def test_undirected_actions_are_symmetric(tmp_path):
    made = [recording(k, CHASES[:1], undirected=["chase"]) for k in range(1, 5)]
    run = mf.train(mf.write_dataset(tmp_path, made), tmp_path / "run", steps=40, **SMALL)
    one = recording(9, CHASES[:1], undirected=["chase"])
    swapped = replace(one, tracks=replace(one.tracks, xy=one.tracks.xy[:, ::-1]))
    videos = mf.write_dataset(tmp_path, [one, relabel(swapped, video_id=10)], "test")
    bouts = mf.predict(run, videos, progress=False)
    a, b = (rows.drop(columns="video_id").to_numpy() for _, rows in bouts.groupby("video_id"))
    assert (a == b).all()
    assert set(bouts.agent_id) == {"mouse1"}


def test_the_model_is_blind_to_the_columns_that_a_study_compares(study, tmp_path):
    facts = {f"mouse1_{name}": "other" for name in ("sex", "strain", "condition", "age", "color")}
    pair = [recording(11), relabel(recording(11), video_id=12, **facts)]
    bouts = mf.predict(study / "run", mf.write_dataset(tmp_path, pair), progress=False)
    a, b = (rows.confidence.tolist() for _, rows in bouts.groupby("video_id"))
    assert a == b


def test_a_one_frame_video_gives_a_valid_table(study, tmp_path):
    one = recording(1, dropped=0)
    short = replace(one, tracks=replace(one.tracks, xy=one.tracks.xy[:1]), bouts=None)
    videos = mf.write_dataset(tmp_path, [short])
    mf.predict(study / "run", videos, tmp_path / "b.csv", progress=False)
    assert (mf.read_bouts(tmp_path / "b.csv").stop_frame == 1).all()


def test_tensorboard_has_loss_rate_and_f1(study):
    events = EventAccumulator(str(study / "run/events")).Reload()
    assert {"training/loss", "training/lr"} <= set(events.Tags()["scalars"])
    reported = mf.load_run(study / "run").learnt.held_out_f1["chase"]
    assert events.Scalars("validation/f1")[-1].value == pytest.approx(reported)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actions": ["chace"]}, "Did you mean 'chase'"),
        ({"stepz": 3}, "Did you mean 'steps'"),
        ({"features_config": {"bodyparts": ["noze"]}}, "Did you mean 'nose'"),
        ({"split": "val"}, "no split 'val'"),
    ],
)
def test_bad_settings_stop_training_before_anything_is_written(study, tmp_path, settings, message):
    with pytest.raises(mf.DataError, match=message):
        mf.train(study, tmp_path / "run", progress=False, **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("bouts", "message"), [(None, "no labelled video"), (pd.DataFrame(), "no bout of chase")]
)
def test_training_needs_labels(tmp_path, bouts, message):
    mf.write_dataset(tmp_path, [replace(recording(k, seconds=5), bouts=bouts) for k in (1, 2)])
    with pytest.raises(mf.DataError, match=message):
        mf.train(tmp_path, tmp_path / "run")


def test_a_foreign_skeleton_is_refused(study, tmp_path):
    videos = mf.write_dataset(tmp_path, [recording(1, seconds=5, bodyparts=["nose", "neck"])])
    with pytest.raises(mf.DataError, match=r"1\.parquet shares too little"):
        mf.predict(study / "run", videos, progress=False)


def test_a_finished_run_is_kept_and_a_damaged_one_refused(study, tmp_path):
    run = shutil.copytree(study / "run", tmp_path / "run")
    with pytest.raises(mf.DataError, match="finished run"):
        mf.train(study, run)
    content = json.loads((run / "run.json").read_text())
    for key in content:
        (run / "run.json").write_text(json.dumps(content | {key: [None]}))
        with pytest.raises(mf.DataError):
            mf.load_run(run)


def test_an_animal_does_one_thing_at_a_time_unless_the_labels_say_otherwise():
    sure = {Behavior(1, 2, "attack"): 0.9, Behavior(1, 1, "rear"): 0.8, Behavior(2, 2, "rear"): 0.7}
    curves = {behavior: np.full(3, p, "float32") for behavior, p in sure.items()}

    def kept(*rules):
        bouts = decode(curves, np.arange(4.0), dict.fromkeys(["attack", "rear"], Cut(0.5)), *rules)
        return sorted((round(confidence, 1) for *_, confidence in bouts), reverse=True)

    assert kept() == [0.9, 0.7]
    assert kept(["attack"]) == [0.9]
    assert kept((), [("attack", "rear", False)]) == [0.9, 0.8, 0.7]


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
def test_holding_out_spares_only_sources_and_keeps_copies_together(share):
    def labelled(k, action):
        row = {"lab_id": "A", "video_id": k, "frames_per_second": 2, "body_parts_tracked": ["a"]}
        bouts = {Behavior(1, 2, action): [(0, 5)]}
        return VideoLabels(Video.from_row(row, Path(), "a"), ((0, 9),), bouts)

    labels = [labelled(k, action) for k, action in enumerate("aaaabc")]
    _, held = hold_out(labels, list("abc"), share, [0, 0, 1, 1, 2, 3])
    assert [one.video.video_id for one in held] in ([0, 1], [2, 3])
    with pytest.raises(mf.DataError, match="can be spared"):
        hold_out(labels[3:], list("abc"), share, [0, 1, 2])


def test_bouts_replace_only_bouts(study):
    for name in ("test.csv", "run/run.json", "run/weights.pt", "run"):
        with pytest.raises(mf.DataError, match=r"not a bouts file|is a folder"):
            mf.predict(study / "run", study, study / name)


def test_a_video_with_no_points_does_not_stop_the_others(study, tmp_path):
    one = recording(11)
    empty = replace(one, tracks=replace(one.tracks, xy=one.tracks.xy * np.nan))
    videos = mf.write_dataset(tmp_path, [one, relabel(empty, video_id=12)])
    with pytest.warns(mf.DataWarning, match="12"):
        assert set(mf.predict(study / "run", videos, progress=False).video_id) == {11}


def test_kaggle_scoring_matches_undirected_bouts_in_either_order(tmp_path):
    videos = mf.write_dataset(tmp_path, [recording(1, CHASES[1:], undirected=["chase"])])
    swapped = videos.bouts().assign(agent_id="mouse2", target_id="mouse1")
    assert score_kaggle(videos, swapped).mean_f1 == 1


@pytest.mark.slow
def test_rats_are_scored_far_better_than_by_always_saying_yes(shared, tmp_path):
    "On training videos alone: the test split is kept for the manual's one figure."
    rats = mf.load_dataset(shared / "data/rats", "train")
    run = mf.train(rats[:26], tmp_path, model={"members": 1}, progress=False)
    assert mf.score(rats[26:], mf.predict(run, rats[26:], progress=False)).mean_f1 >= 0.4
