"""Train a certified classifier, export it, and measure the export."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from signal import SIGINT
from typing import Any

from ..flags import add_groups, add_labels, add_visibility
from ..package import shipped_names

_FLAG_KEYS = {
    "data": "data.source",
    "labels": "data.labels",
    "groups": "data.groups",
    "model": "model.name",
    "epochs": "epochs",
    "seed": "seed",
    "generated": "data.generated",
    "unlabelled": "data.unlabelled",
    "teacher": "data.teacher",
    "skip_corrupt": "data.skip_corrupt",
}


def add_arguments(parser: ArgumentParser) -> None:
    recipes = ", ".join(shipped_names())
    parser.add_argument(
        "--config",
        metavar="NAME|FILE",
        help=f"a YAML file, or a recipe such as {recipes}. Without it, settings are chosen to suit the data",
    )
    parser.add_argument(
        "--data", metavar="NAME|PATH", help="cifar10, cifar100, tiny-imagenet, digits, or a path"
    )
    add_labels(parser)
    add_groups(parser)
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="the run's folder (default: runs/<config>)"
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a model to train from scratch, or one to fine-tune: NAME.TAG, hf-hub:REPO or a folder",
    )
    parser.add_argument("--epochs", metavar="N", type=int)
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--generated", metavar="PATH", help="generated images to mix into every batch")
    parser.add_argument("--unlabelled", metavar="PATH", help="more images, for a teacher to label")
    parser.add_argument(
        "--teacher",
        metavar="MODEL",
        help="a timm or Hub vision model that labels them (default: DINOv2 small)",
    )
    parser.add_argument(
        "--skip-corrupt", action="store_true", default=None, help="leave out unreadable image files"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload the result to the Hugging Face Hub")
    add_visibility(parser)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for example optimizer.lr=1e-3")


def run(args: Namespace) -> int:
    from timm_lipshift import hub
    from timm_lipshift.errors import InputError
    from timm_lipshift.training import train
    from timm_lipshift.training.request import request_for
    from timm_lipshift.training.runtime import keep_freed_memory
    from timm_lipshift.training.signals import Stopped
    from timm_lipshift.utils.distributed import World
    from timm_lipshift.utils.terminal import printable

    if (flags := _visibility(args)) and args.push_to_hub is None:
        raise InputError(f"{flags[0]} applies only with --push-to-hub REPO")
    request = request_for(overrides_of(args), args.config, args.output, args.resume)
    config, output = request.config, request.output
    world = World()
    with world.together():
        if args.push_to_hub is not None and world.is_main:
            hub.check_push_access(args.push_to_hub, private=args.private, public=args.public)
    keep_freed_memory()
    try:
        results = train(config, output, args.resume, keep=request.given)
    except KeyboardInterrupt as stop:
        if world.is_main:
            print(printable(f"lipshift: {_how_to_resume(output, args)}"), file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Stopped) else SIGINT)
    if results:
        print(summary(results, output, config.data.skip_corrupt))
        if args.push_to_hub is not None:
            _push(output, args)
    return 0


def summary(results: dict[str, Any], output: Path, skip_corrupt: bool = False) -> str:
    from timm_lipshift.audit.figures import share_text
    from timm_lipshift.audit.summary import run_lines
    from timm_lipshift.models.registry import is_users
    from timm_lipshift.training import TrainConfig
    from timm_lipshift.utils.terminal import command_line, printable

    lines = [*run_lines(results), *filter(None, [results.get("overlap")])]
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
    if results.get("groups", "auto") != "auto":
        command.append(f"--groups={results['groups']}")
    command += [*["--skip-corrupt"] * skip_corrupt, "--output", _word(output / "certificate.json")]
    if is_users(results.get("model", "")):
        lines.append(f"Wherever it is loaded, first import the module that registers {results['model']}.")
    name = f"local-dir:{output / 'model'}"
    lines.append(f"Load it with: import timm, timm_lipshift; timm.create_model({name!r}, pretrained=True)")
    lines.append(f"Certify it with: {command_line(command)}")
    return "\n".join(map(printable, lines))


def overrides_of(args: Namespace) -> list[str]:
    """Each flag stands for one `key=value`."""
    flags = {key: getattr(args, flag) for flag, key in _FLAG_KEYS.items()}
    return [*(f"{key}={value}" for key, value in flags.items() if value is not None), *args.overrides]


def _how_to_resume(output: Path, args: Namespace) -> str:
    from timm_lipshift.training import checkpoint
    from timm_lipshift.utils.terminal import command_line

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
    from timm_lipshift import hub
    from timm_lipshift.errors import InputError
    from timm_lipshift.utils.terminal import command_line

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
