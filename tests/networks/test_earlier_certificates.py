"""What release 0.3 certified of a wrapped network still verifies, though today's record and proof differ."""

import json
from pathlib import Path

import pytest
import torch
from earlier_networks import NETWORKS, build, write_photos

from timm_lipshift.audit import verify
from timm_lipshift.errors import CheckFailedError

pytestmark = pytest.mark.filterwarnings("ignore:.*too small to certify")

STORED = Path(__file__).parents[1] / "formats/network-certificates-0.3.json"


@pytest.fixture
def check(tmp_path):
    write_photos(tmp_path / "photos")

    def check(name, model, edit=lambda content: None):
        edit(content := json.loads(STORED.read_text())[name])
        (tmp_path / "proof.json").write_text(json.dumps(content))
        return verify(tmp_path / "proof.json", model, tmp_path / "photos")

    return check


@pytest.mark.parametrize("name", NETWORKS)
def test_it_verifies_and_the_model_keeps_todays_proof(check, name):
    bounds = (model := build(name)).layer_bounds()
    assert all(image.radius for image in check(name, model).results)
    assert model.layer_bounds() == bounds


def test_a_frozen_model_and_an_exported_file_verify(check, tmp_path):
    check("our layers", build("our layers").frozen())
    frozen = build("blocks and an ensemble").frozen()
    program = torch.export.export(frozen, (torch.rand(2, 3, 4, 4),))
    torch.export.save(program, tmp_path / "net.pt2", extra_files={"classes.txt": "cat\ndog"})
    check("exported", tmp_path / "net.pt2")


def test_other_weights_and_larger_claims_still_fail(check):
    def larger(content):
        content["results"][0]["radius"] *= 1.001

    with pytest.raises(CheckFailedError, match="The radius of"):
        check("our head", model := build("our head"), larger)
    model.net[0].bias.data += 1
    with pytest.raises(CheckFailedError, match="The weights differ"):
        check("our head", model)
