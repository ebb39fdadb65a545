"""Event files, read back. Run as a script, this file is one rank of a two-process validation."""

import io
import json
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import colormaps
from matplotlib.colors import Normalize
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)
from tensorboard.util.tensor_util import make_ndarray
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import mouse_feats as mf
from mouse_feats.behavior.bout_tuning import tune
from mouse_feats.behavior.labels import read_labels
from mouse_feats.behavior.validation import Validator
from mouse_feats.core.errors import DataError
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.lookup.bodies import PairWindows
from mouse_feats.training.board import heatmap, log_settings, writer_log
from mouse_feats.training.distributed import process_group
from mouse_feats.training.meters import AverageMeterDict


def read(folder):
    everything = dict.fromkeys(["scalars", "histograms", "images", "tensors"], 0)
    return EventAccumulator(str(folder), everything).Reload()


def scalars(events, tag):
    return {event.step: event.value for event in events.Scalars(tag)}


def picture(events, tag):
    return np.asarray(Image.open(io.BytesIO(events.Images(tag)[-1].encoded_image_string)))


def settings_in(events):
    content = events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG]
    found = parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in found.items()}


def logged(folder, model, videos=None, features=None, meters=None, **options):
    meters = AverageMeterDict() if meters is None else meters
    with SummaryWriter(folder) as writer:
        writer_log(writer, model, meters, 3, 0.25, videos, features, 7, **options)
    return read(folder)


class Indexer(nn.Linear):
    index_video = nn.Linear.forward


@pytest.mark.parametrize("kind", [torch.half, torch.bfloat16, torch.double, "array"])
def test_features_of_any_precision_reach_the_model(tmp_path, kind):
    model, features = Indexer(2, 1), torch.arange(8.0).view(2, 2, 1, 2)
    given = features.numpy() if kind == "array" else features.to(kind)
    found = logged(tmp_path, model, features=given).Histograms("features")[0].histogram_value
    assert found.sum == pytest.approx(model(features).sum().item(), abs=1e-4)


def test_only_rank_zero_logs(tmp_path, monkeypatch):
    monkeypatch.setattr("mouse_feats.training.board.get_rank", lambda: 1)
    tags = logged(tmp_path, nn.Linear(1, 1)).Tags()
    assert tags["scalars"] == tags["histograms"] == []


@given(st.lists(st.floats(-9, 9), min_size=6, max_size=6), st.integers(-4, 4), st.integers(1, 8))
def test_heatmap_has_matplotlibs_colours(values, low, span):
    matrix = np.reshape(values, (2, 3))
    expected = colormaps["viridis"](Normalize(low, low + span)(matrix), bytes=True)[..., :3]
    assert_array_equal(heatmap(matrix, low, low + span, size=6), expected.repeat(2, 0).repeat(2, 1))


@pytest.mark.filterwarnings("error")
@given(
    st.lists(st.floats(), min_size=1, max_size=4), st.sampled_from([{}, {"vmin": 1}, {"vmax": 1}])
)
def test_heatmap_keeps_the_order_of_any_floats_and_greys_nan(values, limits):
    values = np.sort(values)
    image = heatmap([values], size=1, **limits)[0]
    assert image.dtype == np.uint8
    assert_array_equal((image == 128).all(1), np.isnan(values))
    assert (np.diff(image[~np.isnan(values), 1].astype(int)) >= 0).all()  # viridis's green rises


def test_heatmap_takes_tensors_and_refuses_what_it_cannot_draw():
    matrix = torch.tensor([[2, 3, 6]], dtype=torch.bfloat16, requires_grad=True)
    assert_array_equal(heatmap(matrix), heatmap([[0, 0.25, 1]], 0, 1))
    for arguments in ([[1, 2]], [[[]]], [matrix, 1, 0], [matrix, np.nan]):
        with pytest.raises(DataError):
            heatmap(*arguments)


class Similar(nn.Module):
    "Draws on every random generator, and has a batch norm that would learn from being looked at."

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Dropout(0.5).eval())

    def attention(self, features):
        torch.rand(1), np.random.rand(), random.random()  # noqa: NPY002
        self.layers(features.flatten(2))
        return features, features[..., :1] + 10

    def index_video(self, features):
        return self.layers[1](2 * features)

    def similarity_matrix(self, anchor, positive, *, return_f2f, normalize, batched):
        assert (return_f2f, normalize, batched) == (True, True, True)
        f2f = torch.einsum("bqcd,brcd->bcqr", anchor, positive)
        return f2f[:, :1, :2, :3] / 8 + 0.25, f2f, None


def clips():
    "Frame 3 of the first anchor matches frame 1 of its positive. A frame is 10 * clip + time."
    features = torch.zeros(4, 5, 2, 3)
    features[0, 3], features[2, 1], features[0, 0, 0, 0] = 1, 1, 0.5
    shades = 10 * torch.arange(4)[:, None] + torch.arange(5)
    return shades.byte().reshape(4, 5, 1, 1, 1).expand(4, 5, 6, 8, 3), features


def test_meters_are_averaged_over_their_last_values(tmp_path):
    meters = AverageMeterDict()
    meters.add("empty")
    for name, values in {"loss": [100, 1, 2, 6], "short": [1, 2]}.items():
        for value in values:
            meters.update(name, value)
    events = logged(tmp_path, Similar(), *clips(), meters, histograms=False)
    found = {tag: scalars(events, tag) for tag in events.Tags()["scalars"]}
    assert found == {"training/loss": {7: 3}, "training/short": {7: 1.5}, "training/lr": {7: 0.25}}
    assert events.Tags()["histograms"] == events.Tags()["images"] == []
    writer_log(None, Similar(), meters, 3, 0.25, *clips(), 7)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_every_kind_of_tensor_is_counted_or_left_out(tmp_path):
    noise = torch.randn(999, generator=torch.Generator().manual_seed(0)).double()
    kinds = {
        "noise": (noise, noise.tolist()),
        "integer": (torch.tensor(3), [3]),
        "flags": (torch.tensor([True, False]), [0, 1]),
        "brain": (torch.tensor([1, 2]).bfloat16(), [1, 2]),
        "partly": (torch.tensor([torch.nan, 1, -torch.inf, 4]), [1, 4]),
        "wide": (torch.tensor([-1e300, 1e300], dtype=torch.float64), [-1e300, 1e300]),
        "narrow": (torch.tensor([1, 1 + 2**-51], dtype=torch.float64), [1, 1 + 2**-51]),
        "sparse": (torch.tensor([0.0, 2]).to_sparse(), [0, 2]),
        "complex": (torch.tensor([3 + 4j]), [5]),
        "empty": (torch.zeros(0, 3), []),
        "nan": (torch.full([2], torch.nan), []),
    }
    model = nn.Sequential(nn.Module(), nn.LazyLinear(2))
    for name, (tensor, _) in kinds.items():
        model[0].register_buffer(name, tensor)
    events = logged(tmp_path, model, *clips())
    expected = {f"0/{name}": values for name, (_, values) in kinds.items() if values}
    assert set(events.Tags()["histograms"]) == set(expected)
    for tag, values in expected.items():
        (event,) = events.Histograms(tag)
        found = event.histogram_value
        assert (event.step, found.min, found.max) == (7, min(values), max(values))
        assert found.num == sum(found.bucket) == len(values)
        assert found.sum == pytest.approx(sum(values))
    found, (counts, edges) = (
        events.Histograms("0/noise")[0].histogram_value,
        np.histogram(noise, 64),
    )
    assert_array_equal(found.bucket, counts)
    assert_allclose(found.bucket_limit, edges[1:])


@pytest.mark.parametrize(
    "form", [lambda v: v, lambda v: v.numpy(), lambda v: v / 255, lambda v: v.float()]
)
def test_a_similarity_model_shows_its_best_frames_and_both_matrices(tmp_path, form):
    videos, features = clips()
    events = logged(tmp_path, Similar(), form(videos), features)
    assert {tag: [e.step for e in events.Images(tag)] for tag in events.Tags()["images"]} == {
        "frames/anchor": [7],
        "frames/positive": [7],
        "similarity_matrices/input_matrix": [7],
        "similarity_matrices/output_matrix": [7],
    }
    assert_array_equal(picture(events, "frames/anchor"), np.full((6, 8, 3), 3))
    assert_array_equal(picture(events, "frames/positive"), np.full((6, 8, 3), 21))
    f2f, output = np.zeros((5, 5)), [[0.25, 0.5, 0.25], [0.25] * 3]
    f2f[3, 1], f2f[0, 1] = 12, 1
    assert_array_equal(picture(events, "similarity_matrices/input_matrix"), heatmap(f2f))
    assert_array_equal(picture(events, "similarity_matrices/output_matrix"), heatmap(output, 0, 1))
    weights, indexed = (
        events.Histograms(t)[0].histogram_value for t in ("att/weights", "features")
    )
    assert (weights.num, weights.min, weights.max, indexed.sum) == (40, 10, 11, 25)


def test_a_wrapped_model_has_the_tags_of_a_bare_one(tmp_path):
    bare = logged(tmp_path / "bare", Similar(), None, clips()[1]).Tags()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(Similar())
        assert logged(tmp_path / "ddp", wrapped, None, clips()[1]).Tags() == bare
    finally:
        dist.destroy_process_group()
    assert "layers/0/num_batches_tracked" in bare["histograms"]
    assert len(bare["images"]) == 2


def test_logging_changes_nothing_even_when_it_fails(tmp_path):
    model, (videos, features) = Similar(), clips()

    def state():
        return (
            [module.training for module in model.modules()],
            [tensor.tolist() for tensor in model.state_dict().values()],
            [torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]],  # noqa: NPY002
            torch.is_grad_enabled(),
        )

    before = state()
    logged(tmp_path, model, videos, features)
    assert state() == before
    for bad in ((videos[:, :2], features), (videos.movedim(4, 2), features), (None, features[:3])):
        with pytest.raises(DataError, match="Give"):
            logged(tmp_path, model, *bad)
        assert state() == before


def test_nested_settings_join_the_run_that_they_describe(tmp_path):
    settings = {
        "lr": 0.5,
        "seed": 2**60 + 1,
        "a": {"b": {"c": "é"}, "on": True, "d": [1], "e": None},
    }
    with SummaryWriter(tmp_path) as writer:
        log_settings(writer, settings, {"f1": torch.tensor(0.75)}, 9)
    assert all(path.is_file() for path in tmp_path.iterdir())
    events = read(tmp_path)
    assert scalars(events, "final/f1") == {9: 0.75}
    texts = {"seed": str(2**60 + 1), "a.b.c": "é", "a.on": "true", "a.d": "[1]", "a.e": "null"}
    assert settings_in(events) == {"lr": 0.5, **texts}


ACTIONS = ["chase", "rear"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    options = {
        "bodyparts": ["nose", "ear_left", "ear_right", "tail_base"],
        "labeled": ["mouse1,mouse2,chase", "mouse2,mouse1,chase", "mouse1,self,rear"],
        "rates": {"chase": 3, "rear": 3},
        "lab_id": "A",
    }
    mf.write_dataset(root, [simulate_recording(seed=k, video_id=k, **options) for k in (1, 2, 3)])
    small = {
        "model": {"width": 16, "depth": 2},
        "features_config": {"frames_in_window": 31, "window_len_seconds": 2},
    }
    rates = {"steps": 20, "log_every": 5, "validate_every": 10}
    mf.train(root, root / "run", actions=ACTIONS, lr=0.01, progress=False, **small, **rates)
    return root


def test_training_logs_its_progress_scores_curves_ethogram_and_settings(study):
    run, events = mf.load_run(study / "run"), read(study / "run" / "events")
    for name in ("loss", "lr", "steps_per_second"):
        found = scalars(events, f"training/{name}")
        assert list(found) == [5, 10, 15, 20]
        assert min(found.values()) > 0
    assert scalars(events, "training/lr")[10] == pytest.approx(run.config.lr_at(9))
    assert [e.step for e in events.Histograms("behavior/members/0/head/bias")][-1] == 20
    f1 = run.learnt.held_out_f1
    assert list(f1) == ACTIONS
    for tag, value in {"f1": np.mean([*f1.values()]), **{f"f1/{a}": f1[a] for a in f1}}.items():
        assert list(scalars(events, f"validation/{tag}")) == [10, 20]
        assert scalars(events, f"validation/{tag}")[20] == pytest.approx(value)
        assert scalars(events, f"final/{tag}") == {20: pytest.approx(value)}

    (video,) = mf.load_dataset(study, "train").subset(run.learnt.held_out_videos)
    bouts = video.bouts().eval("frames = stop_frame - start_frame")
    for action in ACTIONS:
        curves = events.Tensors(f"precision_recall/{action}")
        assert [curve.step for curve in curves] == [10, 20]
        tp, fp, tn, fn, precision, recall = make_ndarray(curves[-1].tensor_proto)
        own = bouts[bouts.action == action]
        assert_allclose(tp + fn, own.frames.sum() * 15 / video.fps, atol=len(own))
        assert_allclose(tp + fp + tn + fn, 900 * (2 if action == "chase" else 1), atol=2)
        assert_allclose([precision * (tp + fp), recall * (tp + fn)], [tp, tp], rtol=1e-5)
        assert (recall[0], recall[-1]) == (1, 0)

    assert events.Images("validation/ethogram")[-1].step == 20
    colours = {*map(tuple, picture(events, "validation/ethogram").reshape(-1, 3).tolist())}
    assert {(0, 114, 178), (168, 207, 229)} <= colours  # a predicted chase, and a labelled one
    settings = settings_in(events)
    assert (settings["model.width"], json.loads(settings["actions"])) == (16, ACTIONS)


def validators(study, *sizes):
    run, videos = mf.load_run(study / "run"), mf.load_dataset(study, "train")
    config, labels = run.config, read_labels(videos)
    windows = PairWindows(
        mf.FeaturesLookup(videos, config.features_config, config.aug, "cpu"), videos
    )
    return [Validator(run.networks[0], config, windows, labels[:size]) for size in sizes]


def test_the_ethogram_is_drawn_once_a_minute_and_at_the_end(study, tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr("mouse_feats.behavior.validation.time", clock)
    seconds = 0
    (validator,) = validators(study, 1)
    with SummaryWriter(tmp_path) as writer:
        for step, passed in {5: 59, 10: 1, 15: 59, 20: 0}.items():
            seconds += passed
            validator(None, writer, step)
    assert [image.step for image in read(tmp_path).Images("validation/ethogram")] == [10, 20]


def validations(study):
    "Figures and counts for three held-out videos, for one (fewer than the ranks) and for none."
    found = []
    for one in validators(study, 3, 1, 0):
        scores = one(None, None, 1)
        _, tally = tune(one.outputs, one.scales, one.config)
        found.append([scores, [counts.tolist() for _, counts in sorted(tally.counts.items())]])
    return found


@pytest.mark.slow
def test_ranks_share_the_videos_and_agree_with_one_process(study):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([*launch, __file__, study], check=True, timeout=200)
    first, second = (json.loads((study / f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    for (scores, counts), (expected, alone) in zip(first, validations(study), strict=True):
        assert scores == pytest.approx(expected, abs=0.01)
        assert_array_equal(np.sum(counts, -1), np.sum(alone, -1))
        assert_allclose(counts, alone, atol=2)  # another number of threads rounds differently


@pytest.mark.slow
def test_tensorboard_serves_a_run(study):
    program = Path(sys.executable).with_name("tensorboard")
    command = [program, "--logdir", study / "run", "--host", "127.0.0.1", "--port", "0"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    expected = {
        "scalars": {"training/loss", "validation/f1/chase", "final/f1"},
        "histograms": {"behavior/members/0/head/bias"},
        "images": {"validation/ethogram"},
        "pr_curves": {"precision_recall/chase", "precision_recall/rear"},
    }
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        watchdog = threading.Timer(90, server.kill)
        watchdog.start()
        try:
            matches = (re.search(r"at (http://127\.0\.0\.1:\d+)/", line) for line in server.stderr)
            address = next(filter(None, matches))[1]

            def get(path):
                with opener.open(f"{address}/data/plugin/{path}", timeout=30) as response:
                    return json.load(response)

            deadline = time.monotonic() + 20  # the run is loaded after the server has started
            for plugin, tags in expected.items():
                while missing := tags - set(get(f"{plugin}/tags").get("events", ())):
                    assert time.monotonic() < deadline, f"TensorBoard does not serve {missing}"
                    time.sleep(0.2)
            served = get("scalars/scalars?run=events&tag=final/f1")
        finally:
            watchdog.cancel()
            server.terminate()
    written = scalars(read(study / "run" / "events"), "final/f1")
    assert {step: value for _, step, value in served} == pytest.approx(written)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with process_group("cpu", timeout=120) as group:
        (root / f"rank{group.rank}.json").write_text(json.dumps(validations(root)))
