"""A small model's bouts reach the right videos in `report`, `clips` and `export`. All simulated."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import mouse_feats as mf
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.provenance import read_provenance
from mouse_feats.data.simulate import simulate_recording

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.core.errors.DataWarning")
SMALL = {"steps": 30, "batch_size": 8, "lr": 0.01, "actions": ["sniff"]}
SMALL["model"] = {"width": 8, "depth": 1, "members": 1}
QUIET = {"progress": False}
OLD = Path(__file__).parent / "released/0.1.0"


def recording(k):
    own = simulate_recording(seed=k, seconds=20, video_id=k, video_name=f"cage{k}", dose=k % 2)
    return replace(own, bouts=None) if k > 10 else own


def write_pose(own, path):
    tracks = own.tracks
    levels = [["net"], [f"mouse{m}" for m in tracks.mice], tracks.bodyparts, ["x", "y"]]
    names = ["scorer", "individuals", "bodyparts", "coords"]
    columns = pd.MultiIndex.from_product(levels, names=names)
    pd.DataFrame(tracks.xy.reshape(len(tracks.xy), -1), columns=columns).to_csv(path)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run; twelve unlabelled videos; and two pose files, predicted as `b` and then `a`."""
    home = tmp_path_factory.mktemp("home")
    mf.train(
        mf.write_dataset(home / "data", map(recording, range(1, 5))), home / "run", SMALL, **QUIET
    )
    mf.write_dataset(home / "data", map(recording, range(11, 23)), "test")
    for name, k in (("a", 31), ("b", 32)):
        write_pose(recording(k), home / f"{name}.csv")
    fps = recording(1).row["frames_per_second"]
    mf.predict(home / "run", [home / "b.csv", home / "a.csv"], home / "loose.csv", fps=fps, **QUIET)
    for name in "ab":  # so that `a` has the id that `b` was given, if not the other way round
        mf.import_files(home / f"{name}.csv", home / "ab", fps=fps, **QUIET)
    for name in "ba":
        mf.import_files(home / f"{name}.csv", home / "ba", fps=fps, **QUIET)
    return home


def frames_by_name(bouts):
    return (bouts["stop_frame"] - bouts["start_frame"]).groupby(bouts["video_name"]).sum().to_dict()


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_files_imported_in_either_order_keep_their_results(home, tmp_path, order):
    videos, bouts = mf.load_dataset(home / order), home / "loose.csv"
    expected = frames_by_name(mf.read_bouts(bouts))
    assert expected["a"] != expected["b"]

    pairs = mf.report(videos, bouts, tmp_path / "r.html", **QUIET).tables["pairs"]
    frames = pairs.groupby("video_name")["total_s"].sum() * videos[0].fps
    assert frames.to_dict() == pytest.approx(expected)

    tables = mf.export_bouts(videos, bouts, tmp_path / "out", to="frames")
    assert {p.stem: pd.read_csv(p, index_col=0).sum().sum() for p in tables} == expected

    clips = mf.cut_clips(videos, bouts, tmp_path / "clips", count=1, pad_seconds=0, **QUIET)
    surest = mf.read_bouts(bouts).nlargest(1, "confidence")["video_name"].item()
    assert videos.video(clips["video_id"].item()).name == surest

    made = mf.report(home / order[::-1], bouts, tmp_path / "r.html", **QUIET)
    assert f"s in {surest}" in made.page.read_text("utf-8")  # the linked clip's title


def test_videos_that_were_never_predicted_are_left_out_after_an_edit(home, tmp_path):
    videos, file = mf.load_dataset(home / "data", "test"), tmp_path / "bouts.csv"
    bouts = mf.predict(home / "run", videos[:9], file, **QUIET)
    emptied = bouts["video_id"].iloc[0]
    bouts[bouts["video_id"] != emptied].iloc[1:].to_csv(file, index=False)

    with pytest.warns(mf.DataWarning, match="not run on them: videos 20, 21, 22"):
        made = mf.report(videos, file, tmp_path / "r.html", compare="dose", **QUIET)
    times = made.tables["animals"].groupby("video_id")["total_s"].sum()
    assert (times.index.tolist(), times[emptied]) == ([*range(11, 20)], 0)
    assert "not run on them: videos 20, 21, 22" in made.page.read_text("utf-8")
    assert "edited after prediction" in made.methods

    with pytest.warns(mf.DataWarning, match="not run on them"):
        (project,) = mf.export_bouts(videos, file, tmp_path / "out")
    observations = json.loads(project.read_text())["observations"]
    assert list(observations) == [f"cage{k}" for k in range(11, 20)]
    assert observations[f"cage{emptied}"]["events"] == []


def test_pose_files_go_straight_to_a_report(home, cli, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    Path("facts.csv").write_text("video_name,genotype\na,+/+\nb,-/-\n")
    command = f"report {home}/a.csv {home}/b.csv {home}/loose.csv --out r.html"
    cli(f"{command} --facts facts.csv --compare genotype")
    expected = frames_by_name(mf.read_bouts(home / "loose.csv"))
    pairs = pd.read_csv("r_tables/pairs.csv").groupby("video_name")["total_s"].sum()
    fps = recording(1).row["frames_per_second"]
    assert (pairs * fps).to_dict() == pytest.approx(expected, abs=1e-3)
    page = Path("r.html").read_text("utf-8")
    assert "Behaviour report: a, b" in page
    assert "against +/+" in page
    assert "scratch" not in page

    cli(f"{command} --compare genotype", "set of pose files has no column 'genotype'")
    cli(command.replace(f"{home}/b.csv", ""), "('b'), which the set of pose files lacks")
    cli(f"report {home}/ab {home}/loose.csv --out r.html --fps 5", "is for pose files")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("side_file", [None, "{"])
def test_a_run_stands_in_for_a_side_file_and_says_so(home, tmp_path, side_file):
    bouts = shutil.copy(home / "loose.csv", tmp_path)
    if side_file:
        (tmp_path / "loose.run.json").write_text(side_file)
    with pytest.warns(mf.DataWarning, match="no .run.json file to confirm"):
        made = mf.report(home / "ab", bouts, tmp_path / "r.html", run=home / "run", **QUIET)
    assert read_provenance(home / "loose.csv").methods in made.methods
    assert "[Say here" not in made.methods


def test_another_run_is_refused(home, tmp_path):
    assert mf.load_study(home / "ab", home / "loose.csv", run=home / "run").doubts == ()
    for bouts in (home / "loose.csv", pd.read_csv(home / "loose.csv")):
        with pytest.raises(mf.DataError, match="not the model that found these bouts"):
            mf.load_study(home / "ab", bouts, run=OLD / "run")


def test_a_side_file_of_version_1_gives_a_sound_report(tmp_path):
    videos = mf.load_dataset(OLD / "data", "test")
    made = mf.report(videos, OLD / "folded_bouts.csv", tmp_path / "r.html", **QUIET)
    bouts = pd.read_csv(OLD / "folded_bouts.csv")
    seconds = (bouts["stop_s"] - bouts["start_s"]).sum()
    assert made.tables["animals"]["total_s"].sum() == pytest.approx(seconds)
    assert "2 folds" in made.methods
    assert "edited" not in made.methods
    assert mf.load_study(videos, OLD / "folded_bouts.csv", run=OLD / "folded_run").trials

    worst = made.folder / "disagreements.csv"
    clips = mf.cut_clips(videos, worst, tmp_path / "clips", count=1, pad_seconds=0, **QUIET)
    assert len(clips.merge(pd.read_csv(worst), on=BOUT_COLUMNS)) == 1
    made = mf.report(videos, OLD / "folded_bouts.csv", tmp_path / "r.html", **QUIET)
    assert clips["file"].item() in made.page.read_text("utf-8")
