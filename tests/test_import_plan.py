"""Import's plan: dry runs, the film's time and pixels, copies, and facts that change later."""

import shutil
import warnings
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_import import DLC, labels, pose, rows, run, snapshot

import mouse_feats as mf
from mouse_feats.cli import main
from mouse_feats.data.film import film_tracks, open_film
from mouse_feats.data.video import Video
from mouse_feats.formats import entries
from mouse_feats.formats.facts import covered_frames, scored_cells
from mouse_feats.formats.footage import usual_clock
from mouse_feats.formats.importer import open_videos

DROPPED = np.delete(np.arange(360), np.s_[100:160])  # the 300 frames that a camera kept


def film(path, stamps=range(300), *, rate=30, size=(256, 16), aspect=1, codec="libx264"):
    """A black film whose frames are shown at `stamps`, in units of 1 / `rate` seconds."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate)
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        for stamp in stamps:
            frame = av.VideoFrame.from_ndarray(np.zeros((*size[::-1], 3), np.uint8))
            frame.pts, frame.time_base = int(stamp), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def table(folder, *lines, name="facts.txt"):
    (path := folder / name).write_text("\n".join(lines) + "\n")
    return path


def quietly(*args, **settings):
    with warnings.catch_warnings(action="error", category=mf.DataWarning):
        return run(*args, **settings)


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, capsys):
    pose(tmp_path, "day1"), pose(tmp_path, "day2")
    labels(tmp_path, "day1", "a,,x,0,1", ",,away,6,10")
    argv = ["import", str(tmp_path), "--labels", str(tmp_path), "--out", str(tmp_path / "set")]
    argv += ["--fps", "30", "--unscored", "away"]
    assert main([*argv, "--dry-run"]) == 0
    planned = capsys.readouterr().out
    assert not (tmp_path / "set").exists()
    assert "6.0 s of 10.0 s scored (60%)" in planned
    assert "In all, 6.0 s of 20.0 s scored (30%)" in planned
    assert main(argv) == 0
    assert capsys.readouterr().out == planned.replace("Would write", "Wrote")

    before = snapshot(tmp_path / "set")
    labels(tmp_path, "day1", "a,,x,0,2", ",,away,6,10")
    assert main([*argv, "--dry-run"]) == 1
    assert "differs in its labels. Pass --overwrite" in capsys.readouterr().out
    assert main([*argv, "--dry-run", "--overwrite"]) == 0
    assert "to be replaced: day1" in capsys.readouterr().out
    assert snapshot(tmp_path / "set") == before


def test_every_error_is_told_with_the_notes_that_explain_it(tmp_path):
    files = [pose(tmp_path, name) for name in ("m1", "m2", "m3")]
    scored = [labels(tmp_path, "m1", "a,,x,8,9"), labels(tmp_path, "m2", "z,,x,0,1")]
    scored.append(labels(tmp_path, "m4", "a,,x,0,1"))
    asked = {"labels": scored, "videos": film(tmp_path / "m1.mp4"), "fps": 60}
    with pytest.raises(mf.DataError) as caught:
        run(tmp_path, files, **asked)
    for text in ("m4.csv pairs with none", "up to frame 540", "subject 'z'", "60 by --fps, 30 by"):
        assert text in str(caught.value)
    plan = mf.import_files(files, tmp_path / "set", dry_run=True, **asked)
    assert (len(plan.errors), [step.video.name for step in plan.steps]) == (3, ["m3"])
    assert not (tmp_path / "set").exists()


def test_a_video_with_no_points_does_not_stop_the_others(tmp_path):
    pose(tmp_path, "out")
    nest = table(tmp_path, "frame,bodypart,x,y", "0,nose,,", "1,nose,,", name="nest.csv")
    with (
        pytest.warns(mf.DataWarning, match="no tracked point: nest"),
        open_videos(tmp_path, None, "test", {}, fps=30) as videos,
    ):
        assert [video.name for video in videos] == ["out"]
    with pytest.raises(mf.DataError, match="holds no points"):
        run(tmp_path, nest)


def test_a_models_names_may_be_absent_and_a_users_may_not(tmp_path):
    path, model = pose(tmp_path, "m1"), {"rename_parts": {"top": "neck", "snout": "tip"}}
    with open_videos(path, None, "test", model, fps=30, rename_parts={"tailbase": "end"}) as videos:
        assert videos[0].bodyparts == ("tip", "end")
    with (
        pytest.raises(mf.DataError, match="'tailbas', which no file has"),
        open_videos(path, None, "test", model, fps=30, rename_parts={"tailbas": "end"}),
    ):
        pass


@pytest.mark.parametrize(("fps", "container"), [(None, "mp4"), (30, "mkv"), (29.97, "mp4")])
def test_labels_land_by_the_films_timestamps(tmp_path, fps, container):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,6,7")
    filmed = film(tmp_path / f"day.{container}", DROPPED)
    done = mf.import_files(path, tmp_path / "set", labels=scored, videos=filmed, fps=fps)
    (video,) = done.dataset
    assert rows(video)[0][3:] == [120, 150]
    assert (video.fps, video.fact("video_duration_sec")) == pytest.approx((30, 12), abs=0.01)
    assert "uneven" in str(done)

    filmed.unlink()
    labels(tmp_path, "day", "a,,x,8,9")
    (video,) = quietly(tmp_path, path, labels=scored, fps=fps, overwrite=True)
    assert rows(video)[0][3:] == [180, 210]
    assert_allclose(video.clock.times, DROPPED / 30, atol=0.001)


def test_a_rate_that_contradicts_the_film_gives_an_even_clock(tmp_path):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,3,4")
    with pytest.warns(mf.DataWarning, match="60 by --fps, 30 by its video"):
        (video,) = run(
            tmp_path, path, labels=scored, videos=film(tmp_path / "day.mp4", DROPPED), fps=60
        )
    assert rows(video)[0][3:] == [180, 240]
    assert_allclose(video.clock.times, np.arange(300) / 60)


@given(st.sampled_from([10, 25, 29.97, 60, 120]), st.sets(st.integers(1, 998), max_size=200))
def test_the_usual_rate_survives_dropped_frames_and_rounding(fps, lost):
    times = np.round(np.delete(np.arange(1000), sorted(lost)) / fps, 3)
    assert usual_clock((len(times) - 1) / times[-1], times).fps == pytest.approx(fps, rel=0.01)


def test_a_film_that_states_no_rate_needs_one(tmp_path):
    path, bare = pose(tmp_path, "day"), film(tmp_path / "day.mjpeg", codec="mjpeg")
    with pytest.raises(mf.DataError, match="Pass --fps"):
        run(tmp_path, path, videos=bare, fps=None)
    (video,) = quietly(tmp_path, path, videos=bare, fps=30)
    assert video.clock.seconds(300) == pytest.approx(10)


def test_a_stitched_file_is_extended_to_its_film(tmp_path):
    whole, filmed = pose(tmp_path, "day", frames=240), film(tmp_path / "day.mp4")
    stitched = whole.rename(tmp_path / f"day{DLC}_el.csv")
    xy = quietly(tmp_path, stitched, videos=filmed)[0].tracks().xy
    assert np.isnan(xy).all((1, 2, 3)).tolist() == [False] * 240 + [True] * 60


@pytest.mark.parametrize(("width", "stretch"), [(256, 2), (128, 1)])
def test_pixels_are_made_square_once(tmp_path, width, stretch):
    # The x of 100 to 230 fits the narrow film only as it is displayed, so it is square already.
    path, wide = pose(tmp_path, "day"), film(tmp_path / "day.mp4", size=(width, 16), aspect=2)
    plain = run(tmp_path / "plain", path)[0].tracks().xy
    (video,) = quietly(tmp_path, path, videos=wide)
    assert_array_equal(video.tracks().xy, plain * [stretch, 1])
    assert (video.fact("pixel_aspect"), video.fact("video_width_pix")) == (2, width)
    assert_array_equal(film_tracks(video).xy, plain * [stretch / 2, 1])
    assert open_film(video, film_tracks(video), "skip it").size == (16, width)
    assert mf.import_files(path, video.root, fps=30).steps[0].verb == "keep"


def test_points_outside_the_picture_are_reported(tmp_path):
    small = film(tmp_path / "day.mp4", size=(64, 48))
    with pytest.warns(mf.DataWarning, match="outside the picture of day.mp4, which is 64 x 48"):
        (video,) = run(tmp_path, pose(tmp_path, "day"), videos=small)
    with pytest.raises(mf.DataError, match="points lie outside"):
        open_film(video, film_tracks(video), "skip it")


@pytest.mark.parametrize("other", ["dose_1.5", "dose_1_5", "dose_1_day2"])
def test_labels_of_a_video_with_a_longer_name_are_not_taken(tmp_path, other):
    header = "Observation id,Media file name,Subject,Behavior,Behavior type,Start (s),Stop (s)"
    events = [f"obs1,D:/{other}.mp4,a,x,STATE,1,2", "obs2,D:/sham.mp4,a,x,STATE,3,4"]
    scored = table(tmp_path, header, *events, name="boris.csv")
    with pytest.warns(mf.DataWarning, match=f"No pose file .*{other}"):
        dose, sham = run(tmp_path, [pose(tmp_path, n) for n in ("dose_1", "sham")], labels=scored)
    assert (dose.bouts(), rows(sham)[0][3:]) == (None, [90, 120])


def test_an_exact_name_beats_a_longer_one(tmp_path):
    pose(tmp_path, "m1")
    labels(tmp_path, "m1_day3", "a,,x,3,4")
    with pytest.warns(mf.DataWarning, match="m1_day3 is taken for the video m1"):
        run(tmp_path / "alone", tmp_path, labels=tmp_path)
    labels(tmp_path, "m1", "a,,x,1,2")
    with pytest.warns(mf.DataWarning, match="m1_day3.csv pairs with none"):
        assert rows(run(tmp_path, tmp_path, labels=tmp_path)[0])[0][3:] == [30, 60]


def test_a_file_for_each_subject_is_joined_and_one_for_each_rater_is_not(tmp_path):
    path = pose(tmp_path, "m1")
    each = [labels(tmp_path, "m1_a", "a,,x,1,2"), labels(tmp_path, "m1_b", "b,,y,3,4")]
    pairs = table(tmp_path, "pose,labels", *(f"{path.name},{file.name}" for file in each))
    for k, how in enumerate([{"labels": each}, {"pairs": pairs}]):
        assert rows(quietly(tmp_path / str(k), path, **how)[0]) == [
            ["mouse1", "mouse2", "x", 30, 60],
            ["mouse2", "mouse1", "y", 90, 120],
        ]
    with pytest.raises(mf.DataError, match="score the same video"):
        run(tmp_path, path, labels=[each[0], labels(tmp_path, "m1_js", "a,,x,1,3")])


@pytest.mark.parametrize(
    ("stem", "name"),
    [("labels.v001.slp.251121_101500.predictions", "cage1"), ("proofread", "proofread")],
)
def test_a_sleap_file_pairs_by_the_film_that_it_names(tmp_path, stem, name):
    sio = pytest.importorskip("sleap_io")
    video, skeleton = sio.Video("D:/cage1.mp4", open_backend=False), sio.Skeleton(["nose"])
    points = [sio.Instance.from_numpy(np.array([[k + 1.0, 5]]), skeleton) for k in range(60)]
    frames = [sio.LabeledFrame(video, k, [one]) for k, one in enumerate(points)]
    sio.save_slp(sio.Labels(frames), str(path := tmp_path / f"{stem}.slp"))
    asked = {"labels": labels(tmp_path, "cage1", ",,x,1,2")}
    asked |= {"videos": film(tmp_path / "cage1.mp4", range(60))}
    (found,) = run(tmp_path, path, facts=table(tmp_path, "video_name,group", "cage1,ko"), **asked)
    assert (found.name, rows(found)[0][3:], found.fact("group")) == (name, [30, 60], "ko")


def test_a_copy_in_another_split_is_found_without_reading_the_other_videos(tmp_path, monkeypatch):
    files, read, whole = [pose(tmp_path, f"m{k}") for k in range(4)], [], Video.tracks
    run(tmp_path, files)
    copy = shutil.copy(files[2], tmp_path / "new.csv")
    monkeypatch.setattr(Video, "tracks", lambda video: read.append(video.name) or whole(video))
    with pytest.warns(mf.DataWarning, match=r"new is the same recording as video 3 \(m2\) in an"):
        run(tmp_path, copy, split="test", min_confidence=0.4, drop_parts=["snout"])
    assert read == ["m2"]


def test_tracks_that_are_not_kept_in_memory_are_read_again(tmp_path, monkeypatch):
    path, asked = pose(tmp_path, "day"), {"min_confidence": 0.5, "drop_animals": ["a"]}
    kept = run(tmp_path / "kept", path, **asked)[0].tracks().xy
    monkeypatch.setattr(entries, "_KEPT_BYTES", 0)
    assert_array_equal(run(tmp_path, path, **asked)[0].tracks().xy, kept)


def test_a_dataset_with_digests_takes_the_same_files_and_new_facts(tmp_path):
    path, scored = pose(tmp_path, "day"), labels(tmp_path, "day", "a,,x,0,1")
    stored = run(tmp_path, path, labels=scored).table_path
    old = pd.read_csv(stored, dtype=str).drop(columns="track_order")
    old.assign(tracks_digest="crc1-2", import_digest="crc3").to_csv(stored, index=False)
    before = snapshot(stored.parent)
    quietly(tmp_path, path, labels=scored)
    assert snapshot(stored.parent) == before
    facts = table(tmp_path, "video_name,mouse2_sex", "day,f")
    with pytest.raises(mf.DataError, match="does not record the order"):
        mf.import_files(None, stored.parent, facts=facts)
    assert run(tmp_path, path, facts=facts)[0].fact("mouse2_sex") == "f"
    assert mf.import_files(None, stored.parent, facts=facts).steps[0].verb == "keep"


@pytest.mark.parametrize("how", ["alone", "repeat", "overwrite", "overwrite without labels"])
def test_facts_change_and_nothing_else_does(tmp_path, how):
    path = pose(tmp_path, "day", ("a", "toy", "b"))
    scored = labels(tmp_path, "day", "resident,,x,2,3")
    header = "Video_Name,Resident,Mouse1_Genotype,Mouse 3 genotype,mouse3_id,Trial start s,cage"
    asked = {"facts": table(tmp_path, header, "day,b,wt,ko,3.1,2,07"), "drop_animals": ["toy"]}
    (video,) = quietly(tmp_path, path, labels=scored, **asked)
    assert (video.fact("mouse1_genotype"), video.scored) == ("ko", ((60, 300),))

    before = snapshot(video.root)
    table(tmp_path, header, "day,b,+/+,-/-,3.10,1,")
    if how == "alone":
        assert main(["import", "--facts", str(asked["facts"]), "--out", str(video.root)]) == 0
    else:
        given_labels = () if "without" in how else scored
        quietly(tmp_path, path, labels=given_labels, overwrite="overwrite" in how, **asked)
    (video,) = mf.load_dataset(video.root)
    wanted = {"mouse1_genotype": "-/-", "mouse2_genotype": "+/+", "mouse1_id": "3.10", "cage": None}
    assert {column: video.fact(column) for column in wanted} == wanted
    assert (video.scored, video.names) == (((30, 300),), ["resident", "intruder"])
    assert [p.name for p, held in snapshot(video.root).items() if held != before[p]] == [
        "train.csv"
    ]


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("resident", "b", "may move its tracks or labels"),
        ("mouse1_name", "b", "may move its tracks or labels"),
        ("fps", "25", "may move its tracks or labels"),
        ("mouse3_sex", "f", "has 2 animals"),
        ("trial_start_s", "0:30", "starts at 30 s, and its video ends at 10 s"),
        ("pix_per_cm_approx", "many", "must be a number"),
        ("Scored frames", "[]", "which import fills in"),
    ],
)
def test_facts_that_cannot_hold_change_nothing(tmp_path, column, cell, message):
    root = run(tmp_path, pose(tmp_path, "day"), split="test").root
    before = snapshot(root)
    with pytest.raises(mf.DataError, match=message):
        mf.import_files([], root, facts=table(tmp_path, f"video_name,{column}", f"day,{cell}"))
    assert snapshot(root) == before


def test_a_trial_narrows_what_is_scored_and_gives_it_back(tmp_path):
    scored = labels(tmp_path, "day", "a,,x,2,3", ",,away,4,5", "a,,x,7,8")
    root = run(tmp_path, pose(tmp_path, "day"), labels=scored, unscored=["away"]).root
    for trial, wanted in [
        ("1,9", ((30, 120), (150, 270))),
        ("1,6", ((30, 120), (150, 240))),  # a bout shows that the scorer went on to 8 s
        (",", ((0, 120), (150, 300))),
    ]:
        facts = table(tmp_path, "video_name,trial_start_s,trial_stop_s", f"day,{trial}")
        assert mf.import_files(None, root, facts=facts).dataset[0].scored == wanted


spans = st.tuples(st.integers(0, 99), st.integers(1, 30)).map(lambda s: (s[0], min(sum(s), 100)))


@given(st.lists(st.booleans(), min_size=10, max_size=10), st.lists(spans, max_size=3), spans)
def test_no_trial_loses_a_label_or_what_was_covered(tens, bouts, trial):
    def mask(some):
        return np.array([any(start <= k < stop for start, stop in some) for k in range(100)])

    covered = [(10 * k, 10 * k + 10) for k, watched in enumerate(tens) if watched]
    row = {"lab_id": "a", "video_id": 1, "frames_per_second": 10, "cnt_frames": 100}
    video = Video.from_row(row | scored_cells(covered, bouts, trial, 100), Path(), "train")
    assert_array_equal(mask(covered_frames(video)), mask(covered))
    inside = mask([trial, *bouts])
    assert_array_equal(mask(video.scored)[inside], mask(covered)[inside])
    assert not mask(video.scored)[: inside.argmax()].any()


def test_settings_may_name_a_kind_of_an_action(tmp_path):
    header = "Observation id,Subject,Behavior,Modifiers,Behavior type,Start (s),Stop (s)"
    events = ["m1,a,sniff,nose,STATE,1,2", "m1,a,sniff,flank,STATE,3,4"]
    path, scored = pose(tmp_path, "m1"), table(tmp_path, header, *events, name="m1.csv")
    with pytest.raises(mf.DataError, match=r"names 'sniff \(flnak\)', which no file has"):
        run(tmp_path, path, labels=scored, drop_actions=["sniff (flnak)"])
    asked = {"drop_actions": ["sniff (flank)"], "rename_actions": {"sniff (nose)": "greet"}}
    assert rows(run(tmp_path, path, labels=scored, **asked)[0]) == [
        ["mouse1", "mouse2", "greet", 30, 60]
    ]


@pytest.mark.parametrize(
    ("kind", "asked"), [("simba", {"undirected": ["all"]}), ("ethovision", {})]
)
def test_one_file_gives_both_pose_and_labels(shared, tmp_path, kind, asked):
    folder = shared / "data/formats" / kind
    for k, given_path in enumerate([folder, *sorted(folder.iterdir())[:1]]):
        fps = 30 if kind == "simba" else None
        video = run(tmp_path / str(k), given_path, labels=given_path, fps=fps, **asked)[0]
        assert len(video.bouts())
        assert video.fact("pix_per_cm_approx") == (20 if kind == "ethovision" else None)


def test_a_videos_own_name_is_no_subject(tmp_path):
    path = pose(tmp_path, "day1_mouse2", ("resident", "intruder"))
    lines = (f"{k / 30:.3f},{int(30 <= k < 60)}" for k in range(300))
    scored = table(tmp_path, "time,attack", *lines, name="day1_mouse2.csv")
    with pytest.raises(mf.DataError, match="--agent"):
        run(tmp_path, path, labels=scored)
    (video,) = quietly(tmp_path, path, labels=scored, agent="resident")
    assert rows(video) == [["mouse1", "mouse2", "attack", 30, 60]]


@pytest.mark.parametrize(
    ("cells", "renames"),
    [("mouse1,sniff,3", {}), ("101,sniff,103", {"101": "mouse1", "103": "mouse3"})],
)
def test_a_number_may_be_a_boris_target(tmp_path, cells, renames):
    path = pose(tmp_path, "day", ("mouse1", "mouse2", "mouse3"))
    header = "Observation id,Subject,Behavior,Modifier #1,Behavior type,Start (s),Stop (s)"
    scored = table(tmp_path, header, f"day,{cells},STATE,1,2", name="day.csv")
    (video,) = run(tmp_path, path, labels=scored, rename_animals=renames)
    assert rows(video) == [["mouse1", "mouse3", "sniff", 30, 60]]


@pytest.mark.parametrize("animals", [("solo",), ("ind1", "ind2"), ("b", "a")])
def test_facts_of_animals_need_their_order_in_an_earlier_dataset(tmp_path, animals):
    path = run(tmp_path, pose(tmp_path, "day", animals)).table_path
    pd.read_csv(path, dtype=str).drop(columns="track_order").to_csv(path, index=False)
    facts = table(tmp_path, "video_name,mouse1_genotype", "day,KO")
    if animals == ("b", "a"):
        with pytest.raises(mf.DataError, match="does not record the order"):
            mf.import_files(None, path.parent, facts=facts)
    else:
        (video,) = mf.import_files(None, path.parent, facts=facts).dataset
        assert video.fact("mouse1_genotype") == "KO"


def test_a_dataset_with_two_mice_in_one_skeleton_keeps_them_so(tmp_path):
    parts = ("nose_1", "neck_1", "nose_2", "neck_2")
    run(tmp_path, pose(tmp_path, "day1", ["both"], parts=parts), animals=1)
    videos = run(tmp_path, pose(tmp_path, "day2", ["both"], parts=parts))
    assert [video.bodyparts for video in videos] == [parts] * 2


def test_an_encoding_in_a_name_is_no_other_video(tmp_path):
    scored = table(tmp_path, "video_name,action,start_s,stop_s", "rat1_h264.mp4,rear,1,2")
    (video,) = run(tmp_path, pose(tmp_path, "rat1", ["a"]), labels=scored)
    assert rows(video) == [["mouse1", "self", "rear", 30, 60]]
