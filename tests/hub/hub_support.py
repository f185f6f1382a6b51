"""Small models and runs, and ways to read a card."""

import html
import json
import re
import runpy
from pathlib import Path

import torch
import yaml
from markdown_it import MarkdownIt
from reference import small_model

from timm_lipshift.hub import export_model
from timm_lipshift.models import class_names, weights_digest
from timm_lipshift.training import load_config

ROOT = Path(__file__).parents[2]
ODD_NAMES = ('<b>&"', "a|b `c` ```", "two\nlines\n```\n# heading", "ünï \u202e $x$")
NANO, TINY = "lipshiftv2_nano.cifar10", "lipshift_t.cifar10"


def exported(folder, family="lipshiftv2", **arguments):
    model = small_model(family, **arguments)
    export_model(model, folder, ODD_NAMES)
    return model


def write_run(folder, model=None, recipe="demo", overrides=(), **changes):
    """Leave what training leaves, with made-up figures."""
    config = load_config(recipe, overrides)
    results = {
        **{"images": 355, "eps": config.eps, "clean": 0.8125, "vra": 0.625, "split": "test"},
        **{"model": config.model.name, "data": config.data.source, "training_seconds": 600.0},
        "lipschitz": 1.0,
        "runtime": {"device": "cpu", "threads": 2},
        "weights_sha256": weights_digest(model) if model else None,
    }
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results | changes))
    (folder / "config.yaml").write_text(yaml.safe_dump(config.model_dump()))
    return folder


def cards_script(*arguments):
    return runpy.run_path(str(ROOT / "benchmarks/cards.py"))["main"](list(map(str, arguments)))


def assert_same_model(loaded, model, names=None):
    x = torch.rand(5, model.in_chans, *model.img_size)
    assert torch.equal(loaded.eval()(x), model(x))
    assert torch.equal(loaded.certify(x).radius, model.certify(x).radius) and model.certify(x).radius.any()
    assert loaded.lipschitz_constant() == model.lipschitz_constant()
    assert class_names(loaded) == (names or class_names(model))


def _markdown(card):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]), card.split("\n---\n", 1)[1]


def code_blocks(card, language):
    parser, body = _markdown(card)
    return [token.content for token in parser.parse(body) if token.type == "fence" and token.info == language]


def as_shown(card):
    """Give the HTML tags of the rendered card, in order, and the text that a reader sees."""
    parser, body = _markdown(card)
    page = parser.render(body)
    return re.findall(r"<(\w+)", page), html.unescape(re.sub(r"<[^>]*>", "", page))


def run_snippets(card):
    names = {}
    for snippet in code_blocks(card, "python"):
        exec(snippet, names)
    return names
