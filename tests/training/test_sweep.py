import csv
import json
import shutil

import numpy as np
import pytest

from lipshift_cli import main
from timm_lipshift.audit.figures import share_text
from timm_lipshift.training.recipes import shipped_sweeps
from timm_lipshift.training.sweep import load_sweep

SWEEP = """
config: demo
epochs: 1
max_steps: 2
vary:
  optimizer:
    lr: [3e-3, 1e38]
  data.flip: [false, true]
"""


@pytest.mark.parametrize("name", shipped_sweeps())
def test_shipped_sweeps_give_distinct_valid_configs(name):
    runs = load_sweep(name, ["max_steps=3"])
    assert len({run.config.model_dump_json() for run in runs}) == len(runs) >= 4
    assert {run.config.max_steps for run in runs} == {3}


def test_a_sweep_tabulates_resumes_and_outlives_a_diverged_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(SWEEP)
    assert main(["sweep", "mine.yaml", "--figure", "vra.doc"]) == 2 and not (tmp_path / "runs").exists()
    assert main(["sweep", "mine.yaml", "--figure", "vra.pdf"]) == 0
    assert (tmp_path / "vra.pdf").read_bytes().startswith(b"%PDF")
    output = tmp_path / "runs/mine"
    kept, redone = (output / f"lr=3e-3,flip={flip}/results.json" for flip in (False, True))
    table, written = (output / "table.md").read_text(), kept.stat().st_mtime_ns
    assert share_text(json.loads(kept.read_text())["vra"]) in table.splitlines()[2]
    rows = list(csv.DictReader((output / "table.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert float(rows[0]["test_vra"]) == json.loads(kept.read_text())["vra"]
    assert (rows[2]["optimizer.lr"], rows[2]["diverged"], rows[2]["test_vra"]) == ("1e38", "True", "")
    assert table.count("diverged") == 2
    assert "lr=3e-3,flip=True" in (output / "report.html").read_text(encoding="utf-8")

    redone.unlink()
    assert main(["sweep", "mine.yaml"]) == 0 and redone.exists() and kept.stat().st_mtime_ns == written
    assert main(["sweep", "mine.yaml", "epochs=2"]) == 2 and "epochs was 1" in capsys.readouterr().err
    np.savez("other.npz", image=np.zeros((40, 8, 8), np.uint8), label=np.arange(40) % 2)
    assert main(["sweep", "mine.yaml", "--data", "other.npz"]) == 2
    assert "not the images" in capsys.readouterr().err and kept.stat().st_mtime_ns == written

    for folder in output.glob("*/checkpoint"):
        shutil.rmtree(folder)
    assert main(["sweep", "mine.yaml", "epochs=2"]) == 2 and "epochs was 1" in capsys.readouterr().err
    assert main(["sweep", "mine.yaml", "--data", "other.npz"]) == 2 and kept.stat().st_mtime_ns == written


def test_varied_values_are_read_as_their_keys_mean_them(tmp_path):
    (tmp_path / "mine.yaml").write_text("config: demo\nvary: {seed: [010, 1e2], data.source: [007]}")
    names = [run.name for run in load_sweep(tmp_path / "mine.yaml")]
    assert names == ["seed=10,source=007", "seed=100,source=007"]


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("config: demo\n", [], "under `vary`"),
        ("config: demo\nvary: {epochs: 3}", [], "list of values"),
        ("config: demo\nvary: {epoch: [1]}", [], "Did you mean epochs"),
        ("config: demo\nvary: {epochs: [1, 0]}", [], "epochs is 0"),
        ("config: demo\nvary: {epochs: [1, 1]}", [], "share the folder"),
        (SWEEP, ["data.flip=true"], "varies data.flip"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, capsys, text, overrides, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert main(["sweep", str(tmp_path / "bad.yaml"), "--output", str(tmp_path / "out"), *overrides]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
