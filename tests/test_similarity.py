"""Similarity search, against plain loops and brute force, and through the command line."""

import itertools
import shutil
import signal
import subprocess
import sys

import av
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mouse_feats as mf
from mouse_feats.cli import build_parser
from mouse_feats.core.errors import DataError
from mouse_feats.core.files import sole_writer
from mouse_feats.data.bouts import read_bouts
from mouse_feats.data.provenance import Provenance, write_provenance
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording
from mouse_feats.review.clips import read_clips
from mouse_feats.similarity import index as indexing
from mouse_feats.similarity import search as searching
from mouse_feats.similarity.run import SimilarityRun, open_source
from mouse_feats.similarity.sources import count_samples
from mouse_feats.similarity.train import _SimilarityPipeline
from mouse_feats.video.encode import write_video
from mouse_feats.video.features import save_features

TINY = {"steps": 2, "batch_size": 4, "dim": 16, "size": 16}
PARTS = ["nose", "ear_left", "ear_right", "neck", "tail_base"]
TAGS = {"similarity_matrices/input_matrix", "similarity_matrices/output_matrix"}
FRAMES = {"frames/anchor", "frames/positive"}


def shaken(model):
    """With weights that matter: a new model's attention and refinement change nothing."""
    generator = torch.Generator().manual_seed(0)
    for weights in model.requires_grad_(False).parameters():
        weights.copy_(0.3 * torch.randn(weights.shape, generator=generator))
    return model


def plain_score(model, query, target):
    """Of two clips as they are stored."""
    f2f = torch.tensor(
        [[np.mean([max(float(r @ s) for s in b) for r in a]) for b in target] for a in query]
    ).float()
    one, two, three = model.refine
    refined = f2f + 0.2 * three(two(one(f2f[None]).relu()).relu())[0].tanh()
    return np.mean([float(max(row)) for row in refined])


def drifting(rows, seed, width=12):
    """Features [rows, 2, width] that change smoothly, and never repeat."""
    noise = np.random.default_rng(seed).standard_normal((rows + 5, 2, width))
    return sum(noise[k : k + rows] for k in range(6)).astype(np.float32)


def feature_run(refined=True, **settings):
    config = mf.SimilarityConfig.of("features", {"dim": 16, **settings})
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        run = SimilarityRun("features", config, {"shape": [2, 12]}).eval()
    if refined:
        shaken(run.model)
    return run


def feature_index(folder, arrays, fps=7.5, **settings):
    path = save_features(folder / "own.h5", arrays)
    mf.index_similar(feature_run(**settings), path, folder / "i.h5", fps=fps, progress=False)
    return mf.SimilarityIndex(folder / "i.h5")


def content(path):
    with h5py.File(path) as file:
        return [file[name][:].tobytes() for name in ("about", "features", "keys")]


def images(run):
    return set(EventAccumulator(str(run / "events")).Reload().Tags()["images"])


def decode(path):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def moved(recording, video_id, order, first):
    """The same motion from frame `first`, with the animals in another `order`."""
    tracks = recording.tracks
    xy = tracks.xy[first:, order]
    row = {"lab_id": "Copy", "video_id": video_id, "frames_per_second": 30}
    return Recording(row, Tracks(xy, tracks.mice[: len(order)], tracks.bodyparts), None)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One, two and three animals, two skeletons and three rates; 4 and 5 are copies from 3."""
    folder = tmp_path_factory.mktemp("study")
    setups = [(1, 25, PARTS), (2, 12, [*PARTS[:4], "body_center"]), (3, 30, PARTS)]
    made = [
        simulate_recording(
            seed=n, video_id=n, seconds=12, mice=n, fps=fps, bodyparts=parts, labeled=["rear"]
        )
        for n, fps, parts in setups
    ]
    copies = [moved(made[2], 4, [2, 0, 1], 32), moved(made[2], 5, [0, 1], 358)]
    mf.write_dataset(folder / "data", made + copies)
    run = mf.train_similar(folder / "data", folder / "run", TINY, progress=False, dim=64)
    mf.index_similar(run, folder / "data", folder / "i.h5", progress=False)
    return folder


# The model


def test_the_model_equals_plain_loops():
    model, generator = shaken(mf.SimilarityModel(6)), torch.Generator().manual_seed(1)
    clips = [torch.randn(*shape, 6, generator=generator) for shape in [(5, 3), (8, 2)]]
    stored = []
    for clip in clips:
        unit = clip / clip.norm(dim=-1, keepdim=True)
        raw = (unit @ model.focus).sigmoid()[..., None]
        stored.append(unit * raw / raw.square().mean(1, keepdim=True).sqrt())
    score = model(*(model.index_video(clip[None]) for clip in clips))
    assert float(score) == pytest.approx(plain_score(model, *stored), abs=1e-5)


SHAPES = st.lists(st.tuples(st.integers(1, 7), st.integers(1, 3)), min_size=1, max_size=3)


@settings(max_examples=25)
@given(SHAPES, SHAPES, st.sampled_from([0, 7, float("nan"), float("inf")]))
def test_padding_never_changes_a_score(queries, targets, filler):
    model, generator = shaken(mf.SimilarityModel(4)), torch.Generator().manual_seed(2)
    sides = [[torch.randn(*s, 4, generator=generator) for s in own] for own in (queries, targets)]
    indexed, masks = [], []
    for clips in sides:
        padded, mask, _ = mf.collate_eval((clip, None) for clip in clips)
        padded[~mask] = filler
        indexed.append(model.index_video(padded, mask))
        masks.append(mask)
    one, other = ([model.index_video(clip[None]) for clip in clips] for clips in sides)
    alone = torch.tensor([[float(model(q, t)) for t in other] for q in one])
    torch.testing.assert_close(model(*indexed, *masks), alone)


def test_encoding_has_no_seams(study):
    run = SimilarityRun.load(study / "run")
    source = open_source(study / "data")
    (stream,), samples = source.streams(1, run.encoder), count_samples(source.entries[1], 15)
    whole, *pieces = (torch.cat([*run.encode(stream, samples, n)]) for n in (None, 64, 45))
    assert len(whole) == 90
    for features in pieces:
        torch.testing.assert_close(features, whole, atol=2e-3, rtol=0)


# Searching


@pytest.mark.parametrize(("context", "other_videos"), [(0, False), (0.4, True), (0.4, False)])
def test_a_huge_shortlist_is_brute_force(tmp_path, context, other_videos):
    lengths = {1: 50, 2: 3, 3: 41}
    with feature_index(tmp_path, {k: drifting(n, k) for k, n in lengths.items()}, 2, hz=2) as index:
        options = {"context": context, "other_videos": other_videos, "shortlist": 10**9}
        hits = index.search(1, 8.75, 11.25, top=7, **options)  # steps 18 to 22
        stored = torch.from_numpy(index.features[:]).float().split([*lengths.values()])

    def around(steps, centre):
        near = (steps[max(centre - half, 0) : centre + half + 1] for half in (8, 30))
        return torch.stack([F.normalize(x.sum((0, 1)), dim=0) for x in near])

    moments = []
    for video, steps in zip(lengths, stored, strict=True):
        for centre in range(0, len(steps), 4):
            count = min(5, len(steps))
            first = min(max(centre - 2, 0), len(steps) - count)
            clips = stored[0][None, 18:23], steps[None, first : first + count]
            matrix = index.model.similarity_matrix(*clips)[0][0, 0]
            score = float(matrix.amax(0).mean() + matrix.amax(1).mean()) / 2
            alike = float((around(steps, centre) * around(stored[0], 20)).sum() / 2)
            if video == 1:  # all within 15 s of the query
                pooled = clips[0].sum((0, 1, 2)), steps[max(centre - 2, 0) : centre + 3].sum((0, 1))
                alike = min(alike, float(F.cosine_similarity(*pooled, dim=0)))
            moments.append((score + context * (alike - score), video, first, first + count))
    taken = [(0, 1, 0, 50) if other_videos else (0, 1, 18, 22)]
    for moment in sorted(moments, reverse=True):
        if not any(
            v == moment[1] and a < moment[3] + 2 and b > moment[2] - 2 for _, v, a, b in taken
        ):
            taken.append(moment)
    expected = np.array(taken[1:8])
    np.testing.assert_array_equal(hits[["video_id", "start_frame", "stop_frame"]], expected[:, 1:])
    np.testing.assert_allclose(hits["confidence"], expected[:, 0] / 2 + 0.5, atol=1e-3)


@pytest.mark.parametrize("fps", [6, 12, 25, 29.97, 120])
@pytest.mark.parametrize("seconds", [2, 2.5, 9])
def test_a_planted_copy_is_found_at_its_frames(tmp_path, fps, seconds):
    def film(steps):
        return steps[(np.arange(int((len(steps) - 1) / 6 * fps)) / fps * 6).round().astype(int)]

    source, other = drifting(150, 1), drifting(200, 2)
    other[100:170] = source[20:90]  # 80 steps later
    arrays = {"source": film(source), "other": film(other)}
    with feature_index(tmp_path, arrays, fps, hz=6, block=1, refined=False) as index:
        start = 5 - 0.5 / 6
        hit = index.search("source", start, start + seconds, top=1, shortlist=20).iloc[0]
    assert (hit.video_name, hit.confidence > 0.99) == ("other", True)
    every = 3 if seconds == 9 else 0  # a long query is tried on a coarser grid
    assert hit.start_frame == pytest.approx((start + 80 / 6) * fps, abs=0.51 + every / 6 * fps)
    assert hit.stop_frame - hit.start_frame == round(seconds * fps)


def test_an_index_among_its_features_is_not_read_as_features(tmp_path):
    feature_index(tmp_path, {1: drifting(50, 1)}).close()
    (tmp_path / "old.h5.parts").mkdir()
    (tmp_path / "old.h5.parts/left.h5").write_bytes((tmp_path / "i.h5").read_bytes())
    save_features(tmp_path / "more.h5", {2: drifting(80, 2)})
    held = mf.index_similar(feature_run(), tmp_path, tmp_path / "i.h5", fps=7.5, progress=False)
    assert held[["video_id", "n_frames"]].to_numpy().tolist() == [[1, 50], [2, 80]]


def test_the_shortlist_does_not_depend_on_its_pieces(tmp_path, monkeypatch):
    still = np.zeros((400, 2, 12), np.float32)
    still[..., 0] = 1  # every moment ties
    arrays = {1: drifting(500, 1), 2: still, 3: drifting(300, 3), 4: still}
    with feature_index(tmp_path, arrays) as index:
        for query in [(1, 5, 7), (3, 2, 14), (2, 30, 32)]:
            found = []
            for piece in (2**14, 64, 7):
                monkeypatch.setattr(searching, "_PIECE", piece)
                found.append(index.search(*query, top=3, shortlist=1))
                pd.testing.assert_frame_equal(found[-1], found[0])
            assert len(found[0]) == 3


@pytest.mark.parametrize(
    "query", [(2, 0, 2), (2, 10, 12), (2, 3, 3.01), (2, 0, 12), (3, 4, 7, 3, 1), (5, 0, 0.06)]
)
def test_hits_are_distinct_and_inside_their_videos(study, query):
    video, start, end, agent, target = (*query, None, None)[:5]
    with mf.SimilarityIndex(study / "i.h5") as index:
        hits = index.search(video, start, end, agent=agent, target=target, top=200, shortlist=1)
    videos = mf.load_dataset(study / "data", "train")
    assert set(hits["video_id"]) >= {2, 3, 4, 5} - {video}
    assert (hits["target_id"] != "self").all()
    assert hits["confidence"].is_monotonic_decreasing
    for video_id, own in hits.groupby("video_id"):
        spans = own[["start_frame", "stop_frame"]].to_numpy().tolist()
        fps = videos.video(video_id).fps
        if video_id == video:
            spans.append([round(start * fps), max(round(end * fps), round(start * fps) + 1)])
        edges = [0, *itertools.chain(*sorted(spans)), videos.video(video_id).n_frames]
        assert edges == sorted(edges)
        assert all(a < b for a, b in spans)


@pytest.mark.parametrize(("agent", "target"), list(itertools.permutations([1, 2, 3], 2)))
def test_a_copy_is_found_with_its_agent_and_target(study, agent, target):
    hits = mf.search_similar(study / "i.h5", 3, 5.4, 7.4, agent=agent, target=target, context=0)
    hit, now = hits.iloc[0], {3: "mouse1", 1: "mouse2", 2: "mouse3"}
    assert (hit.video_id, hit.agent_id, hit.target_id) == (4, now[agent], now[target])
    assert abs(hit.start_frame - (162 - 32)) <= 2


def test_seconds_are_the_films(study, tmp_path):
    """Both films lose two seconds of frames early on, and the copy begins 32 frames in."""
    made = []
    for video in mf.load_dataset(study / "data").subset([3, 4]):
        frames = np.arange(video.n_frames)
        times = (frames + 60 * (frames >= 20)) / 30
        made.append(Recording(video.row, video.tracks(), times=times))
    for video in mf.write_dataset(tmp_path / "data", made):  # the second is added to the first
        one = mf.load_dataset(tmp_path / "data").subset([video.video_id])
        mf.index_similar(study / "run", one, tmp_path / "i.h5", progress=False)
    hit = mf.search_similar(tmp_path / "i.h5", 3, 7.4, 9.4, agent=1, target=2, context=0).iloc[0]
    assert hit.video_id == 4
    assert abs(hit.start_frame - (162 - 32)) <= 2
    assert hit.start_s == pytest.approx(hit.start_frame / 30 + 2, abs=1e-3)
    assert hit.stop_s - hit.start_s == pytest.approx(2, abs=1e-3)
    assert len(mf.search_similar(tmp_path / "i.h5", 3, 13, 14, agent=1, target=2))


def test_hits_do_not_keep_the_side_file_of_the_bouts_that_they_replace(study, tmp_path):
    write_provenance(Provenance(methods="", thresholds={}), out := tmp_path / "hits.csv")
    mf.search_similar(study / "i.h5", 1, 1, 2, out)
    assert list(tmp_path.iterdir()) == [out]


# The index file

KILLED = """
import os, signal, sys
from mouse_feats.similarity import index

def dying(function, call):
    calls = []
    def wrapped(*args):
        calls.append(args)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args)
    return wrapped

if sys.argv[1] == "part":
    index._write_part = dying(index._write_part, 2)
else:
    arrays, step = index._arrays, dying(lambda pair: pair, 2)
    index._arrays = lambda paths: map(step, arrays(paths))
index.index_similar("run", sys.argv[2:], "i.h5", fps=10, progress=False)
"""


@pytest.fixture
def four(cli):
    feature_run().save("run")
    for k, name in enumerate("abcd"):
        save_features(f"{name}.h5", {name: drifting(60 + k, k)})
    cli("similar index run a.h5 b.h5 c.h5 d.h5 --fps 10 --out once.h5")
    return content("once.h5")


def test_adding_equals_indexing_at_once(cli, four):
    shutil.copy("b.h5", "renamed.h5")
    for files in ("a.h5", "a.h5 b.h5", "renamed.h5", "c.h5 d.h5"):
        said = cli(f"similar index run {files} --fps 10 --out i.h5")
    assert "holds 4 videos" in said
    assert content("i.h5") == four
    assert "holds 1 video," in cli("similar index run d.h5 --fps 10 --out i.h5 --overwrite")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("adding", "when", "left"),
    [(True, "copy", 0), (True, "part", 2), (False, "part", 3), (False, "copy", 0)],
)
def test_a_killed_index_loses_nothing(cli, four, tmp_path, monkeypatch, adding, when, left):
    files, search = "a.h5 b.h5 c.h5 d.h5", "similar search i.h5 --video a --start 0 --end 1"
    if adding:
        cli("similar index run a.h5 --fps 10 --out i.h5")
        before = content("i.h5")
    killed = subprocess.run([sys.executable, "-c", KILLED, when, *files.split()], check=False)
    assert killed.returncode == -signal.SIGKILL
    cli(search, None if adding else "was interrupted")
    assert not adding or content("i.h5") == before

    written, write = [], indexing._write_part
    monkeypatch.setattr(indexing, "_write_part", lambda *args: written.append(write(*args)))
    cli(f"similar index run {files} --fps 10 --out i.h5")
    assert (len(written), content("i.h5")) == (left, four)
    assert not [path for path in tmp_path.iterdir() if "part" in path.name]


def test_pose_needs_no_run_and_its_index_can_grow(cli, study, tmp_path):
    videos, state = mf.load_dataset(study / "data", "train"), torch.get_rng_state()
    (tmp_path / "pose").mkdir()  # as a folder of pose files is often called
    mf.index_similar("pose", videos.subset([3]), "p.h5", progress=False)
    assert torch.equal(state, torch.get_rng_state())
    assert "holds 5 videos" in cli(f"similar index pose {study}/data --out p.h5")
    hit = mf.search_similar("p.h5", 3, 5, 7, agent=1, target=2, context=0).iloc[0]
    assert hit[["video_id", "agent_id", "target_id"]].tolist() == [4, "mouse2", "mouse3"]
    assert abs(hit["start_frame"] - (150 - 32)) <= 8
    assert hit["confidence"] > 0.98  # which only the same encoder gives

    cli(f"similar index {study}/run {study}/data --out p.h5", "Give `pose` as RUN")
    cli(f"similar index pose {study}/data --out {study}/i.h5", "Give that run")
    shutil.copytree(study / "run", "pose", dirs_exist_ok=True)  # now it is a run's name
    mf.index_similar("pose", videos[:1], "run.h5", progress=False)
    with mf.SimilarityIndex("run.h5") as index:
        assert index.header.model == SimilarityRun.load(study / "run").checksum


def test_a_second_writer_is_refused(cli, four):
    with sole_writer("once.h5.parts"):
        cli("similar index run a.h5 --fps 10 --out once.h5 --overwrite", "Another process")
        cli("similar search once.h5 --video a --start 0 --end 1")
    assert content("once.h5") == four


def test_clear_errors(cli, four, study, tmp_path):
    def search(flags, error, index="once.h5"):
        cli(f"similar search {index} {flags}", error)

    for start, end in [(5, 7), (-1, 1), (2, 2), (3, 1), ("nan", 1), (0, "nan"), (0, "inf")]:
        search(f"--video a --start={start} --end {end}", "not inside video a, which lasts 6.00 s")
    query = "--start 0 --end 1 --video"
    search(f"{query} e", "has no video 'e'")
    search(f"{query} a --top 0", "top is 0")
    search(f"{query} a --context nan", "context nan")
    search(f"{query} a --agent mouse1", "knows no animals")
    search(f"{query} a --out once.h5", "is not a bouts file")
    search(f"{query} 3", "mouse1,mouse2, mouse1,mouse3", study / "i.h5")
    search(f"{query} 2 --agent mouse1 --target self", "--alone", study / "i.h5")
    assert not (tmp_path / "hits.csv").exists()

    feature_run(refined=False).save("other")
    cli("similar index other a.h5 --fps 10 --out once.h5", "made with another model")
    for name in ("tiny.toml", "b.h5"):
        before = (tmp_path / name).read_bytes()
        for flag in ("", "--overwrite"):
            cli(f"similar index run a.h5 --fps 10 --out {name} {flag}", "Check the path")
        search(f"{query} a", "Check the path", name)
        assert (tmp_path / name).read_bytes() == before
    cli("similar index run a.h5 --out i.h5", "Give --fps")
    cli(f"similar index run {study}/data --out i.h5", "the model reads features")
    cli("similar train a.h5 --fps 10 --alone --out new", "Leave out --alone")
    cli(f"predict {study}/run {study}/data --out b.csv", "run.json is not a")
    cli(f"similar train {study}/data --init {study}/run --out new", "run.json is not a")
    save_features("short.h5", {"short": drifting(1, 0)})
    cli("similar train short.h5 --fps 10 --out new", "too short")
    assert content("once.h5") == four

    cli("similar index run short.h5 --fps 10 --out short_index.h5")
    assert "0 hits" in cli("similar search short_index.h5 --video short --start 0 --end 0.1")
    assert read_bouts("hits.csv").empty
    with mf.SimilarityIndex("once.h5") as index:
        indexing.write_index("empty.h5", index.header, index.model, [], [], 1)
    search(f"{query} a", "is empty", "empty.h5")
    cli("similar index run a.h5 b.h5 c.h5 d.h5 --fps 10 --out empty.h5")
    assert content("empty.h5") == four


# Each source, from training to clips


def test_pose_alone_from_a_pretrained_run(cli, study, tmp_path):
    small = {"steps": 2, "batch_size": 2, "model": {"width": 8, "depth": 2, "members": 1}}
    start = mf.pretrain(study / "data", "start", small, progress=False)
    cli(f"similar index start {study}/data --out i.h5", "not a mouse_feats similarity_run")
    cli(f"similar train {study}/data --out run --config tiny.toml --init start --alone")
    ours, theirs = SimilarityRun.load("run").encoder.network, start.networks[0]
    biases = (network.members[0].enter.bias.cpu() for network in (ours, theirs))
    torch.testing.assert_close(*biases, atol=0.006, rtol=0)  # two small steps away
    assert images(tmp_path / "run") == TAGS | FRAMES

    cli(f"similar index run {study}/data --out i.h5")
    cli("similar search i.h5 --video 3 --start 5.4 --end 7.4 --agent 3 --target self --context 0")
    hits = read_bouts("hits.csv")
    assert (len(hits), set(hits["target_id"])) == (10, {"self"})
    assert hits.loc[0, ["video_id", "agent_id"]].tolist() == [4, "mouse1"]
    cli("similar search i.h5 --video 1 --start 5 --end 5.2 --top 1 --other-videos")
    assert "1 clip " in cli(f"clips {study}/data hits.csv --out clips --pad-seconds 0")


def test_video_files_and_their_clips(cli, tmp_path):
    def film(name, shade, seed):
        frames = np.random.default_rng(seed).integers(0, 255, (40, 4, 8, 3), np.uint8)
        frames[:, :, :2] = (shade + 2 * np.arange(40))[:, None, None, None]  # says where it is
        write_video(frames.repeat(8, 1).repeat(8, 2), f"films/{name}.mp4", 10)

    shades = {"10": 0, "2": 40, "monday/cage": 80, "tuesday/cage": 120, "007": 160}
    for seed, (name, shade) in enumerate(shades.items()):
        film(name, shade, seed)
    cli("similar train films --out run --config tiny.toml")
    assert images(tmp_path / "run") == TAGS | FRAMES
    cli("similar index run films/2.mp4 films/10.mp4 --out i.h5")
    assert "holds 5 videos" in cli("similar index run films --out i.h5")
    search = "similar search i.h5 --start 1 --end 1.3 --other-videos --top 100 --video"
    cli(f"{search} cage", "has several 'cage'")
    cli(f"{search} films/monday/cage.mp4")
    assert not pd.read_csv("hits.csv")["video_path"].str.contains("monday").any()
    cli(f"{search} 2")
    hits = read_bouts("hits.csv").drop_duplicates("video_id")
    assert sorted(hits["video_name"]) == ["007", "10", "cage", "cage"]
    hits.to_csv("hits.csv", index=False)

    shutil.move("films", "moved")
    cli("clips moved hits.csv --out clips --pad-seconds 0")
    for clip in read_clips("clips").itertuples():
        shade = shades[clip.video_path.replace("\\", "/").split("films/")[-1][:-4]]
        shown = decode(f"clips/{clip.file}")[:, 150:300, 20:100].mean((1, 2, 3))
        frames = np.arange(clip.start_frame, clip.stop_frame)
        np.testing.assert_allclose(shown, shade + 2 * frames, atol=3)
        assert clip.video_name in ("007", "10", "cage")


@pytest.mark.slow
def test_the_films_of_a_dataset(cli):
    mf.simulate_dataset("data", videos_per_lab=1, test_videos_per_lab=0, seconds=2, render=True)
    cli("similar train data --source video --out run --config tiny.toml")
    cli("similar index run data --out i.h5")
    cli("similar search i.h5 --video 101 --start 0.5 --end 1 --top 2 --other-videos")
    for videos in ("data", "data/videos"):
        assert "2 clips" in cli(f"clips {videos} hits.csv --out clips --overwrite --pad-seconds 0")


def test_features_with_a_dataset_of_their_ids(cli, study, tmp_path):
    save_features("own/a.h5", {3: drifting(360, 3)[:, 0], 4: drifting(328, 4)[:, 0]})
    cli("similar train own --fps 30 --out run --config tiny.toml")
    assert images(tmp_path / "run") == TAGS
    cli("similar index run own --fps 30 --out i.h5")
    cli("similar search i.h5 --video 3 --start 1 --end 1.2 --top 1 --other-videos")
    cli(f"clips {study}/data hits.csv --out clips --pad-seconds 0")
    assert read_clips("clips")["video_id"].tolist() == [4]


@pytest.mark.slow
def test_the_help_examples_work_on_the_demo_data(cli, capsys):
    mf.simulate_dataset("demo/data", videos_per_lab=1, test_videos_per_lab=1, seconds=25)
    for step in ("train", "index", "search"):
        with pytest.raises(SystemExit):
            build_parser().parse_args(["similar", step, "--help"])
        example = capsys.readouterr().out.rpartition("mouse-feats ")[2]
        said = cli(example + " --config tiny.toml" * (step == "train"))
    assert "Wrote 10 hits" in said


# Training


def test_training_learns_to_ignore_what_flickers(tmp_path):
    rng = np.random.default_rng(0)
    steady, flicker = rng.standard_normal((20, 1, 4)), rng.standard_normal((20, 20, 20))
    arrays = dict(enumerate(np.concatenate([steady.repeat(20, 1), flicker], -1)))
    path = save_features(tmp_path / "own.h5", arrays)
    settings = {"steps": 20, "batch_size": 16, "dim": 24, "lr": 0.03, "hz": 2, "shift": 4}
    run = mf.train_similar(path, tmp_path / "run", settings, fps=2, progress=False)
    lengths = run.encoder.map.weight.detach().norm(dim=0)  # all 1 at the start
    assert lengths[:4].mean() > 1.3 * lengths[4:].mean()


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("features", 0),
        ("features", 1),
        pytest.param("pose", 0, marks=pytest.mark.slow),
        pytest.param("pose", 1, marks=pytest.mark.slow),
        pytest.param("video", 0, marks=pytest.mark.slow),
    ],
)
def test_resuming_is_exact(study, tmp_path, monkeypatch, kind, workers):
    videos, options = study / "data", {"steps": 8, "save_every": 3, "num_workers": workers}
    if kind == "features":
        videos, options["fps"] = save_features(tmp_path / "own.h5", {1: drifting(60, 1)}), 10
    elif kind == "video":
        frames = np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8)
        videos = write_video(frames, tmp_path / "film.mp4", 10)

    def train(name, **more):
        return mf.train_similar(videos, tmp_path / name, TINY, progress=False, **options, **more)

    forward, steps = _SimilarityPipeline.forward_views, []

    def failing(self, batch, state):
        steps.append(state.step)
        if len(steps) == 5:
            raise RuntimeError("the power failed")
        return forward(self, batch, state)

    whole = train("whole")
    monkeypatch.setattr(_SimilarityPipeline, "forward_views", failing)
    with pytest.raises(RuntimeError, match="power"):
        train("broken")
    with pytest.raises(DataError, match="interrupted run"):
        train("broken")
    assert train("broken", resume=True).checksum == whole.checksum
    assert steps[5:] == [3, 4, 5, 6, 7]


@pytest.mark.slow
def test_two_processes(cli, study):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = f"-m mouse_feats similar train {study}/data --out run --config tiny.toml --device cpu"
    done = subprocess.run(
        torchrun + command.split(), capture_output=True, text=True, timeout=300, check=False
    )
    assert (done.returncode, done.stdout.count("similar index")) == (0, 1), done.stderr
    assert "holds 5 videos" in cli(f"similar index run {study}/data --out i.h5")
