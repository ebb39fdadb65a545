"""Central lines whose errors are too small to move a trained model's score."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import mouse_feats as mf
from mouse_feats.behavior.inference import raw_outputs
from mouse_feats.data.bouts import Behavior
from mouse_feats.data.simulate import simulate_recording
from mouse_feats.lookup.bodies import PairWindows
from mouse_feats.seeker.layers import Trail
from mouse_feats.seeker.loaders import SeekerData
from mouse_feats.seeker.network import Crowd


class Clock:
    """A network that says yes from the 40th to the 69th of every hundred frames."""

    hz, reach, stride, code, n_features = 15, 6, 2, None, 2000

    def features(self, batch):
        return None

    def __call__(self, batch, features):
        phase = (batch["frame_times"] + 0.01) % 100
        return torch.where((phase >= 40) & (phase < 70), 9.0, -9.0)[None, ..., None]


@pytest.mark.parametrize(("fps", "seconds"), [(15, 10), (30, 150), (10, 150)])
def test_each_prediction_is_of_its_own_moment(tmp_path, fps, seconds):
    made = simulate_recording(seconds=seconds, fps=fps, bodyparts=["nose", "tail_base"])
    videos, chase = mf.write_dataset(tmp_path, [made]), Behavior(1, 2, "chase")
    features = {"bodyparts": ["nose", "tail_base"]}
    config = mf.TrainConfig(actions=["chase"], smooth_seconds=0, features_config=features)
    lookup = mf.FeaturesLookup(videos, config.features_config, config.aug, "cpu")
    found = raw_outputs([Clock()], config, PairWindows(lookup, videos), videos[0], [chase], ())
    said = found[chase]
    phase = np.arange(len(said)) * fps % 1500 / 15
    assert_array_equal(said > (said.min() + said.max()) / 2, (phase >= 40) & (phase < 70))


@pytest.mark.parametrize("batched", [False, True])
def test_masked_frames_count_as_absent_whatever_they_hold(batched):
    torch.manual_seed(0)
    model, query, target = mf.SimilarityModel(5), torch.randn(2, 6, 3, 5), torch.randn(2, 7, 3, 5)
    torch.nn.init.normal_(model.refine[-1].weight)
    masks = (torch.arange(6) < 4).expand(2, 6), (torch.arange(7) < 3).expand(2, 7)
    padded, real = model.similarity_matrix(query, target, *masks, batched=batched)
    cut, _ = model.similarity_matrix(query[:, :4], target[:, :3], batched=batched)
    torch.testing.assert_close(padded[..., :4, :3], cut)
    assert real.sum() == cut.numel()


def test_each_process_renders_scenes_of_its_own(tmp_path):
    config, names = mf.SeekerConfig(scenes=4, val_scenes=1, frames=8), []
    for rank in (0, 1):
        group = SimpleNamespace(rank=rank, world_size=2, device=torch.device("cpu"))
        (batch,) = SeekerData(config, [], tmp_path / str(rank), group).batches(0)
        names += batch["name"]
    assert len(set(names)) == 4


@pytest.mark.parametrize(("standing", "drawn"), [(0.0, True), (1.0, False)])
def test_a_mouse_in_sight_draws_the_belief_unless_a_rival_holds_it(standing, drawn, monkeypatch):
    seeker, (left, right) = mf.Seeker(8), torch.eye(8)[[1, 6]]
    monkeypatch.setattr(seeker, "advance", lambda trail, *_: trail.belief)
    monkeypatch.setattr(seeker, "sighted", lambda here: (40 * right - 20)[None])
    beliefs = torch.stack([0.5 * left + 0.5 * right, *[right] * 7])[None]
    standings = torch.tensor([1, standing] + [0] * 6).view(1, 8, 1)
    crowd = Crowd(Trail(beliefs, torch.zeros(1, 8, 16)), standings)
    trail, _ = seeker.walk(torch.zeros(1, 2, 1, 8, 8), crowd, backwards=False)
    assert (trail.belief[0, 0, 1, 6] > 0.5) == drawn
