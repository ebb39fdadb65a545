"""Changes to one setting of a nested config, against plain dicts."""

import pytest

from mouse_feats.batching.file_loader import DatasetConfig
from mouse_feats.behavior.config import TrainConfig
from mouse_feats.core.errors import DataError

TOML = """
[model]
width = 24
[features_config]
frames_in_window = 11
[aug.time_stretch_config]
apply_prob = 0.125
"""


@pytest.fixture(params=["file", "object", "dict"])
def given(request, tmp_path):
    (path := tmp_path / "f.toml").write_text(TOML)
    config = TrainConfig.from_toml(path)
    forms = {"file": path, "object": config, "dict": config.model_dump(exclude_unset=True)}
    return forms[request.param]


def test_a_change_keeps_the_other_settings_at_every_depth(given):
    expected = TrainConfig.resolve(given).model_dump()
    expected["model"]["members"] = 1
    expected["features_config"]["window_len_seconds"] = 2
    config = TrainConfig.resolve(
        given,
        model={"members": 1},
        features_config={"window_len_seconds": 2},
        aug={"time_stretch_config": {}},
    )
    assert config.model_dump() == expected
    assert (config.model.width, config.aug.time_stretch_config.apply_prob) == (24, 0.125)
    assert config.model.model_fields_set == {"width", "members"}


def test_a_part_can_be_switched_off_and_a_misspelt_setting_is_refused(given):
    config = TrainConfig.resolve(given, aug={"time_stretch_config": None})
    assert config.aug.time_stretch_config is None
    with pytest.raises(DataError, match="Did you mean 'members'"):
        TrainConfig.resolve(given, model={"member": 1})


def test_what_was_changed_in_place_is_kept():
    config = TrainConfig()
    config.aug.time_stretch_config.apply_prob = 0.125
    assert TrainConfig.resolve(config, aug={}).aug.time_stretch_config.apply_prob == 0.125


def test_a_setting_that_is_a_dict_is_replaced():
    config = DatasetConfig(datapath={"a": "one"})
    assert list(DatasetConfig.resolve(config, datapath={"b": "two"}).datapath) == ["b"]
