"""The commands that train, or prepare for it: train, sweep, generate, demo and doctor."""

import os
import re
import sys
from argparse import Namespace
from dataclasses import fields
from itertools import count
from pathlib import Path
from signal import SIGINT
from typing import Any

from torch import Tensor

from .. import hub
from ..audit import pgd_l2
from ..audit.figures import bound_text, radius_text, share_text
from ..doctor import examine
from ..errors import CheckFailedError, InputError
from ..generate import Generation, generate
from ..hub import load_model
from ..models.registry import is_ours, is_users
from ..terminal import command_line
from ..training import TrainConfig, checkpoint, load_config, shipped_configs, train
from ..training.checkpoint import Stopped
from ..training.config import ModelConfig
from ..training.distributed import World
from ..training.finetune import is_from_scratch
from ..training.recipe import asks_for_dense, read_splits
from ..training.runtime import keep_freed_memory
from ..training.sweep import load_sweep, run_sweep

_FLAG_KEYS = {
    "data": "data.source",
    "labels": "data.labels",
    "model": "model.name",
    "epochs": "epochs",
    "seed": "seed",
    "generated": "data.generated",
    "unlabelled": "data.unlabelled",
    "teacher": "data.teacher",
    "skip_corrupt": "data.skip_corrupt",
}


def train_command(args: Namespace) -> int:
    """Train a certified classifier, export it, and measure the export."""
    if (flags := _visibility(args)) and args.push_to_hub is None:
        raise InputError(f"{flags[0]} applies only with --push-to-hub REPO")
    config, output, keep = _plan(args)
    world = World()
    with world.together():
        if args.push_to_hub is not None and world.is_main:
            hub.check_push_access(args.push_to_hub, private=args.private, public=args.public)
    keep_freed_memory()
    try:
        results = train(config, output, args.resume, keep=keep)
    except KeyboardInterrupt as stop:
        if world.is_main:
            print(f"lipshift: {_how_to_resume(output, args)}", file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Stopped) else SIGINT)
    if results:
        print(summary(results, output, config.data.skip_corrupt))
        if args.push_to_hub is not None:
            _push(output, args)
    return 0


def summary(results: dict[str, Any], output: Path, skip_corrupt: bool = False) -> str:
    lines = [
        f"On {results['images']:,} {results['split']} images: clean {share_text(results['clean'])}, "
        f"proven VRA {share_text(results['vra'])} at l2 radius {radius_text(results['eps'])}, "
        f"proven bound {bound_text(results['lipschitz'])}"
    ]
    lines += filter(None, [results.get("overlap")])
    if "majority_baseline" in results:
        baseline = results["majority_baseline"]
        # A constant answer is certified at every radius, so the baseline is one for VRA too.
        verdict = "; this model certifies no more than that" if results["vra"] <= baseline else ""
        answer = results["majority_class"]
        lines.append(f"Always answering {answer!r} would get {share_text(baseline)}{verdict}")
    command = ["lipshift", "certify", _word(output), _word(results["data"]), "--split", results["split"]]
    if results["eps"] != TrainConfig().eps:
        command += ["--eps", repr(results["eps"])]
    if results.get("labels"):
        command.append(f"--labels={results['labels']}")
    command += [*["--skip-corrupt"] * skip_corrupt, "--output", _word(output / "certificate.json")]
    if is_users(results.get("model", "")):
        lines.append(f"Wherever it is loaded, first import the module that registers {results['model']}.")
    return "\n".join(
        [
            *lines,
            f"Load it with: import timm, timm_lipshift; "
            f"timm.create_model({'local-dir:' + str(output / 'model')!r}, pretrained=True)",
            f"Certify it with: {command_line(command)}",
        ]
    )


def _plan(args: Namespace) -> tuple[TrainConfig, Path, set[str] | None]:
    """Give the config, the folder and, if the other keys are open to choice, those that the user set."""
    flags = [
        f"{key}={getattr(args, flag)}" for flag, key in _FLAG_KEYS.items() if getattr(args, flag) is not None
    ]
    overrides = [*flags, *args.overrides]
    given = {key: value for key, _, value in (word.partition("=") for word in overrides)}
    model = given.get("model.name", ModelConfig().name)
    recipe = args.config or (model if model in shipped_configs() else ModelConfig().name)
    fine_tuning = not args.config and not is_from_scratch(model)
    name = _tuned_name(model) if fine_tuning else Path(recipe).name.removesuffix(".yaml")
    output = args.output or Path("runs") / (model if is_users(model) and not args.config else name)
    if args.config:
        return load_config(recipe, overrides), output, None
    if args.resume and (output / "config.yaml").is_file():
        return load_config(output / "config.yaml", overrides), output, None
    # A run that was killed before it wrote anything starts again, if the command says what to train.
    if args.resume and not checkpoint.holds_run(output) and not given.keys() & {"data.source", "model.name"}:
        raise InputError(f"There is nothing to resume: {output} holds no run")
    if is_ours(model) and model.startswith("lipshift_") and not asks_for_dense(given):
        recipe = "lipshift_compact"
    return load_config(recipe, overrides), output, set(given)


def _tuned_name(model: str) -> str:
    parts = [part for part in re.split(r"[:/\\]", model) if part not in ("", ".", "..", "model")]
    return f"{parts[-1] if parts else 'model'}-tuned"


def _how_to_resume(output: Path, args: Namespace) -> str:
    if not checkpoint.checkpoint_path(output).exists():
        return "interrupted before the first step"
    command = ["lipshift", "train", "--output", _word(output), "--resume"]
    if args.push_to_hub is not None:
        command += ["--push-to-hub", args.push_to_hub, *_visibility(args)]
    step = checkpoint.read_progress(output).step
    return f"interrupted, with step {step:,} saved. Continue with: {command_line(command)}"


def _visibility(args: Namespace) -> list[str]:
    return ["--private"] * args.private + ["--public"] * args.public


def _push(output: Path, args: Namespace) -> None:
    repo = args.push_to_hub
    try:
        print(f"Pushed to {hub.push_model(output, repo, private=args.private, public=args.public)}")
    except (InputError, OSError) as error:
        retry = command_line(["lipshift", "push", _word(output), repo, *_visibility(args)])
        raise OSError(
            f"{str(error).rstrip('.')}. The model is kept in {output / 'model'}. Try again with: {retry}"
        ) from error


def _word(path: str | Path) -> str:
    """Keep a path from reading as a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def sweep_command(args: Namespace) -> int:
    """Train a run for each value of some settings, and write their table and plots. Call again to resume."""
    keep_freed_memory()
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("A sweep runs in one process: start it with `lipshift sweep`, not a launcher")
    output = args.output or Path("runs") / Path(args.sweep).stem
    runs = load_sweep(args.sweep, [*([f"data.source={args.data}"] if args.data else []), *args.overrides])
    print(run_sweep(runs, output), f"The table and plots are in {output}", sep="\n")
    return 0


def generate_command(args: Namespace) -> int:
    """Sample a diffusion model, label the images, and write a set for `train --generated`."""
    settings = Generation(**{field.name: getattr(args, field.name) for field in fields(Generation)})
    if counts := generate(settings, args.output):
        fewest, most = min(counts.values()), max(counts.values())
        print(f"Kept {settings.count:,} model-labelled images, {fewest} to {most} a class")
        print(f"Mix them in with: lipshift train --generated {command_line([str(args.output)])}")
    return 0


_SHADES = " .:+#@"
_SHOWN_DIGITS = 4


def demo_command(args: Namespace) -> int:
    """Train on handwritten digits, certify the test images, and attack the certificates."""
    output = args.output or next(path for n in count(1) if not (path := Path(f"runs/demo-{n}")).exists())
    config = load_config("demo", args.overrides)
    results = train(config, output)
    if not results:
        return 0
    model = load_model(output / "model")
    pixels = read_splits(config.data, (model.in_chans, *model.img_size)).test.images / 255
    label, radius, certified = model.certify(pixels, config.eps)

    order = radius.argsort(descending=True)
    shown = [
        int(order[round(rank * (len(order) - 1) / (_SHOWN_DIGITS - 1))]) for rank in range(_SHOWN_DIGITS)
    ]
    columns = [
        [
            *_drawing(pixels[index]),
            f"reads as {int(label[index])}",
            f"radius {radius_text(float(radius[index]))}",
            "certified" if certified[index] else "not certified",
        ]
        for index in shown
    ]
    print("\nTest images, from the most robust to the least:\n")
    for row in zip(*columns, strict=True):
        print("    ".join(cell.ljust(2 * pixels.shape[3]) for cell in row).rstrip())

    attacked = pgd_l2(model, pixels, label, radius)
    broken = int(((model(attacked).argmax(1) != label) & (radius > 0)).sum())
    print(f"\nAn l2 attack inside each image's radius changed {broken} of {len(pixels)} predictions.")
    print(summary(results, output, config.data.skip_corrupt))
    return int(broken > 0)


def _drawing(image: Tensor) -> list[str]:
    levels = (image.mean(0) * (len(_SHADES) - 1)).round().long()
    return ["".join(2 * _SHADES[level] for level in row) for row in levels.tolist()]


def doctor_command(args: Namespace) -> int:
    """Check in about a minute that this machine trains, resumes, certifies and attacks as it should."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("The doctor runs in one process: start it with `lipshift doctor`, not a launcher")
    failed = []
    for name, passed, text, seconds in examine(args.overrides):
        print(f"{'ok' if passed else 'FAILED':<7}{name}: {text} [{seconds:.0f} s]", flush=True)
        failed += [name] * (not passed)
    if failed:
        raise CheckFailedError(f"{len(failed)} check(s) failed: {'; '.join(failed)}")
    print("All checks passed")
    return 0
