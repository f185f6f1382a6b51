"""The cards in hub_cards/ are true of the weights in the package."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from hub_support import run_snippets

from timm_lipshift.data.readers import npz
from timm_lipshift.hub import CardRecord, render_card
from timm_lipshift.hub.records import RADII, cards_folder, describe, measure_accuracy
from timm_lipshift.models import class_names
from timm_lipshift.models.shipped import BACKBONE, SHIPPED
from timm_lipshift.training import load_config

CIFAR10_TEST = os.environ.get("CIFAR10_TEST_NPZ")


def figures_of(accuracy):
    return [accuracy.images, accuracy.clean, *(at.vra for at in accuracy.certified)]


@pytest.fixture(scope="module", params=SHIPPED)
def shipped(request):
    """A checkpoint's record, and the model that its card's snippet loads and proves."""
    name = request.param
    record = CardRecord.read(cards_folder() / f"{name}.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LIPSHIFT_HUB_NAMESPACE", raising=False)
        names = run_snippets(render_card(record))
    assert record.name == name and names["name"] in record.classes
    return record, names["model"]


def test_there_is_a_card_for_each_checkpoint_and_no_other():
    expected = {f"{name}.{suffix}" for name in SHIPPED for suffix in ("json", "md")}
    assert {path.name for path in cards_folder().iterdir()} == expected


def test_shipped_weights_load_offline_and_certify(shipped):
    record, model = shipped
    side = SHIPPED[record.name].side
    assert model.img_size == (side, side) and not class_names(model)[0].isdigit()
    with warnings.catch_warnings(action="error"):
        assert (model.certify(torch.rand(2, 3, side, side)).radius > 0).all()
    if record.name.startswith("lipshift_t.cifar10_"):
        assert sum(weight.numel() for weight in model.parameters()) == 60_518_698


def test_a_card_is_its_rendered_record_and_describes_the_loaded_weights(shipped):
    record, model = shipped
    assert (cards_folder() / f"{record.name}.md").read_text(encoding="utf-8") == render_card(record)
    found = describe(model, record.name, SHIPPED[record.name].path)
    assert found.lipschitz == pytest.approx(record.lipschitz, rel=1e-3)
    facts = found.model_fields_set - {"lipschitz"}
    assert found.model_dump(include=facts) == record.model_dump(include=facts)


def test_a_card_is_complete_and_its_recipes_exist(shipped):
    record, _ = shipped
    assert record.accuracy.images == (12_450 if record.name.startswith(BACKBONE) else 10_000)
    assert tuple(at.eps for at in record.accuracy.certified) == RADII
    assert record.dataset and record.hardware and record.note
    assert [load_config(stage.recipe) for stage in record.stages]
    if same_as := SHIPPED[record.name].same_as:  # whose card has the attack on this file
        other = CardRecord.read(cards_folder() / f"{same_as}.json")
        assert (record.file_sha256, record.stages) == (other.file_sha256, other.stages)
        assert figures_of(record.accuracy) == pytest.approx(figures_of(other.accuracy), abs=2e-3)
        return
    least = {"lipshiftv2_nano.cifar10": 500, "lipshift_t.cifar10_v1": 32}.get(record.name, 100)
    assert record.attack and record.attack.tightness, "run benchmarks/cards.py NAME --attack FILE"
    assert record.attack.images >= least and record.attack.weights_sha256 == record.weights_sha256


@pytest.mark.skipif(not CIFAR10_TEST, reason="set CIFAR10_TEST_NPZ to an .npz of the test images")
@pytest.mark.parametrize("shipped", ["lipshiftv2_nano.cifar10", "lipshift_t.cifar10"], indirect=True)
def test_the_cifar10_cards_are_measured_again(shipped):
    record, model = shipped
    stated, again = record.accuracy, measure_accuracy(model, npz.read_file(Path(CIFAR10_TEST)), "test")
    assert figures_of(again) == pytest.approx(figures_of(stated), abs=2.5e-4)  # two may round the other way
