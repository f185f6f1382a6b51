"""The ways to start a run, as real processes."""

import json
import os
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from timm_lipshift.cli import main
from timm_lipshift.training import shipped_configs

ROOT = Path(__file__).parent.parent
RUN = [
    *(
        "--config",
        "lipshift_t",
        "--data",
        "digits",
        "max_steps=4",
        "model.embed_dim=12",
        "model.depths=[1,1]",
    ),
    *("model.drop_rate=0", "model.drop_path_rate=0", "runtime.precision=fp32", "runtime.threads=1"),
]


def python(*arguments, cwd=ROOT, **environment):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_accelerate_launch_and_two_processes_match_lipshift_train(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert main(["train", *RUN, "--output", str(tmp_path / "plain")]) == 0
    python("-m", "accelerate.commands.launch", "train.py", *RUN, "--output", tmp_path / "launched")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    shown = python(*torchrun, "train.py", *RUN, "--output", tmp_path / "two")
    assert shown.count("proven VRA") == 1
    plain, launched, two = (
        load_file(tmp_path / name / "model/model.safetensors") for name in ("plain", "launched", "two")
    )
    torch.testing.assert_close(launched, plain, atol=0, rtol=0)
    torch.testing.assert_close(two, plain, atol=1e-4, rtol=0)


def test_the_wheel_holds_the_recipes_and_trains_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.stem for path in site.glob("timm_lipshift/train_configs/*.yaml")} == set(shipped_configs())
    assert "lipshift = timm_lipshift.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    (site / "timm_lipshift/train_configs/demo.yaml").rename(
        site / "timm_lipshift/train_configs/wheel_only.yaml"
    )
    python(
        "-m",
        "timm_lipshift",
        "train",
        "--config",
        "wheel_only",
        "--epochs",
        1,
        cwd=tmp_path,
        PYTHONPATH=str(site),
    )
    assert json.loads((tmp_path / "runs/wheel_only/results.json").read_text())["images"] == 355
