"""Several real processes against one."""

import signal
from functools import partial

import numpy as np
import pytest
import torch
from tiny_runs import (
    CALM,
    FAMILIES,
    assert_same_bits,
    before_step,
    in_processes,
    losses,
    results,
    tiny,
    weights,
)

from lipshift_cli import main
from timm_lipshift import hub
from timm_lipshift.layers import fused
from timm_lipshift.training import checkpoint
from timm_lipshift.training.loop import Trainer


def plain_layers(rank):
    """The operations that compilation sees."""
    fused.applies = lambda x: False


@pytest.mark.parametrize(
    ("family", "accumulation", "setup"),
    [*((family, 1, None) for family in FAMILIES), ("lipshiftv2", 2, plain_layers)],
)
def test_two_processes_match_one(tmp_path, family, accumulation, setup):
    noise = np.random.default_rng(0).integers(256, size=(500, 8, 8, 1), dtype=np.uint8)
    np.savez(tmp_path / "generated.npz", image=noise, label=np.arange(500) // 50)
    more = ["--generated", str(tmp_path / "generated.npz"), "data.generated_ratio=0.3", "prove_every=1"]
    more += [f"accumulation={accumulation}", "max_steps=6", "loss.eps_ramp=0.7", CALM]
    one, two = tmp_path / "one", tmp_path / "two"
    assert main(tiny(one, *more, family=family)) == 0
    statuses, shown = in_processes([tiny(two, *more, family=family)] * 2, tmp_path, setup)
    assert statuses == [0, 0], shown
    assert "UserWarning" not in shown[0]
    assert "2 x cpu" in shown[0] and "VRA" in shown[0] and "VRA" not in shown[1]
    torch.testing.assert_close(weights(two), weights(one), atol=1e-5, rtol=0)
    assert losses(two) == pytest.approx(losses(one), rel=1e-5)
    for key in ("images", "clean", "vra"):
        assert results(two)[key] == pytest.approx(results(one)[key], abs=0.003)


def terminate_the_last(rank):
    if rank == 2:
        Trainer.step = before_step(3, partial(signal.raise_signal, signal.SIGTERM))


def test_sigterm_to_one_process_stops_all_and_they_resume_to_the_same_bits(tmp_path):
    """Three, since the order of a sum matters only from there on."""
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert in_processes([tiny(whole)] * 3, tmp_path)[0] == [0] * 3
    statuses, shown = in_processes([tiny(cut)] * 3, tmp_path, terminate_the_last)
    assert statuses == [143] * 3 and ["--resume" in text for text in shown] == [True, False, False]
    assert checkpoint.read_progress(cut).step == 4

    statuses, shown = in_processes(
        [tiny(path, "--resume") for path in (cut, tmp_path / "unshared")], tmp_path
    )
    assert statuses == [2, 2] and "the step is 4 in the first and 0 in process 1" in shown[0]

    assert in_processes([tiny(cut, "--resume")] * 3, tmp_path)[0] == [0] * 3
    assert_same_bits(cut, whole)


def print_instead_of_pushing(rank):
    hub.check_push_access = lambda repo, private, public: print("checked", repo, private)
    hub.push_model = lambda source, repo, private, public: (source / "results.json").exists() and "the Hub"


def test_only_the_first_process_writes_and_pushes(tmp_path):
    commands = [tiny(tmp_path / name, "--push-to-hub", "a/b", "--private", "max_steps=1") for name in "xy"]
    statuses, shown = in_processes(commands, tmp_path, print_instead_of_pushing)
    assert statuses == [0, 0] and not (tmp_path / "y").exists()
    assert "checked a/b True" in shown[0] and "Pushed to the Hub" in shown[0]
    assert "checked" not in shown[1] and "Pushed" not in shown[1]


def test_one_processs_bad_input_ends_all_with_its_message(tmp_path):
    commands = [tiny(tmp_path / "run"), tiny(tmp_path / "run", "--data", str(tmp_path / "missing"))]
    statuses, shown = in_processes(commands, tmp_path)
    assert statuses == [2, 2] and "missing" in shown[0] and "Traceback" not in "".join(shown)
