"""Train a certified classifier, export it, and measure the export."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ..training import load_config, shipped_configs, train
from ..training.config import ModelConfig

_FLAG_KEYS = {
    "data": "data.source",
    "model": "model.name",
    "epochs": "epochs",
    "seed": "seed",
    "generated": "data.generated",
}


def add_arguments(parser: ArgumentParser) -> None:
    recipes = ", ".join(shipped_configs())
    parser.add_argument("--config", metavar="NAME|FILE", help=f"a YAML file or one of: {recipes}")
    parser.add_argument(
        "--data", metavar="NAME|PATH", help="cifar10, cifar100, tiny-imagenet, digits, or a path"
    )
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="the run's folder (default: runs/<config>)"
    )
    parser.add_argument("--model", metavar="NAME", help="without --config, the model's own recipe is used")
    parser.add_argument("--epochs", metavar="N", type=int)
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--generated", metavar="PATH", help="generated images to mix into every batch")
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for example optimizer.lr=1e-3")


def run(args: Namespace) -> int:
    flags = [
        f"{key}={getattr(args, flag)}" for flag, key in _FLAG_KEYS.items() if getattr(args, flag) is not None
    ]
    overrides = [*flags, *args.overrides]
    named = [word.partition("=")[2] for word in overrides if word.startswith("model.name=")]
    recipe = args.config or (named[-1] if named and named[-1] in shipped_configs() else ModelConfig().name)
    output = args.output or Path("runs") / Path(recipe).name.removesuffix(".yaml")
    if args.resume and not args.config and (output / "config.yaml").is_file():
        recipe = output / "config.yaml"
    results = train(load_config(recipe, overrides), output, args.resume)
    if results:
        print(summary(results, output))
    return 0


def summary(results: dict[str, Any], output: Path) -> str:
    return (
        f"On {results['images']:,} {results['split']} images: clean {results['clean']:.1%}, "
        f"proven VRA {results['vra']:.1%} at l2 radius {results['eps']:.4g}, "
        f"proven bound {results['lipschitz']:.4g}\n"
        f"Load it with: import timm, timm_lipshift; "
        f"timm.create_model({'local-dir:' + str(output / 'model')!r}, pretrained=True)"
    )
