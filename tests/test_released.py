"""Programs and seeds that were written against a release go on working. `formats/` lists what it offered."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

from timm_lipshift.data import Batches, load_splits
from timm_lipshift.training import TrainConfig, load_config

FORMATS = Path(__file__).parent / "formats"
NAMES, RECIPES = (json.loads((FORMATS / f"{kind}-0.2.json").read_text()) for kind in ("names", "recipes"))


@pytest.mark.parametrize("module", NAMES)
def test_every_name_imports_and_takes_its_arguments(module):
    for name, arguments in NAMES[module].items():
        found = reduce(getattr, name.split("."), import_module(module))
        if arguments:
            now = [key for key in inspect.signature(found).parameters if key not in ("self", "cls")]
            in_order = [key for key in arguments.split() if key[0] != "*"]
            assert now[: len(in_order)] == in_order, name
            assert set(arguments.replace("*", "").split()) <= set(now), name


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_keeps_its_settings(name):
    overrides = [f"{key}={json.dumps(value).strip(chr(34))}" for key, value in RECIPES[name].items()]
    assert load_config(name, ["data.generated=x"]) == load_config(
        TrainConfig(), ["data.generated=x", *overrides]
    )


def test_a_seed_keeps_its_split_and_its_batches():
    splits = load_splits("digits")
    x, y = Batches(splits.train, batch_size=8, seed=1, crop_padding=1, flip=True, jitter=0.2, erase=2).batch(
        200
    )
    assert splits.validation.images.sum() == 145631 and y.tolist() == [2, 2, 3, 0, 6, 9, 6, 8]
    assert x[:, 0, 3, 3].tolist() == pytest.approx(
        [0.2732, 0.0, 0.3683, 0.0332, 0.0, 0.8874, 1.0, 1.0], abs=1e-4
    )
