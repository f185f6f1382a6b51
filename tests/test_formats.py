"""What an earlier release wrote must open in this one. Add a folder for each new format; never edit one.

Each run in `formats/` holds its checkpoint from one epoch before the end, and its final export and results.
"""

import json
import shutil
from pathlib import Path

import pytest

from lipshift_cli import main
from timm_lipshift.audit import evaluate
from timm_lipshift.data import load_splits
from timm_lipshift.hub import load_model

RUNS = sorted(Path(__file__).parent.glob("formats/*/*"))
each_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")


def figures(run):
    results = json.loads((run / "results.json").read_text())
    return {key: results[key] for key in ("images", "eps", "lipschitz", "clean", "vra")}


@each_run
def test_an_export_gives_the_figures_it_gave(run):
    assert evaluate(load_model(run / "model"), load_splits("digits").test) == pytest.approx(
        figures(run), rel=0.01
    )


@each_run
def test_a_config_and_checkpoint_resume_to_the_same_end(run, tmp_path):
    shutil.copytree(run / "checkpoint", tmp_path / "checkpoint")
    assert main(["train", "--config", str(run / "config.yaml"), "--output", str(tmp_path), "--resume"]) == 0
    assert figures(tmp_path) == pytest.approx(figures(run), rel=0.02, abs=0.02)
    histories = [json.loads((folder / "results.json").read_text())["history"] for folder in (run, tmp_path)]
    assert [epoch["loss"] for epoch in histories[1]] == pytest.approx(
        [epoch["loss"] for epoch in histories[0]], rel=0.01
    )


def test_a_certificate_written_on_another_machine_verifies():
    formats = Path(__file__).parent / "formats"
    assert main(["verify", str(formats / "certificate-1.json"), "--model", str(formats / "1/lipshift")]) == 0
