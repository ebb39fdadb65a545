import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mabe_rows import recording_like

from mouse_feats.core.errors import DataError
from mouse_feats.data.bouts import Behavior, check_bouts
from mouse_feats.data.dataset import load_dataset
from mouse_feats.data.motion import simulate_motion
from mouse_feats.data.simulate import simulate_dataset, simulate_recording
from mouse_feats.data.video import parse_labeled
from mouse_feats.data.writer import write_dataset

PARTS = ["nose", "body_center", "tail_base", "ear_left", "tail_tip"]
NOSE, CENTER, TAIL, LEFT_EAR = range(4)
EXACT = {"bodyparts": PARTS, "jitter_cm": 0, "dropped": 0, "pix_per_cm": 1}


@pytest.fixture(scope="module")
def exact():
    """Three mice at 30 fps, in centimetres and with no noise."""
    return simulate_recording(seed=1, seconds=240, mice=3, arena_cm=(50, 50), **EXACT)


def during(recording, action):
    """The agent's and the target's pose, as complex [frames, parts], in each bout of `action`."""
    pose = recording.tracks.xy @ [1, 1j]
    bouts = recording.bouts[recording.bouts["action"] == action]
    assert len(bouts) >= 5
    for bout in bouts.itertuples():
        agent, target, _ = Behavior.parse(bout.agent_id, bout.target_id, action)
        span = pose[bout.start_frame : bout.stop_frame]
        yield span[:, agent - 1], span[:, target - 1]


def typical(recording, action, measure):
    return np.median([np.mean(measure(*both)) for both in during(recording, action)])


def speed(mouse):
    return 30 * abs(np.diff(mouse[:, CENTER]))


def facing(mouse, other):
    return np.cos(
        np.angle((other[:, CENTER] - mouse[:, CENTER]) / (mouse[:, NOSE] - mouse[:, TAIL]))
    )


def test_chaser_and_chased_run_alike_and_differ_by_place(exact):
    chaser = typical(exact, "chase", lambda a, t: speed(a))
    assert chaser > 18
    assert typical(exact, "chase", lambda a, t: speed(t)) == pytest.approx(chaser, rel=0.25)
    assert typical(exact, "chase", facing) > 0.7
    assert typical(exact, "chase", lambda a, t: facing(t, a)) < -0.3


def test_labels_describe_the_pose(exact):
    def reach(a, t):
        return abs(a[:, [NOSE]] - t[:, :4]).min(1)

    def length(a, _):
        return abs(a[:, NOSE] - a[:, TAIL])

    def closing(a, t):
        return -30 * np.diff(abs(a[:, CENTER] - t[:, CENTER]))

    assert typical(exact, "sniff", reach) < 2.5
    assert typical(exact, "attack", reach) < 2.5
    assert typical(exact, "sniff", lambda a, t: speed(a)) < 4
    assert typical(exact, "attack", lambda a, t: speed(a)) > 5
    assert typical(exact, "approach", closing) > 8
    assert typical(exact, "selfgroom", lambda a, t: speed(a)) < 2
    lengths = [typical(exact, action, length) for action in ("rear", "selfgroom", "approach")]
    assert lengths == sorted(lengths)


def test_left_is_left_in_a_picture(exact):
    pose = exact.tracks.xy @ [1, 1j]
    forward, ear = (pose[..., k] - pose[..., CENTER] for k in (NOSE, LEFT_EAR))
    assert ((ear / forward).imag < 0).mean() > 0.95  # facing right, its left is up: smaller y


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.integers(1, 4), st.sampled_from([(30, 20), (40, 40), (120, 60)]))
def test_motion_is_possible(seed, mice, arena):
    recording = simulate_recording(seed=seed, seconds=30, mice=mice, arena_cm=arena, **EXACT)
    xy = recording.tracks.xy
    assert (xy > 0).all()
    assert (xy < [recording.row["video_width_pix"], recording.row["video_height_pix"]]).all()
    pose = xy @ [1, 1j]
    assert 30 * abs(np.diff(pose, axis=0)).max() < 120  # cm a second
    gaps = abs(pose[:, :, None, CENTER] - pose[:, None, :, CENTER]) + 99 * np.eye(mice)
    assert (gaps.min(axis=(1, 2)) < 2).mean() < 0.01
    for _, own in check_bouts(recording.bouts).groupby("agent_id"):  # one thing at a time
        assert (own["start_frame"].to_numpy()[1:] >= own["stop_frame"].to_numpy()[:-1]).all()
        assert own["stop_frame"].max() <= len(xy)


@pytest.mark.parametrize("fps", [10, 120])
def test_noise_is_as_asked_and_points_drop_in_runs(fps):
    setup = {"seconds": 90, "fps": fps, "pix_per_cm": 10}
    true = simulate_recording(**setup, jitter_cm=0, dropped=0).tracks.xy
    noisy = simulate_recording(**setup, jitter_cm=0.2, dropped=0.1).tracks.xy
    assert np.nanstd(noisy - true) == pytest.approx(2, rel=0.03)
    lost = np.isnan(noisy[..., 0])
    assert lost.mean() == pytest.approx(0.1, rel=0.2)
    assert 0.2 < lost.sum() / (lost[1:] & ~lost[:-1]).sum() / fps < 0.4  # seconds a run


def test_an_undirected_label_covers_both_directions():
    setup = {"seconds": 60, "labeled": ["sniff"], "seed": 2}
    directed = simulate_recording(**setup).bouts
    either = simulate_recording(**setup, undirected=["sniff"])
    assert set(directed["agent_id"]) == {"mouse1", "mouse2"}
    assert either.row["behaviors_labeled"] == ["mouse1,mouse2,sniff"]
    pd.testing.assert_frame_equal(
        either.bouts, directed.assign(agent_id="mouse1", target_id="mouse2")
    )


def test_three_labs_label_only_what_they_list_and_groups_differ(tmp_path):
    train = simulate_dataset(tmp_path, test_videos_per_lab=1)
    test = load_dataset(tmp_path, "test")
    assert (len(train), len(test)) == (12, 3)
    assert not set(train.table["video_id"]) & set(test.table["video_id"])
    for column in ("frames_per_second", "pix_per_cm_approx", "body_parts_tracked"):
        assert train.table[column].nunique() == 3
    assert {len(video.tracks().mice) for video in test} == {2, 3, 4}
    assert len({video.tracks().xy[:9].tobytes() for video in (*train, *test)}) == 15
    seconds = {"control": 0, "treated": 0}
    for video in train:
        assert str(video.fact("simulated")) == "True"
        for _, *names, start, stop in video.bouts().itertuples(index=False):
            assert Behavior.parse(*names) in video.labeled
            seconds[video.fact("condition")] += (
                (names[2] == "selfgroom") * (stop - start) / video.fps
            )
    assert seconds["treated"] > 1.5 * seconds["control"] > 0
    with pytest.raises(DataError, match="holds a dataset already"):
        simulate_dataset(tmp_path)


def test_a_seed_fixes_every_file(tmp_path):
    def files(name, seed):
        root = tmp_path / name
        simulate_dataset(root, seed=seed, videos_per_lab=1, test_videos_per_lab=0, seconds=5)
        return [path.read_bytes() for path in sorted(root.rglob("*.parquet"))]

    assert files("a", 1) == files("b", 1) != files("c", 2)


def test_every_real_mabe_setup_can_be_simulated(shared, tmp_path):
    table = pd.read_csv(shared / "data/mabe/train.csv")
    table["absent"] = table["mouse4_strain"].isna() & table["behaviors_labeled"].str.contains("4")
    assert table["absent"].any()
    rows = table.drop_duplicates(["lab_id", "body_parts_tracked", "frames_per_second", "absent"])
    actions = {b.action for row in table.to_dict("records") for b in parse_labeled(row)}
    assert not simulate_recording(seconds=20, labeled=sorted(actions)).bouts.empty
    recordings = [recording_like(row, seconds=1) for row in rows.to_dict("records")]
    assert len({video.bodyparts for video in write_dataset(tmp_path, recordings)}) == 9


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"fps": 0}, "fps is 0"),
        ({"seconds": float("nan")}, "seconds is nan"),
        ({"seconds": 1e12}, "the limit is"),
        ({"seed": -1}, "seed is -1"),
        ({"mice": 0}, "mice is 0"),
        ({"dropped": 1}, "dropped is 1"),
        ({"arena_cm": (5, 40)}, "cannot hold"),
        ({"bodyparts": ["snout"]}, "no 'snout'"),
        ({"bodyparts": []}, "Choose from"),
        ({"labeled": ["fly"]}, "do not 'fly'"),
        ({"labeled": ["mouse1,self,sniff"]}, "done to another"),
        ({"labeled": ["mouse1,mouse2,rear"]}, "rear is solo"),
        ({"undirected": ["rear"]}, "not labelled for a pair"),
        ({"rates": {"rear": -1}}, "rate of rear"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(DataError, match=message):
        simulate_recording(**setting)


@pytest.mark.parametrize(
    "action", ["approach", "sniff", "attack", "chase", "rear", "selfgroom", "run"]
)
def test_a_rate_of_zero_removes_an_action(action):
    def done(rates):
        return {bout[0].action for bout in simulate_motion(3, 90, rates=rates).bouts}

    assert action in done({action: 3}) - done({action: 0})
