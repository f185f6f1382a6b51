"""The renderer, and the script that measures shipped checkpoints."""

import json
import re
import shlex

import numpy as np
import pytest
import torch
from hub_support import NANO, ODD_NAMES, TINY, as_shown, cards_script, code_blocks, exported, write_run
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import save_file

from timm_lipshift.audit import measure
from timm_lipshift.data import ImageSet
from timm_lipshift.errors import InputError
from timm_lipshift.hub import CardRecord, records, render_card
from timm_lipshift.hub.records import public_settings
from timm_lipshift.models import weights_digest
from timm_lipshift.training import load_config, shipped_configs
from timm_lipshift.training.config import flatten

ATTACK = {
    **{"images": 500, "eps": 36 / 255, "lipschitz": 1.0, "clean": 0.76, "vra": 0.66, "robust": 0.712},
    **{"broken_certificates": 0, "attacks": ["apgd-ce", "fab-t"], "weights_sha256": "a" * 64},
    "tightness": {"images": 120, "median": 0.61, "quartiles": [0.55, 0.68]},
}
RECORD = CardRecord(
    name=NANO,
    parameters=1234,
    input_size=(3, 32, 32),
    classes=("cat", "dog"),
    license="apache-2.0",
    lipschitz=1.0000001,
    weights_sha256="a" * 64,
    file_sha256="b" * 64,
    dataset="cifar10",
    accuracy={
        **{"split": "test", "images": 10_000, "clean": 0.7654},
        "certified": [{"eps": 36 / 255, "vra": 0.6543}, {"eps": 0.5, "vra": 0.25}],
    },
    attack=ATTACK,
    stages=[{"seconds": 1800, "recipe": "first"}, {"seconds": 60, "recipe": "second"}],
    hardware="two cores",
    note="All weights.",
)


def record_of(name):
    return CardRecord.read(records.cards_folder() / f"{name}.json")


def attack_file(folder, **changes):
    content = ATTACK | {"weights_sha256": record_of(NANO).weights_sha256} | changes
    (folder / "attack.json").write_text(json.dumps(content))
    return folder / "attack.json"


def test_a_card_has_hub_metadata_and_states_its_record():
    card = render_card(RECORD)
    data = ModelCard(card).data
    assert (data.library_name, data.license, data.datasets) == ("timm", "apache-2.0", ["uoft-cs/cifar10"])
    assert [
        (result.metric_name, result.metric_value, result.dataset_split) for result in data.eval_results
    ] == [
        ("Clean accuracy", 0.7654, "test"),
        ("Proven VRA at l2 36/255", 0.6543, "test"),
        ("Proven VRA at l2 0.5", 0.25, "test"),
    ]
    facts = [
        "10,000 test images of CIFAR-10",
        "| Clean | VRA at 36/255 | VRA at 0.5 |\n| --- | --- | --- |\n| 76.54% | 65.43% | 25.00% |",
        "| Images | Certified | Attacked | Clean | Broken certificates |",
        "| 500 | 66.0% | 71.2% | 76.0% | 0 |",
        "on 120 images: the proven radius is a median of 0.61",
        "is 1.00001.",  # rounded up
        "31 min (30 min + 60 s), on two cores",
        "train.py --config first\naccelerate launch train.py --config second\n",
        *("not the paper's weights", "Krizhevsky", "3×32×32", "All weights.", "a" * 64, "b" * 64),
    ]
    assert [fact for fact in facts if fact not in card] == []
    assert "hf-hub:" not in card and "pipeline(" not in card  # no repo holds these weights


def test_a_card_of_lopsided_data_leads_with_recall(tmp_path):
    model, labels = exported(tmp_path / "model"), torch.tensor([0] * 10 + [1, 2])
    model.head.fc.bias.data[0] += 99
    images = ImageSet(torch.zeros(12, 3, 8, 8, dtype=torch.uint8), labels, ODD_NAMES, torch.arange(12) // 2)
    cards = []
    for part in (images, images.subset([8, 10, 11])):
        run = write_run(tmp_path, model, **measure(model, part))
        found = RECORD.replace(weights_sha256=weights_digest(model), attack=None)
        cards.append(render_card(records.with_run(found, run / "model")))
    shown = as_shown(cards[0])[1]
    assert shown.index("33.3%") < shown.index("83.33%") and "6 groups" in shown and ODD_NAMES[1] in shown
    assert ModelCard(cards[0]).data.eval_results[0].metric_name == "Mean recall" and "ecall" not in cards[1]


@given(st.text(" \n\r\t`*_[]()<>&|#~$!\\\"'-=:/.a1é", min_size=1, max_size=30).filter(str.strip))
@example('<b>&" &amp; ![x](y) **z** _a_ `c` ~~d~~ <script>\n\n# heading\n---\n```\n| a | b |')
def test_users_text_stays_text(words):
    odd = RECORD.replace(
        classes=(words, *ODD_NAMES * 5), note=words, hardware=words, attack=ATTACK | {"attacks": [words]}
    )
    card = render_card(odd)
    (tags, shown), flat = as_shown(card), " ".join(words.split())
    assert tags == as_shown(render_card(RECORD))[0]
    assert f"What was trained. {flat}\n" in shown and f", on {flat}.\n" in shown and f"({flat})" in shown
    assert tuple(json.loads(*code_blocks(card, "json"))) == odd.classes and "\u202e" not in card


@pytest.mark.parametrize(
    "changes", [{"format_version": 2}, {"name": 'x")'}, {"dataset": "/home/me/photos"}, {"lipschitz": -1}]
)
def test_a_bad_record_is_named(tmp_path, changes):
    (tmp_path / "card.json").write_text(json.dumps(RECORD.model_dump() | changes))
    with pytest.raises(InputError, match=next(iter(changes))):
        CardRecord.read(tmp_path / "card.json")


def test_no_choice_in_a_shipped_recipe_is_taken_for_a_path():
    for recipe in shipped_configs():
        config = load_config(recipe, ["data.generated=null", "data.generated_count=null"]).model_dump()
        hidden = {
            key: flatten(config)[key] for key, value in public_settings(config).items() if value == "PATH"
        }
        assert all("/" in value for value in hidden.values()), hidden


def test_the_script_measures_the_weights_as_loaded(measured, tmp_path):
    model = records.open_packaged(NANO)
    # Plain colours spread the radii, and the model's own labels make most of them count.
    images = (torch.rand(60, 3, 1, 1) * 255).byte().expand(-1, -1, 32, 32)
    label, radius, _ = model.certify(images)
    truth = torch.cat([torch.arange(10), label[10:]])
    np.savez(tmp_path / "test.npz", image=images.numpy(), label=truth.numpy())
    assert cards_script(NANO, *measured) == 0
    record, right = record_of(NANO), label == truth
    expected = [(n / 255, int((right & (radius > n / 255)).sum()) / 60) for n in (36, 72, 108)]
    assert [(at.eps, at.vra) for at in record.accuracy.certified] == expected
    assert 1 > record.accuracy.clean == int(right.sum()) / 60 > expected[0][1] > expected[2][1]
    assert (record.lipschitz, record.note) == (model.lipschitz_constant(), f"All of {NANO}.")

    card = (records.cards_folder() / f"{NANO}.md").read_text(encoding="utf-8")
    assert card == render_card(record) and str(tmp_path) not in card


def test_the_commands_on_a_card_repeat_both_stages(measured, tmp_path):
    changed = ["epochs=3", "model.depths=[1, 2, 0, 1]", "optimizer.schedule=cosine", "optimizer.lr=1e-5"]
    local = [f"data.source={tmp_path}", "runtime.threads=7"]
    first = write_run(tmp_path / "a", recipe="lipshift_cpu", overrides=local)
    second = write_run(tmp_path / "b", recipe="lipshiftv2_nano", overrides=changed, training_seconds=30)
    stages = ["--run", first, "--recipe", "lipshift_cpu", "--run", second, "--recipe", "lipshiftv2_nano"]
    assert cards_script(TINY, *stages) == 0
    card = render_card(record_of(TINY))
    plain, altered = (shlex.split(line)[4:] for line in code_blocks(card, "bash")[0].splitlines())
    assert plain == ["lipshift_cpu"] and "(10 min + 30 s)" in card
    assert load_config(altered[0], altered[1:]) == load_config(second / "config.yaml")


def test_a_second_stage_starts_from_the_first_and_has_its_own_folder():
    stages = [
        {"seconds": 1, "recipe": "one", "settings": settings} for settings in ({}, {"model.name": "PATH"})
    ]
    assert "--config one --output runs/one-2 model.name=runs/one\n" in render_card(
        RECORD.replace(stages=stages)
    )


def test_an_attack_is_added_alone_and_lasts_as_long_as_the_weights(measured, stand_ins, tmp_path):
    before, attack = record_of(NANO), attack_file(tmp_path)
    assert cards_script(NANO, "--attack", attack) == 0
    assert record_of(NANO).attack.robust == 0.712 and record_of(NANO).replace(attack=None) == before
    assert cards_script(NANO, *measured) == 0 and record_of(NANO).attack

    weights = {name: tensor * 0.5 for name, tensor in records.open_packaged(NANO).state_dict().items()}
    save_file(weights, stand_ins[NANO].path)
    assert cards_script(NANO, "--attack", attack) == 1
    assert cards_script(NANO, *measured) == 0 and not record_of(NANO).attack and not record_of(NANO).note


def test_the_script_refuses_what_would_make_a_card_untrue(measured, tmp_path, capsys):
    before, labels = record_of(NANO), np.arange(10)

    def data(side=32, label=labels, **arrays):
        np.savez(tmp_path / "bad.npz", image=np.zeros((10, side, side, 3), np.uint8), label=label, **arrays)
        return "--data", tmp_path / "bad.npz"

    def refused(status, message, *arguments):
        assert cards_script(NANO, *arguments) == status
        assert re.search(message, capsys.readouterr().err) and record_of(NANO) == before

    refused(2, "other weights", "--attack", attack_file(tmp_path, weights_sha256="0" * 64))
    refused(1, "contradicts", "--attack", attack_file(tmp_path, broken_certificates=1))
    refused(1, "contradicts", "--attack", attack_file(tmp_path, robust=0.5))
    refused(2, "robust", "--attack", attack_file(tmp_path, robust=None))
    refused(2, "takes images of size", *data(side=16))
    refused(2, "10 classes, and the images have 5", *data(label=labels % 5))
    refused(2, "another order", *data(classes=before.classes[::-1]))
    refused(2, "not a recipe", "--run", tmp_path)
    refused(2, "one --recipe for each", "--run", tmp_path, "--recipe", "demo", "--recipe", "demo")
