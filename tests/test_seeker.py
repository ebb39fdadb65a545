import json
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import mouse_feats as mf
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.tracking_errors import read_swaps, undo_swaps
from mouse_feats.seeker import track
from mouse_feats.seeker.clips import animal_width
from mouse_feats.seeker.examples import draw_queries, fixed_queries, scene_example, states_of
from mouse_feats.seeker.follow import disagreements, open_query
from mouse_feats.seeker.layers import Sighting
from mouse_feats.seeker.scenes import Scene
from mouse_feats.video.encode import write_video

TINY = {"channels": 8, "frames": 12, "steps": 6, "scenes": 4, "val_scenes": 1, "clips": 3}


@given(st.integers(0, 2**32))
def test_a_scene_agrees_with_painting_its_layers(seed):
    rng = np.random.default_rng(seed)
    wholes = rng.random((6, 3, 5, 7)) < rng.random((6, 1, 1, 1))  # three mice, and three props
    home = rng.choice([-1, 3, 4], (3, 3))
    layers = sum(whole.astype(np.uint16) << k for k, whole in enumerate(wholes))
    scene, canvas = Scene(np.zeros((3, 5, 7, 3), np.uint8), layers, home), np.full((3, 5, 7), -1)
    for k, whole in enumerate(wholes):
        canvas[whole] = k
    for t, k in np.ndindex(3, 3):
        assert_array_equal(scene.visible(k)[t], canvas[t] == k)
        fronts = canvas[t][wholes[k, t]].tolist()
        covers = [front for front in fronts if front != k]
        assert scene.occluded_fraction[t, k] == len(covers) / max(len(fronts), 1)
        most = max(sorted(covers), key=covers.count) if 2 * len(covers) > len(fronts) else -1
        assert scene.occluder[t, k] == most
        inside = home[t, k] >= 0 and 2 * (wholes[k, t] & wholes[home[t, k], t]).sum() > len(fronts)
        assert scene.container[t, k] == (home[t, k] if inside else -1)


def test_scenes_follow_their_seed_and_split():
    first, again, *others = (
        mf.simulate_scene(seed, 4, split=split).video
        for seed, split in [(1, "train"), (1, "train"), (2, "train"), (1, "val"), (1, "test")]
    )
    assert_array_equal(first, again)
    assert not any(np.array_equal(first, other) for other in others)


@given(st.integers(0, 99), st.sampled_from([48, 51, 100, 128]))
def test_any_permitted_size_renders(seed, size):
    assert mf.simulate_scene(seed, 2, size).area.shape in ((2, 3), (2, 4))


def test_training_favours_eventful_targets_at_times_of_their_own():
    scene, rng = mf.simulate_scene(0), np.random.default_rng(0)
    events = (np.diff(states_of(scene), axis=0) != 0).sum(0)
    mice, frames = np.array([draw_queries(scene, 1, rng)[0] for _ in range(300)]).T
    assert (mice == events.argmax()).sum() > 1.3 * (mice == events.argmin()).sum()
    assert len(set(frames)) > 20
    assert scene.occluded_fraction[frames, mice].max() <= 0.4


def batch_of(frames=12, source="simulated"):
    scenes = [mf.simulate_scene(seed, frames) for seed in (0, 1)]
    return mf.collate(
        scene_example(scene, fixed_queries(scene)[:1] * 2) | {"non": {"source_name": source}}
        for scene in scenes
    )


def test_hidden_frames_weigh_more():
    batch, pipeline = batch_of(), mf.SeekerPipeline(mf.Seeker(8), mf.SeekerConfig(**TINY)).eval()
    first = (torch.arange(12) < 4).expand(2, 2, 3, 12)
    plain = batch | {"hidden": torch.zeros(2, 2, 12)}
    early, late = (pipeline(plain | {"known": k})[1]["cross_entropy"] for k in (first, ~first))
    both = pipeline(batch | {"hidden": first[:, :, 0].float()})[1]["cross_entropy"]
    torch.testing.assert_close(both, (2 * 4 * early + 8 * late) / 16)


def test_sources_are_never_mixed():
    pipeline = mf.SeekerPipeline(mf.Seeker(8), mf.SeekerConfig(**TINY))
    with pytest.raises(mf.DataError, match="mixes the sources"):
        pipeline(batch_of() | {"source_name": ["simulated", "video"]})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("source", ["simulated", "video"])
def test_every_weight_learns_under_autocast(source, device):
    pipeline = mf.SeekerPipeline(mf.Seeker(8), mf.SeekerConfig(**TINY)).to(device)
    batch = next(iter(mf.DataPrefetcher([batch_of(source=source)], device=device)))
    with torch.autocast(device, torch.bfloat16):
        outputs, losses = pipeline(batch)
        pipeline.process_entire_batch(batch, outputs, losses, None)["loss"].backward()
    assert all(loss.shape == (2, 2) for loss in losses.values())
    assert all(p.grad.isfinite().all() and p.grad.any() for p in pipeline.parameters())


@given(st.floats(6, 40), st.floats(0, np.pi), st.booleans())
def test_width_is_measured_at_any_angle(width, angle, dark):
    y, x = np.mgrid[:256, :256] - 128.0
    turned = (x + 1j * y) * np.exp(1j * angle) / width
    body = (turned.real / 1.2) ** 2 + (turned.imag / 0.5) ** 2 < 1
    for image in (body, np.where(body ^ dark, 180, 70).astype(np.uint8)):
        assert animal_width(image, 128, 128) == pytest.approx(width, rel=0.25)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(10, 40)), min_size=1, max_size=6))
def test_undoing_the_disagreements_gives_the_animal_one_track(spells):
    owners = np.repeat(*np.array(spells).T)
    true = np.zeros((len(owners), 3, 1, 2), np.float32)
    true[..., 0], true[..., 0, 1] = np.arange(len(owners))[:, None, None], [0, 50, 100]
    xy = np.array([np.roll(pose, owner, 0) for pose, owner in zip(true, owners, strict=True)])
    tracks = mf.Tracks(xy, (1, 2, 5), ("centre",))
    mouse, swaps = disagreements(tracks, true[:, 0, 0], 0, width=10, fps=30)
    assert mouse == tracks.mice[owners[0]]
    assert_array_equal(undo_swaps(tracks, swaps).xy[:, owners[0]], true[:, 0])


def square_at(frame):
    return 40 + 2 * frame, 60


@pytest.fixture
def cage(tmp_path):
    """A bright square that walks right, beside one that stays; and pose that swaps them."""
    video, rows = np.full((60, 160, 200, 3), 40, np.uint8), []
    for t, picture in enumerate(video):
        for mouse, (x, y) in enumerate([square_at(t), (100, 130)]):
            picture[y - 9 : y + 9, x - 9 : x + 9] = 220
            rows.append((t, 1 + (mouse ^ (20 <= t < 35)), "centre", x, y))
    columns = ["frame", "mouse_id", "bodypart", "x", "y"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "cage.csv", index=False)
    return write_video(video, tmp_path / "cage.mp4", 30)


def test_files_are_in_the_videos_own_pixels_and_frames(cage, tmp_path, monkeypatch):
    def oracle(seeker, read, count, query, at):
        """Finds the upper square in the frames it is given, and calls it contained on the right."""
        masks = torch.from_numpy(read(slice(count))[..., 0] > 130)
        masks[:, masks.shape[1] * 3 // 5 :] = False
        assert masks[at][query].all()
        place = torch.stack([mask.nonzero().float().mean(0).flip(0) + 0.5 for mask in masks])
        inside = 18 * (place[:, 0] > 0.7 * query.shape[1]) - 9
        flags = torch.stack([torch.full_like(inside, 9), inside, inside], 1).float()
        logits = torch.stack([masks, masks & False, masks & False], 1).float()
        yield slice(0, count), Sighting(place, torch.ones(count), flags, None), logits

    monkeypatch.setattr(track, "follow_pieces", oracle)
    out, pose = tmp_path / "out", tmp_path / "cage.csv"
    mf.seek_animal(mf.Seeker(8), cage, out, frame=7, point=square_at(7), tracks=pose)
    table = pd.read_csv(out / "track.csv")
    assert_allclose(table[["x", "y"]], [square_at(t) for t in range(60)], atol=3)
    assert_allclose(table["time_s"], np.arange(60) / 30, atol=1e-3)
    (bout,) = mf.read_bouts(out / "hidden.csv").itertuples()
    assert (bout.action, bout.stop_frame, bout.video_name) == ("contained", 60, "cage")
    assert abs(bout.start_frame - 50) <= 2
    swaps = read_swaps(out / "disagreements.csv")
    assert swaps.iloc[:, 1:].to_numpy().tolist() == [["cage", 1, 2, 20, 35]]
    for frame, picture in enumerate(mf.VideoReader(out / "overlay.mp4")):
        orange = np.argwhere(picture[..., 0].astype(int) - picture[..., 2] > 40)
        assert_allclose(orange.mean(0)[::-1] * 160 / len(picture), square_at(frame), atol=4)
    assert len(mf.cut_clips(cage, out / "hidden.csv", tmp_path / "clips", progress=False)) == 1
    other = mf.write_dataset(tmp_path / "other", [simulate_recording(seconds=2, video_name="nest")])
    with pytest.raises(mf.DataError, match=r"video 1 \('cage'\), which .* lacks"):
        mf.cut_clips(other, out / "hidden.csv", tmp_path / "wrong")


@pytest.mark.parametrize("floor", [60, 190])
def test_a_click_on_a_stain_is_doubted(tmp_path, floor):
    picture = np.full((120, 160, 3), floor, np.uint8)
    picture[20:36, 20:50], picture[80:96, 100:130] = 250 - floor, floor - 12
    film = mf.VideoReader(write_video([picture] * 2, tmp_path / "cage.mp4", 30))
    with warnings.catch_warnings(action="error"):
        open_query(film, 0, None, (35, 28), None)
    with pytest.warns(mf.DataWarning, match="115,88 .* may be the floor"):
        open_query(film, 0, None, (115, 88), None)


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filmed")
    return mf.simulate_dataset(
        folder, videos_per_lab=1, test_videos_per_lab=0, seconds=2, render=[101]
    ).root


@pytest.mark.filterwarnings("ignore:Leaving out")
def test_commands(cli, cage, filmed, tmp_path):
    assert "seek track" in cli(f"seek train {filmed} --out run --config tiny.toml")
    assert json.loads((tmp_path / "run/run.json").read_text())["videos"] == [101]
    cli("seek train --out run", "holds a finished run")
    cli("seek train --out other --split test", "have no split")
    mf.simulate_dataset("bare", videos_per_lab=1, seconds=1)
    cli("seek train bare --out other", "has a video_path")
    cli(f"seek train {filmed} --out other", "need fewer `frames`")

    mask = np.zeros((160, 200), np.uint8)
    Image.fromarray(mask).save("empty.png")
    mask[51:69, 31:49] = 1
    Image.fromarray(mask).save("mask.png")
    Image.fromarray(mask[:100]).save("small.png")
    ask = "seek track run cage.mp4 --out out --frame"
    for rest, error in {
        "60 --point 5,5": "no frame 60",
        "-1 --point 5,5": "no frame -1",
        "0 --point 200,5": "outside cage.mp4",
        "0 --point nan,5": "outside cage.mp4",
        "0 --point 40,60 --width 0": "Give its --width",
        "0 --mask empty.png": "empty.png is empty",
        "0 --mask small.png": "small.png is 200 x 100 pixels",
        "0 --mask cage.csv": "cage.csv cannot be read",
        "0 --mask mask.png --tracks tiny.toml": "tiny.toml is not a pose file",
    }.items():
        cli(f"{ask} {rest}", error)
    assert not (tmp_path / "out").exists()
    assert "in 60 frames" in cli(f"{ask} 0 --mask mask.png --tracks cage.csv")
    cli(f"{ask} 59 --point 158,60", "pass --overwrite")
    cli(f"{ask} 59 --point 158,60 --overwrite")
    assert not (tmp_path / "out/disagreements.csv").exists()  # it was of the earlier animal
    (tmp_path / "out/seek.json").unlink()
    cli(f"{ask} 0 --point 40,60 --overwrite", "Choose another folder.")
    assert json.loads(cli("bench seek run --scenes 1 --frames 12 --json"))["simulated"]


@pytest.mark.filterwarnings("ignore:Leaving out")
def test_a_resumed_run_ends_as_an_unbroken_one(filmed, tmp_path, monkeypatch):
    def train(name, **more):
        options = {"save_every": 4, "video_every": 2, "progress": False, "device": "cpu"}
        return mf.train_seeker(filmed, tmp_path / name, TINY, **options, **more).state_dict()

    forward, sources = mf.SeekerPipeline.forward, []

    def failing(self, batch, *rest, **named):
        sources.extend(batch["source_name"][:1] * self.training)
        if len(sources) == 6:
            raise RuntimeError("the power failed")
        return forward(self, batch, *rest, **named)

    whole = train("whole")
    monkeypatch.setattr(mf.SeekerPipeline, "forward", failing)
    with pytest.raises(RuntimeError, match="power"):
        train("broken")
    with pytest.raises(mf.DataError, match="draw_every"):
        train("broken", resume=True, draw_every=3)
    torch.testing.assert_close(train("broken", resume=True), whole, rtol=0, atol=0)
    assert sources == ["simulated", "video"] * 4


@pytest.mark.slow
def test_memory_does_not_hold_pictures(tmp_path):
    frames, peaks = mf.simulate_scene(0, 50).video, []
    for repeats in (10, 60):
        video = write_video([*frames] * repeats, tmp_path / f"{repeats}.mp4", 10)
        tracemalloc.start()
        mf.seek_animal(mf.Seeker(8), video, tmp_path / video.stem, frame=9, point=(9, 9), width=6)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[1] - peaks[0]) / 2500 < 500  # bytes a frame, of which a picture has 12,288


@pytest.mark.slow
def test_two_processes(cli, cage, filmed):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = f"-m mouse_feats seek train {filmed} --out run --config tiny.toml --device cpu"
    done = subprocess.run(
        torchrun + command.split(), capture_output=True, text=True, timeout=300, check=False
    )
    assert (done.returncode, done.stdout.count("seek track")) == (0, 1), done.stderr
    assert "in 60 frames" in cli("seek track run cage.mp4 --frame 0 --point 40,60 --out out")


@pytest.mark.parametrize("channels", [8, 32, 48])
def test_mixed_precision_gives_the_encoder_the_same_gradients(channels):
    torch.manual_seed(0)
    seeker, batch, gradients = mf.Seeker(channels), batch_of(32), []
    for mixed in (False, True):
        pipeline = mf.SeekerPipeline(seeker, mf.SeekerConfig(mixed_precision=mixed))
        loss = pipeline(batch)[1]["sight"].sum()
        weights = [*seeker.encoder.blocks.parameters(), *seeker.encoder.norm.parameters()]
        gradients.append(torch.autograd.grad(loss, weights))
    assert all((a - b).norm() < 0.2 * a.norm() for a, b in zip(*gradients, strict=True))


def test_an_answer_does_not_depend_on_the_other_queries():
    seeker, scene = mf.Seeker(8), mf.simulate_scene(25, 12, split="val")
    example = scene_example(scene, fixed_queries(scene))
    video, queries = example["video"][None], example["query"][None]
    assert queries.shape[1] > 1
    torch.testing.assert_close(
        seeker.follow(video, queries).masks[:, 0],
        seeker(video, queries[:, 0])[0],
        atol=1e-2,
        rtol=1e-3,
    )
