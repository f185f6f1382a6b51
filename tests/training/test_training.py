"""Whole runs, in this process, on real handwritten digits."""

import json
import os
import random
import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from tiny_runs import before_step

from lipshift_cli import main
from timm_lipshift.audit import evaluate
from timm_lipshift.data import load_splits
from timm_lipshift.data.batches import augmented
from timm_lipshift.errors import DivergenceError
from timm_lipshift.models.registry import is_architecture
from timm_lipshift.training import checkpoint, load_config, runtime, shipped_configs, starting, train
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.run import prepare

TINY = {
    "lipshift_t": ["model.embed_dim=12", "model.depths=[1,1]", "data.crop_padding=1", "batch_size=256"],
    "lipshiftv2_pico": ["model.widths=[16,32]", "model.depths=[1,1]", "optimizer.average_decay=0.5"],
}
SMALL_DENSE = ["model.embed_dim=32", "model.depths=[2,2]"]


def run(output, *more, name="lipshiftv2_pico"):
    return main(
        [
            "train",
            "--model",
            name,
            "--data",
            "digits",
            "--output",
            str(output),
            "--epochs",
            "3",
            "data.flip=false",
            *TINY[name],
            *more,
        ]
    )


def tiny_trainer(name, output, *overrides):
    return prepare(load_config(name, ["data.source=digits", *TINY[name], *overrides]), output)


def weights(output):
    return load_file(output / "model" / "model.safetensors")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Stands in for a generated set: sorted by class, and the negatives of real images."""
    real, path = load_splits("digits").train, tmp_path_factory.mktemp("generated") / "set.npz"
    order = real.labels.argsort()
    np.savez(
        path, image=255 - real.images[order].permute(0, 2, 3, 1).numpy(), label=real.labels[order].numpy()
    )
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    output = tmp_path_factory.mktemp("trained")
    assert run(output, "max_steps=1") == 0
    return output


def test_the_demo_learns_and_its_figures_are_those_of_the_export(tmp_path, capsys):
    assert main(["demo", "--output", str(tmp_path), "epochs=12"]) == 0
    shown = capsys.readouterr()
    assert "changed 0 of 355 predictions" in shown.out and "radius" in shown.out
    assert "(proven)" in shown.err and "TRADES loss" in shown.err
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["clean"] >= results["vra"] > 0.85
    model = timm.create_model(f"local-dir:{tmp_path / 'model'}", pretrained=True)
    assert evaluate(model, load_splits("digits").test).items() <= results.items()


@pytest.mark.parametrize("loss", ["emma", "trades", "margin"])
def test_the_papers_family_learns_with_each_loss(tmp_path, capsys, loss):
    settings = [
        "--epochs",
        "8",
        "batch_size=64",
        "optimizer.lr=1e-2",
        "data.crop_padding=0",
        "model.drop_rate=0",
    ]
    assert run(tmp_path, *settings, f"loss.name={loss}", "model.depths=[1,1,0]", name="lipshift_t") == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["clean"] > 0.8 and results["vra"] > 0.4
    assert "(estimated)" in capsys.readouterr().err and not results["history"][-1]["proven"]


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_recipe_starts(name, generated, trained, tmp_path):
    """The recipe's own shape is built without weights. A narrow and shallow one takes the step."""
    config = load_config(name, ["data.generated=unread"])
    overrides = ["data.source=digits", "batch_size=4", "runtime.compile=false"]
    overrides += [f"data.erase={min(config.data.erase, 4)}"]  # digits are 8 pixels wide
    if name.endswith("generated"):
        overrides += [f"data.generated={generated}", "data.generated_count=100"]
    if not is_architecture(config.model.name):  # it continues a trained model
        if config.model.form == "compact":
            overrides += ["model.name=lipshift_t_light.cifar10", "data.img_size=8"]
            overrides += ["model.compact_widths=null", "model.compact_depths=null"]
        else:
            overrides += [f"model.name={trained}"]
    else:
        starting.create(config.model, load_splits("digits").train, None, "meta")
        if config.model.form == "compact":
            overrides += [*SMALL_DENSE, "model.compact_widths=[8,16]", "model.compact_depths=[1,1]"]
        else:
            overrides += (
                SMALL_DENSE if config.model.name.startswith("lipshift_") else TINY["lipshiftv2_pico"][:2]
            )
    trainer = prepare(load_config(name, overrides), tmp_path)
    before = trainer.model.get_classifier().weight.clone()
    assert trainer.step(0).isfinite()
    assert not torch.equal(trainer.model.get_classifier().weight, before)


def test_generated_images_are_in_every_part_of_every_batch(generated, tmp_path):
    trainer = tiny_trainer("lipshift_t", tmp_path, f"data.generated={generated}", "accumulation=2")
    negatives = []
    trainer.model.stem.register_forward_pre_hook(
        lambda _, x: negatives.append(int((x[0].mean((1, 2, 3)) > 0.52).sum()))
    )
    trainer.step(0), trainer.step(50)
    assert negatives == pytest.approx([96] * 4, abs=2)


def test_accumulation_gives_the_whole_batchs_gradient(tmp_path):
    moments = []
    for count in (1, 4):
        settings = ["model.drop_rate=0", "model.drop_path_rate=0", "optimizer.clip=null", "loss.eps_ramp=0"]
        settings += ["runtime.precision=fp32"]  # `auto` may be bfloat16, which rounds each part
        trainer = tiny_trainer("lipshift_t", tmp_path, *settings, f"accumulation={count}")
        trainer.objective.estimate.eval()  # each part would otherwise advance the power iteration
        trainer.step(0)
        moments.append([state["exp_avg"] for state in trainer.optimizer.state.values()])
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("name", TINY)
def test_mixed_precision_trains_in_bfloat16_and_certifies_in_float32(tmp_path, name):
    # The kernel, on a CPU that has one for bfloat16, calls no module and so no hook.
    trainer, seen = tiny_trainer(name, tmp_path, "runtime.precision=bf16", "runtime.kernel=false"), []
    with trainer.objective.model.stages[1][0].conv.register_forward_hook(
        lambda *call: seen.append(call[2].dtype)
    ):
        trainer.step(0)
    assert torch.bfloat16 in seen
    assert run(tmp_path, "runtime.precision=bf16", "max_steps=2", "prove_every=1", name=name) == 0
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}


@pytest.mark.parametrize("name", TINY)
def test_a_resumed_run_ends_with_the_same_bits_and_choices(tmp_path, monkeypatch, name):
    assert run(tmp_path / "whole", name=name) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(8, Mock(side_effect=KeyboardInterrupt)))
        assert run(tmp_path / "cut", name=name) == 130
    assert checkpoint.read_progress(tmp_path / "cut").step == 6
    monkeypatch.setattr(runtime, "best_precision", lambda _: "fp16")
    assert main(["train", "--output", str(tmp_path / "cut"), "--resume"]) == 0
    torch.testing.assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("asked", "taken"), [("auto", "fp32"), ("bf16", "bf16")])
def test_auto_gives_up_a_precision_that_the_next_machine_lacks(tmp_path, monkeypatch, asked, taken):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
        patch.setattr(Trainer, "step", before_step(8, Mock(side_effect=KeyboardInterrupt)))
        assert run(tmp_path, f"runtime.precision={asked}") == 130
    assert checkpoint.read_progress(tmp_path).choices["precision"] == "bf16"
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert main(["train", "--output", str(tmp_path), "--resume"]) == 0
    assert checkpoint.read_progress(tmp_path).choices["precision"] == taken


@pytest.mark.parametrize("fails", [False, True])
def test_training_leaves_the_callers_process_as_it_was(tmp_path, monkeypatch, fails):
    def process():
        seeds = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        modes = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
        return seeds, modes, list(warnings.filters), dict(os.environ), dict(AcceleratorState._shared_state)

    def noisy(self, number):
        warnings.filterwarnings("ignore", "as a run of several processes does")
        assert torch.get_num_threads() == threads and "CUBLAS_WORKSPACE_CONFIG" in os.environ
        return step(self, number) / (not fails)

    step, threads = Trainer.step, torch.get_num_threads() % 2 + 1
    monkeypatch.setattr(Trainer, "step", noisy)
    monkeypatch.setattr(runtime, "keep_freed_memory", lambda: pytest.fail("mallopt cannot be undone"))
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    config = load_config("demo", ["max_steps=1", f"runtime.threads={threads}", "runtime.deterministic=true"])
    before = process()
    with pytest.raises(DivergenceError) if fails else nullcontext():
        train(config, tmp_path)
    assert process() == before


def test_a_finished_run_is_never_lost(tmp_path, capsys):
    run(tmp_path)
    kept, digits = weights(tmp_path), load_splits("digits").train
    np.savez(tmp_path / "other.npz", image=digits.images.numpy(), label=digits.labels.numpy())
    for more, message in [
        ([], "already holds a run"),
        (["--resume", "seed=1"], "seed was 0 and is now 1"),
        (["--resume", "--data", str(tmp_path / "other.npz")], "not the images"),
    ]:
        assert run(tmp_path, *more) == 2
        assert message in capsys.readouterr().err
    assert run(tmp_path, "--resume") == 0
    checkpoint.checkpoint_path(tmp_path).write_bytes(b"cut short")
    assert run(tmp_path, "--resume") == 2 and "damaged" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path), kept, atol=0, rtol=0)


def test_divergence_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, monkeypatch, capsys):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, number: step(self, number) / (number < 6))
    assert run(tmp_path) == 1 and "diverged in epoch 2" in capsys.readouterr().err
    assert checkpoint.read_progress(tmp_path).step == 6 and not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "lipshift_tt"], "Did you mean lipshift_t"),
        (["--model", "resnet18"], "Choose from"),
        (["model.embed_dim=12"], "does not apply"),
        (["--data", "cifar-10"], "cifar10"),
        (["--generated", "missing.npz"], "missing.npz"),
        (["--epochs", "0"], "epochs"),
        (["--private"], "only with --push-to-hub"),
        (["log_with=tensorbored"], "accelerate knows"),
        (["log_with=clearml"], "not installed"),
        (["data.crop_padding=8"], "crop_padding"),
        (["batch_size=10000000"], "less than or equal to 262144"),
        (["--config", "demo", "--data", "unread", "data.img_size=4096", "batch_size=1e5"], "Lower batch"),
        (
            ["data.img_size=64", "batch_size=262144", "model.widths=[16384,32]", "model.patch_size=1"],
            "Lower batch",
        ),
        (["model.widths=[16384,16384]", "model.depths=[256,256]"], "narrower or shallower"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(tmp_path, capsys, arguments, message):
    assert run(tmp_path / "out", *arguments) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_trackers_get_each_epoch(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert run(tmp_path, "log_with=tensorboard", "prove_every=3", name="lipshift_t") == 0
    events = EventAccumulator(str(tmp_path / "logs" / "lipshift")).Reload()
    assert [event.step for event in events.Scalars("validation/vra_estimated")] == [6, 12]
    assert [event.step for event in events.Scalars("validation/vra_proven")] == [18]


def test_a_run_without_a_compiler_goes_on_eagerly_and_says_so(tmp_path, monkeypatch):
    def broken(function, **_):
        return lambda x: function(x) / "no compiler"

    assert run(tmp_path / "eager", "runtime.compile=false") == 0
    monkeypatch.setattr(torch, "compile", broken)
    assert run(tmp_path / "fallen", "runtime.compile=true") == 0
    assert json.loads((tmp_path / "fallen" / "results.json").read_text())["runtime"]["compile"] is False
    torch.testing.assert_close(weights(tmp_path / "fallen"), weights(tmp_path / "eager"), atol=0, rtol=0)


@pytest.mark.parametrize("name", TINY)
def test_the_features_compile_as_one_graph(tmp_path, name):
    model, x = (
        tiny_trainer(name, tmp_path, "model.drop_rate=0", "model.drop_path_rate=0").objective.model,
        torch.rand(4, 1, 8, 8),
    )
    compiled = torch.compile(model.forward_features, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), model.forward_features(x))


@pytest.mark.parametrize("name", TINY)
def test_a_step_never_reads_a_value_back_from_the_device(tmp_path, name):
    trainer = tiny_trainer(name, tmp_path, "optimizer.average_decay=0")
    trainer.step(0)
    with torch.profiler.profile() as profile:
        trainer.step(1)
    reads = [event for event in profile.events() if event.name in ("aten::item", "aten::nonzero")]
    assert [
        event.name for event in reads if event.cpu_parent is None or "aten::" not in event.cpu_parent.name
    ] == []


@pytest.mark.parametrize("matrix_units", [False, True])
def test_a_cpu_compiles_only_long_runs_on_matrix_units(monkeypatch, matrix_units):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: matrix_units)
    config = load_config("lipshiftv2_nano", ["runtime.precision=bf16"])
    flops = runtime.forward_flops(timm.create_model("lipshiftv2_nano"))
    assert not runtime.choose(config, flops * 100_000)["compile"]
    assert runtime.choose(config, flops * 10**9)["compile"] == matrix_units


@pytest.mark.parametrize(("share", "mild_steps"), [(0, 0), (0.25, 2), (1, 8)])
def test_a_mild_finish_covers_the_last_steps(tmp_path, monkeypatch, share, mild_steps):
    trainer, asked = tiny_trainer("lipshiftv2_pico", tmp_path, "max_steps=8", f"data.mild_finish={share}"), []
    draw = trainer.batches.draw
    monkeypatch.setattr(trainer.batches, "draw", lambda step, mild: asked.append(mild) or draw(step, mild))
    trainer.fit()
    assert asked == [False] * (8 - mild_steps) + [True] * mild_steps


def test_running_out_of_memory_is_one_message(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert run(tmp_path) == 2 and "out of memory" in capsys.readouterr().err


def test_a_run_that_could_not_be_proven_is_refused_before_its_data_is_read(tmp_path, capsys):
    command = ["train", "--config", "lipshift_t_light", "--data", "unread", "--output", str(tmp_path / "out")]
    assert main([*command, "data.img_size=512", "batch_size=2"]) == 2
    assert "could not be proven" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_rarer_validation_keeps_the_weights_and_averages_the_loss(tmp_path):
    assert run(tmp_path / "each") == 0 and run(tmp_path / "rare", "validate_every=2") == 0
    each, rare = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("each", "rare"))
    losses = [epoch["loss"] for epoch in each["history"]]
    assert [epoch["epoch"] for epoch in rare["history"]] == [2, 3]
    assert [epoch["loss"] for epoch in rare["history"]] == pytest.approx([sum(losses[:2]) / 2, losses[2]])
    assert rare["weights_sha256"] == each["weights_sha256"]


def test_the_average_follows_the_weights_but_not_through_a_skipped_step(tmp_path, monkeypatch):
    trainer = tiny_trainer("lipshiftv2_pico", tmp_path, "optimizer.average_decay=0.75")
    live, states = trainer.objective.model, []
    for step in range(2):
        trainer.step(step)
        states.append({key: value.clone() for key, value in live.state_dict().items()})
    expected = {key: 0.75 * value + 0.25 * states[1][key] for key, value in states[0].items()}
    monkeypatch.setattr(type(trainer.optimizer), "step_was_skipped", True)
    trainer.step(2)
    torch.testing.assert_close(trainer.model.state_dict(), expected)


@pytest.mark.parametrize(
    ("cuda", "mps", "environment", "chosen"),
    [
        (True, False, {}, "cuda"),
        (False, True, {}, "mps"),
        (False, True, {"WORLD_SIZE": "2"}, "cpu"),
        (True, True, {"ACCELERATE_USE_CPU": "1"}, "cpu"),
    ],
)
def test_the_choice_of_device(monkeypatch, cuda, mps, environment, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setattr(runtime.os, "environ", environment)
    assert runtime.best_device().type == chosen


def test_the_loss_and_the_augmentation_each_compile_as_one_graph(tmp_path):
    settings = ["data.cutmix=0.5", "data.jitter=0.1", "data.erase=2", "data.crop_padding=1"]
    trainer = tiny_trainer("lipshiftv2_pico", tmp_path, *settings)
    draw, objective = trainer.batches.draw(0), trainer.objective
    inputs = (objective.features(augmented(draw)).detach(), draw.labels, torch.tensor(1.0), torch.tensor(0.1))
    for function, arguments in ((augmented, [draw]), (objective.loss, inputs)):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
