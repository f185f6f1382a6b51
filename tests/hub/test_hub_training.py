"""`--push-to-hub`, from the check before training to the card."""

import json

from hub_support import assert_same_model, code_blocks
from huggingface_hub import ModelCard

from lipshift_cli import main
from timm_lipshift.hub import load_model
from timm_lipshift.models import open_model
from timm_lipshift.training import load_config

REPO = "alice/digits"


def train(output, *arguments):
    short = ["max_steps=5", "model.widths=[16,16]", "model.depths=[1,1]"]
    return main(
        ["train", "--config", "demo", "--output", str(output), "--push-to-hub", REPO, *arguments, *short]
    )


def test_a_run_is_pushed_with_its_own_figures_and_settings(hub, tmp_path):
    run = tmp_path / "run"
    assert train(run) == 0
    assert (run / "model/seen-images.npz").exists()
    assert set(hub.repos[REPO].files) == {"README.md", "config.json", "model.safetensors"}
    assert hub.repos[REPO].private and hub.repos[REPO].pushes == 1
    assert_same_model(open_model(f"hf-hub:{REPO}"), load_model(run / "model"))
    card, results = (
        hub.repos[REPO].files["README.md"].decode(),
        json.loads((run / "results.json").read_text()),
    )
    on_card = [result.metric_value for result in ModelCard(card).data.eval_results]
    assert on_card == [round(results[key], 6) for key in ("clean", "vra")]
    assert "Alpaydin" in card and str(tmp_path) not in card
    (tmp_path / "again.yaml").write_text(*code_blocks(card, "yaml"))
    assert load_config(tmp_path / "again.yaml") == load_config(run / "config.yaml")


def test_a_refused_token_stops_the_run_before_it_trains(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert train(tmp_path / "run") == 2
    assert "refused the token" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_failed_upload_keeps_the_export_for_a_later_push(hub, tmp_path, capsys):
    hub.broken = "commit"
    assert train(tmp_path / "run", "--public") != 0
    said = capsys.readouterr().err
    assert "server error 500" in said and f"{REPO} --public" in said and not hub.repos[REPO].private
    hub.broken = None
    assert main(["push", str(tmp_path / "run"), REPO]) == 0
    assert b"model-index" in hub.repos[REPO].files["README.md"]
