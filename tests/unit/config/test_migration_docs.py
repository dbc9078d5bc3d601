"""docs/guides/migrating.md stays true to the config."""

import re
from pathlib import Path

import pytest

from rollmesh.config.errors import table_of
from rollmesh.config.load import load_config
from rollmesh.config.schema import Config
from rollmesh.rewards.validation import validate_reward

PAGE = (Path(__file__).parents[3] / "docs/guides/migrating.md").read_text()
CONFIGS = re.findall(r"```toml\n(.*?)```", PAGE, re.S)


@pytest.mark.parametrize(("place", "style"), [*enumerate(["trl", "verl", "slime", "areal"])])
def test_each_systems_config_is_valid(tmp_path, place, style):
    (tmp_path / "config.toml").write_text(CONFIGS[place])
    for key, reward in load_config(tmp_path / "config.toml").rewards.items():
        validate_reward(reward, key)
        assert {call.style for call in reward.calls} == {style}


def test_every_key_in_our_column_exists():
    ours = " ".join(row.split("|")[2] for row in re.findall(r"^\|.*", PAGE, re.M))
    keys = re.findall(r"`([a-z]+)\.(\w+)", ours)
    assert len(keys) > 100
    for table, key in keys:
        if table != "kwargs":
            assert key in table_of(Config.model_fields[table].annotation).model_fields, (table, key)


def test_the_areal_config_turns_thinking_off_as_areal_does(tmp_path):
    (tmp_path / "config.toml").write_text(CONFIGS[3])
    assert load_config(tmp_path / "config.toml").data.chat_template_kwargs == {
        "enable_thinking": False
    }
