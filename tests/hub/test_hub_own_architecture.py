"""A model that a user registers with timm, from training to a verified certificate."""

import json
import runpy
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import timm
from timm.models import _registry, build_model_with_cfg, register_model
from tiny_runs import assert_same_bits, before_step

from lipshift_cli import main
from timm_lipshift.hub import export_model
from timm_lipshift.models import open_model, weights_digest
from timm_lipshift.training.loop import Trainer

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_architecture.py"


@pytest.fixture(autouse=True)
def unregistered_afterwards(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(timm.list_models())
    yield
    sys.modules.pop(EXAMPLE.stem, None)
    for name in set(timm.list_models()) - before:
        forget(name)


def forget(name):
    _registry._clear_model_entries(name)
    del _registry._model_entrypoints[name]


def train(model, *more):
    return main(["train", "--model", model, "--data", "digits", "epochs=2", "batch_size=480", *more])


def test_the_example_learns():
    assert runpy.run_path(str(EXAMPLE), run_name="__main__")["results"]["vra"] > 0.8


def test_it_trains_resumes_is_pushed_and_its_certificate_verifies(hub, tmp_path, monkeypatch, capsys):
    assert train("foldnet") == 2 and "LIPSHIFT_IMPORT" in capsys.readouterr().err
    monkeypatch.setenv("LIPSHIFT_IMPORT", str(EXAMPLE))
    assert train("foldnet", "model.widths=[16,24]") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(3, partial(signal.raise_signal, signal.SIGINT)))
        assert train("foldnet", "model.widths=[16,24]", "--output", "broken") == 130
    assert main(["train", "--output", "broken", "--resume", "--push-to-hub", "alice/fold"]) == 0
    assert_same_bits(tmp_path / "broken", tmp_path / "runs/foldnet")

    model, card = open_model("hf-hub:alice/fold"), hub.repos["alice/fold"].files["README.md"].decode()
    assert weights_digest(model) == weights_digest(open_model("broken"))
    assert model.pretrained_cfg["crop_pct"] == 1 and model.stages[0][2].slope != -0.9
    assert "own architecture" in card and "name: foldnet" in card and "LipShiFT" not in card
    assert main(["certify", "hf-hub:alice/fold", "digits", "--limit", "20", "--output", "c.json"]) == 0
    assert main(["verify", "c.json"]) == 0
    assert train("broken", "max_steps=1") == 0

    monkeypatch.delenv("LIPSHIFT_IMPORT")
    forget("foldnet")
    capsys.readouterr()
    assert main(["verify", "c.json"]) == 2 and "LIPSHIFT_IMPORT" in capsys.readouterr().err


def registered(name, function):
    function.__name__ = name
    register_model(function)
    return name


def test_a_name_like_ours_is_still_the_users(tmp_path):
    cls = runpy.run_path(str(EXAMPLE))["FoldNet"]
    name = registered("lipshift_mine", lambda **kwargs: build_model_with_cfg(cls, "lipshift_mine", **kwargs))
    assert train(name, "max_steps=1") == 0
    export_model(timm.create_model(name), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architecture"] == name
    assert open_model(tmp_path, num_classes=3).num_classes == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda cls, pretrained, **_: cls(), "build_model_with_cfg"),
        (lambda cls, pretrained, **kwargs: cls(**kwargs), "build_model_with_cfg"),
        (
            lambda cls, pretrained, **kwargs: build_model_with_cfg(cls, "odd", False, **kwargs),
            "other weights",
        ),
        (lambda cls, **_: timm.create_model("test_resnet"), "no proven bound"),
    ],
)
def test_what_could_not_be_loaded_again_is_refused_before_training(tmp_path, capsys, build, message):
    cls = runpy.run_path(str(EXAMPLE))["FoldNet"]
    assert train(registered("odd", lambda **kwargs: build(cls, **kwargs))) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [("gone.py", "does not exist"), ("no_such_module", "No module named"), ("json.py", "Rename the file")],
)
def test_a_module_that_cannot_be_imported_is_named(monkeypatch, capsys, entry, message):
    Path("json.py").touch()
    monkeypatch.setenv("LIPSHIFT_IMPORT", entry)
    assert train("foldnet") == 2 and message in capsys.readouterr().err
