"""Help and mistyped flags are answered without torch, and what the help says of the package is true."""

import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import lipshift_cli
import timm_lipshift
from lipshift_cli import parse
from lipshift_cli.package import shipped_names
from timm_lipshift.generate import Generation
from timm_lipshift.training import shipped_configs
from timm_lipshift.training.recipes import shipped_sweeps

WATCHED = """
import atexit, json, runpy, sys
atexit.register(lambda: print(json.dumps(list(sys.modules))))
sys.argv.pop(0)
(runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "status", "answer"),
    [
        ("lipshift_cli --help", 0, "doctor"),
        ("lipshift_cli --version", 0, timm_lipshift.__version__),
        ("lipshift_cli train --help", 0, "lipshiftv2_nano"),
        ("lipshift_cli train --epohcs 3", 2, "unrecognized arguments: --epohcs"),
        ("lipshift_cli certify model data --eps 1/0", 2, "is not a radius"),
        ("train.py --help", 0, "--resume"),
    ],
)
def test_nothing_heavy_is_imported(command, status, answer):
    words, root = [sys.executable, "-c", WATCHED, *command.split()], Path(__file__).parents[2]
    result = subprocess.run(words, cwd=root, capture_output=True, text=True)
    *lines, modules = result.stdout.splitlines()
    assert result.returncode == status and answer in "\n".join(lines) + result.stderr
    assert not {"torch", "timm", "numpy", "timm_lipshift"} & set(json.loads(modules))


def test_it_goes_on_to_run_the_command(capsys):
    assert lipshift_cli.main(["push"]) == 2 and "Give either MODEL and REPO" in capsys.readouterr().err


def test_it_agrees_with_the_package():
    assert len(shipped_names()) == 7 and set(shipped_names()) < set(shipped_configs())
    assert shipped_names("sweeps") == list(shipped_sweeps())
    args = parse(["generate", "--count", "1", "--output", "a.npz"])
    assert Generation(
        **{field.name: getattr(args, field.name) for field in fields(Generation)}
    ) == Generation(1)
