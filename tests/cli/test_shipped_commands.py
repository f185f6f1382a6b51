"""Every shipped model, and each form of the replaced ones, goes through every command that takes a model."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lipshift_cli import main
from timm_lipshift.audit import Predictor, adversarial, attack
from timm_lipshift.hub import push
from timm_lipshift.models.shipped import SHIPPED, default_tag

# The larger sizes of the paper's family are placed from the files of `lipshift_t`, and take long.
OWN_FILES = [
    name for name, entry in SHIPPED.items() if not entry.same_as or name == "lipshift_t_light.cifar10"
]
# A replaced file of the same form as another takes the same paths, so the first of each form stands in.
FORMS = {(name.partition(".")[0], *SHIPPED[name].arguments): name for name in reversed(OWN_FILES)}.values()
# The tests of the cards load and certify the replaced tags that are left out here.
NAMES = [name for name in SHIPPED if name in FORMS or not re.search(r"_v\d+$", name)]
# Tracing for ONNX takes longer than all else together, so only each variant's default is exported.
TRACED = [name for name in OWN_FILES if name.endswith("." + default_tag(name.partition(".")[0]))]
# Scales stay as they are, since a step would wake every inactive block, and those take a minute to prove.
ONE_STEP = "max_steps=1 optimizer.gain_lr=0 runtime.compile=false"


def make_photos(name):
    classes = SHIPPED[name].pretrained_cfg()["label_names"][:2]
    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)):
        (folder := Path("photos", classes[index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_model_goes_through_every_command(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(name)
    assert main(["certify", name, "photos", "--output", "c.json"]) == 0
    assert json.loads(Path("c.json").read_text())["summary"]["images"] == 6
    if name not in OWN_FILES:
        return
    # Only what grows with the number of steps, or needs a server, is cut short.
    monkeypatch.setattr(adversarial.minimum_norm_l2, "__defaults__", (2,))
    monkeypatch.setattr(attack, "autoattack_l2", lambda model, x, *_: x)
    monkeypatch.setattr(push, "check_name_and_token", lambda repo: None)
    monkeypatch.setattr(push, "check_push_access", lambda repo, *_: repo)
    monkeypatch.setattr(push, "_commit", lambda _, record, repo: push.render_card(record, repo))
    for command in (
        "verify c.json",
        "report c.json",
        f"attack {name} photos --limit 1",
        f"calibrate {name} photos --threshold 0.01 --output ruled",
        f"push {name} me/model",
        *[f"export {name} model.onnx"] * (name in TRACED),
        f"train --model {name} --data photos --output run {ONE_STEP}",
    ):
        assert main(command.split()) == 0, command
    assert Predictor("ruled").abstention.threshold == 0.01
    assert json.loads(Path("run/results.json").read_text())["fine_tuned_from"]["source"] == name
