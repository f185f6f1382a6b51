import json

from lipshift_cli import main
from timm_lipshift.models import open_model, weights_digest


def test_a_hub_repo_is_fine_tuned_with_its_own_head(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["max_steps=2", "model.widths=[16,16]", "model.depths=[1,1]"]
    assert main(["train", "--config", "demo", "--push-to-hub", "alice/digits", *small]) == 0
    assert main(["train", "--model", "hf-hub:alice/digits", "--data", "digits", "max_steps=2"]) == 0
    origin = json.loads((tmp_path / "runs/digits-tuned/results.json").read_text())["fine_tuned_from"]
    assert (origin["head"], origin["weights_sha256"]) == ("kept", weights_digest(open_model("runs/demo")))
