"""The ways to start a run, as real processes."""

import json
import os
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tiny_runs import CALM, free_port, loopback, tiny, weights

from lipshift_cli import main
from timm_lipshift.training import shipped_configs
from timm_lipshift.training.recipes import shipped_sweeps

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, **environment):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def arguments(output):
    return tiny(output, "runtime.threads=1", CALM)[1:]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    output, threads = tmp_path_factory.mktemp("plain"), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        assert main(["train", *arguments(output)]) == 0
    torch.set_num_threads(threads)
    return weights(output)


def test_accelerate_launch_matches_lipshift_train(tmp_path, plain):
    python("-m", "accelerate.commands.launch", "train.py", *arguments(tmp_path))
    torch.testing.assert_close(weights(tmp_path), plain, atol=0, rtol=0)


def test_two_nodes_on_loopback_match_one_process(tmp_path, plain):
    """One node is started by each launcher, so that both documented commands are run."""
    port = free_port()
    launchers = [
        "accelerate.commands.launch --multi_gpu --num_machines 2 --num_processes 2 --machine_rank 0 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port}",
        "torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank 1 "
        f"--master-addr 127.0.0.1 --master-port {port}",
    ]

    def node(launcher):
        return python("-m", *launcher.split(), "train.py", *arguments(tmp_path), **loopback())

    with ThreadPoolExecutor(2) as pool:
        assert [shown.count("proven VRA") for shown in pool.map(node, launchers)] == [1, 0]
    torch.testing.assert_close(weights(tmp_path), plain, atol=1e-4, rtol=0)


def test_the_wheel_holds_the_recipes_and_trains_outside_the_checkout(tmp_path):
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.stem for path in site.rglob("*.yaml")} == {*shipped_configs(), *shipped_sweeps()}
    assert "lipshift = lipshift_cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    (site / "timm_lipshift/train_configs/demo.yaml").rename(
        site / "timm_lipshift/train_configs/wheel_only.yaml"
    )
    assert "wheel_only" in python("-m", "lipshift_cli", "train", "--help", cwd=tmp_path, PYTHONPATH=str(site))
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
