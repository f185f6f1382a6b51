"""Certified top-k accuracy: fewer than k classes can reach the true one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import make_model

from lipshift_cli import main
from timm_lipshift.audit import evaluate, pgd_l2, read_certificate
from timm_lipshift.data import ImageSet

CLASSES = tuple("abcdef")


@pytest.fixture
def labelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = torch.randint(256, (90, 3, 8, 8), dtype=torch.uint8), torch.arange(90) % 6
    np.savez("set.npz", image=images.numpy(), label=labels.numpy(), classes=CLASSES)
    return make_model("model", CLASSES), ImageSet(images, labels, CLASSES)


def ranks(logits, labels):
    return (logits >= logits.gather(1, labels[:, None])).sum(1)


def test_it_is_what_the_margins_give_by_hand_and_survives_an_attack(labelled):
    (model, images), eps = labelled, 0.1
    x, labels = images.images / 255, images.labels
    logits = model(x).detach().double()
    rivals = ranks(logits + eps * model.margin_lipschitz()[labels], labels) - 1
    found = evaluate(model, images, eps, top_k=3)
    assert found["top_k_vra"] == int((rivals < 3).sum()) / 90 > found["vra"]
    assert found["top_k_clean"] == int((ranks(logits, labels) <= 3).sum()) / 90 > found["top_k_vra"]
    assert ranks(model(pgd_l2(model, x, labels, eps)), labels)[rivals < 3].max() <= 3
    one = evaluate(model, images, eps, top_k=1)
    assert (one["top_k_clean"], one["top_k_vra"]) == (one["clean"], one["vra"])


def test_the_command_gives_the_same_and_verify_proves_it_again(labelled, capsys):
    assert (
        main(["certify", "model", "set.npz", "--top-k", "3", "--eps", "0.1,0.3", "--output", "c.json"]) == 0
    )
    assert "certified top-3 accuracy" in capsys.readouterr().out
    for row in read_certificate("c.json").summary.all_radii():
        assert row.top_k_vra == evaluate(*labelled, row.eps, top_k=3)["top_k_vra"]
    assert main(["verify", "c.json"]) == main(["report", "c.json"]) == 0
    assert "top 3" in Path("report.html").read_text(encoding="utf-8")
    content = json.loads(Path("c.json").read_text())
    content["results"][0]["top_k_radius"] += 1e-4
    Path("c.json").write_text(json.dumps(content))
    assert main(["verify", "c.json"]) == 1 and "top-k radius" in capsys.readouterr().err


def test_bad_input_is_named(labelled, capsys):
    np.savez("bare.npz", image=labelled[1].images.numpy())
    for data, k, cause in [
        ("set.npz", "6", "from 1 to 5"),
        ("set.npz", "0", "from 1 to 5"),
        ("bare.npz", "2", "no labels"),
    ]:
        assert main(["certify", "model", data, "--top-k", k]) == 2 and cause in capsys.readouterr().err
