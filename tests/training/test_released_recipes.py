"""A released recipe's name keeps its settings."""

import json
from pathlib import Path

import pytest

from timm_lipshift.training import TrainConfig, load_config

RECIPES = json.loads((Path(__file__).parents[1] / "formats" / "recipes-0.2.json").read_text())
# These are for general use, and made no shipped weights.
WITH_INPUT_FILTER = {
    *("demo", "lipshift_compact", "lipshift_compact_tiny_imagenet"),
    *(f"lipshiftv2_{size}" for size in ("pico", "half_hour", "nano", "tiny", "small", "base")),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_keeps_its_settings(name):
    overrides = [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in RECIPES[name].items()]
    overrides += ["model.input_filter=true"] * (name in WITH_INPUT_FILTER)
    released = load_config(TrainConfig(), ["data.generated=x", *overrides])
    assert load_config(name, ["data.generated=x"]).model_dump() == released.model_dump()
