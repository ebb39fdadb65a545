"""Training on labels that were given a few seconds at a time. The videos are simulated."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from test_behavior import SMALL, recording, relabel

import mouse_feats as mf
from mouse_feats.behavior.labels import Timeline, read_labels
from mouse_feats.behavior.pipeline import LabelledWindows
from mouse_feats.behavior.preparation import load_labelled
from mouse_feats.data.bouts import BOUT_COLUMNS
from mouse_feats.data.provenance import read_provenance
from mouse_feats.data.spans import common_spans

pytestmark = pytest.mark.filterwarnings("ignore::mouse_feats.DataWarning")
QUICK = SMALL | {"steps": 4}


def unlabelled(root, count):
    "A dataset that looks for nothing, and the true bouts of its videos."
    made = [recording(k) for k in range(1, count + 1)]
    truth = pd.concat([one.bouts.assign(video_id=one.row["video_id"]) for one in made])
    bare = [replace(relabel(one, behaviors_labeled=None), bouts=None) for one in made]
    return mf.write_dataset(root, bare), truth[truth.action == "chase"][BOUT_COLUMNS]


def clips(ids, starts, **columns):
    rows = [{"video_id": k, "start_frame": a, "stop_frame": a + 90} for k in ids for a in starts]
    return pd.DataFrame(rows).assign(**columns)


def throughout(watched, action):
    return watched.assign(agent_id="mouse1", target_id="mouse2", action=action)[BOUT_COLUMNS]


@pytest.mark.parametrize("folds", [1, 2])
def test_an_audit_changes_nothing_of_a_run(tmp_path, folds):
    runs, audit = [], clips(range(1, 6), range(100, 1700, 400), probability=0.1)
    for k, said in enumerate([None, throughout(audit, "chase")]):
        videos, truth = unlabelled(tmp_path / f"data{k}", 5)
        mf.add_labels(videos, truth, clips(range(1, 5), range(0, 1700, 200)), actions="chase")
        mf.add_labels(videos, said, audit, actions="chase")
        runs.append(mf.train(videos, tmp_path / f"run{k}", folds=folds, **QUICK))
    assert runs[0].record == runs[1].record
    assert 5 not in runs[0].learnt.identities
    torch.testing.assert_close(
        *([n.state_dict() for n in r.networks] for r in runs), atol=0, rtol=0
    )


def test_an_audit_alone_is_refused(tmp_path):
    videos, truth = unlabelled(tmp_path / "data", 2)
    mf.add_labels(videos, truth, clips([1, 2], [0, 300], probability=0.1), actions="chase")
    with pytest.raises(mf.DataError, match="are an audit's"):
        mf.train(videos, tmp_path / "run", **QUICK)


def test_a_new_action_is_known_only_in_its_clips_and_windows_find_them(tmp_path):
    videos = mf.write_dataset(tmp_path, map(recording, (1, 2)))
    watched = clips([1], [0, 600, 1200], agent_id="mouse1", target_id="mouse2")
    mf.add_labels(videos, throughout(watched[:1], "nudge"), watched, actions="nudge")
    timeline, fps = Timeline(read_labels(videos), ["chase", "nudge"]), videos[0].fps
    np.testing.assert_allclose([timeline.seconds(k)[1] for k in (1, 0)], [90 / fps, 180 / fps])

    stray = pd.read_parquet(videos[0].annotation_path)  # a bout where nobody looked for it
    more = stray[stray.action == "nudge"].assign(start_frame=300, stop_frame=400)
    before = read_labels(videos)[0].bouts
    pd.concat([stray, more]).to_parquet(videos[0].annotation_path)
    assert read_labels(mf.load_dataset(tmp_path))[0].bouts == before

    config = mf.TrainConfig(batch_size=200, features_config=SMALL["features_config"])
    data = load_labelled(videos, config, torch.device("cpu"), None, False)
    centres = LabelledWindows(data.windows, timeline, data.config)[0]["labels"][:, 23, 1]
    assert (centres == 0).float().mean() > 0.1  # by time alone, it would be 0.0125


@pytest.mark.parametrize("count", [1, 2, 8])
def test_rounds_never_tune_on_what_was_trained_on(tmp_path, count):
    videos, truth = unlabelled(tmp_path / "data", count + 1)
    run, out, trained, sizes = None, tmp_path / "run", [], []
    for k in range(3):
        ids = range(1, count + 1)[: 5 if k == 0 else None]
        watched = clips(ids, range(100 * k, 1700, 300), reason="doubt")
        mf.add_labels(videos, truth, watched, actions="chase")
        if k == 2:
            mf.add_labels(videos, throughout(watched[::2], "nudge"), watched, actions="nudge")
        run = mf.train(videos, out, init=run and out, overwrite=True, **QUICK)
        learnt = run.learnt
        assert not learnt.tuned_on_seen
        if count > 3:
            trained += learnt.trained_videos
            assert not {*trained} & {*learnt.held_out_videos}
            sizes.append(len(learnt.held_out_videos))
        else:
            assert sorted(learnt.trained_videos) == [*ids]
            for key, spans in learnt.trained_frames.items():
                assert common_spans(spans, videos.video(key).scored) != [*videos.video(key).scored]
    assert sizes == sorted(sizes)
    assert run.config.actions == ["chase", "nudge"]

    bouts = mf.predict(out, videos, progress=False)
    found = read_provenance(bouts)
    assert len(found.videos) == count + 1
    assert all(one.behaviors or one.unlearnt for one in found.videos)
    for text in (repr(run), found.methods):
        assert "come from suggested clips, and are biased" in text


def test_clips_that_nobody_suggested_are_not_called_biased(tmp_path):
    videos, truth = unlabelled(tmp_path / "data", 1)
    mf.add_labels(videos, truth, clips([1], range(0, 1700, 200)), actions="chase")
    run = mf.train(videos, tmp_path / "run", **QUICK)
    assert (run.learnt.in_clips, run.learnt.suggested) == (["chase"], [])
    assert "biased" not in repr(run)


def test_a_rate_from_the_first_clips_is_chosen_again(tmp_path):
    videos, truth = unlabelled(tmp_path / "data", 1)
    watched, rates, run = clips([1], range(0, 1700, 200)), [], None
    brief = throughout(clips([1], range(10, 1700, 200)), "chase")
    for bouts in (brief.assign(stop_frame=brief.start_frame + 3), truth):
        mf.add_labels(videos, bouts, watched, actions="chase")
        run = mf.train(videos, tmp_path / "run", init=run, overwrite=True, steps=1, progress=False)
        rates.append(round(run.config.features_config.hz))
    assert rates == [30, 15]
