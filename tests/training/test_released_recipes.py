"""A released recipe's name keeps its settings."""

import json
from pathlib import Path

import pytest

from timm_lipshift.training import TrainConfig, load_config

RECIPES = json.loads((Path(__file__).parents[1] / "formats" / "recipes-0.2.json").read_text())


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_keeps_its_settings(name):
    overrides = [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in RECIPES[name].items()]
    assert load_config(name, ["data.generated=x"]) == load_config(
        TrainConfig(), ["data.generated=x", *overrides]
    )
