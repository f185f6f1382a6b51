"""Measure a shipped checkpoint as loaded, and write its record and card into hub_cards/.

Only the parts given are replaced, and nothing is kept of a record about other weights. With no options the
card is rendered again. --data measures clean accuracy, and VRA at 36, 72 and 108/255: on a whole .npz, or on
a data set's test split. Each --run, in order, gives a training stage's time and command, with the settings in
which it left its --recipe. --attack is refused if it is about other weights, or contradicts a certificate.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timm_lipshift.audit.results import RunResults
from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.data.readers import NAMES, npz
from timm_lipshift.errors import CertificationError, CheckFailedError, InputError
from timm_lipshift.hub import records, render_card
from timm_lipshift.hub.records import (
    HIDDEN_PATH,
    Attack,
    CardRecord,
    Stage,
    describe,
    measure_accuracy,
    public_settings,
)
from timm_lipshift.models.shipped import SHIPPED
from timm_lipshift.training import load_config, shipped_configs

# These change what is logged, or how fast a run goes, and not what it learns.
_INCIDENTAL = ("prove_every", "checkpoint_seconds", "runtime.threads", "runtime.compile")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", metavar="NAME", choices=SHIPPED, help=", ".join(SHIPPED))
    parser.add_argument(
        "--data", metavar="PATH", help="the test images' .npz, or a data set with a test split"
    )
    parser.add_argument("--run", metavar="DIR", type=Path, action="append", default=[], help="one a stage")
    parser.add_argument(
        "--recipe", metavar="NAME", action="append", default=[], help="one a run (default: its folder's name)"
    )
    parser.add_argument("--hardware", metavar="TEXT")
    parser.add_argument("--note", metavar="TEXT", help="what was trained")
    parser.add_argument("--attack", metavar="FILE", type=Path, help="the output of `lipshift attack --json`")
    args = parser.parse_args(argv)
    try:
        record = build_record(args)
    except (InputError, CertificationError, CheckFailedError) as error:
        print(f"cards.py: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    folder = records.cards_folder()
    folder.mkdir(exist_ok=True)
    for suffix, content in (("json", record.model_dump_json(indent=2) + "\n"), ("md", render_card(record))):
        (folder / f"{args.name}.{suffix}").write_bytes(content.encode())
        print(folder / f"{args.name}.{suffix}")
    return 0


def build_record(args: argparse.Namespace) -> CardRecord:
    dataset = SHIPPED[args.name].dataset.replace("_", "-")
    changes: dict[str, Any] = {key: value for key in ("hardware", "note") if (value := getattr(args, key))}
    if args.recipe and len(args.recipe) != len(args.run):
        raise InputError("Give one --recipe for each --run")
    if args.run:
        recipes = args.recipe or [run.resolve().name for run in args.run]
        changes["stages"] = [read_stage(*pair, dataset) for pair in zip(args.run, recipes, strict=True)]
    if args.attack:
        changes["attack"] = Attack.read(args.attack)

    model = records.open_packaged(args.name)
    record = found = describe(model, args.name, SHIPPED[args.name].path)
    try:
        record = records.read_record(args.name, found)
    except (InputError, CheckFailedError):  # of a record about other weights, nothing carries over
        if not args.data:
            raise
    record = record.replace(**changes, dataset=dataset, lipschitz=found.lipschitz)
    if not (record.stages and record.hardware):
        raise InputError("A new card needs --run and --hardware")
    if record.attack:
        check_attack(record.attack, record)
    return (
        record.replace(accuracy=measure_accuracy(model, *read_images(args.data, dataset)))
        if args.data
        else record
    )


def read_stage(run: Path, recipe: str, dataset: str) -> Stage:
    """Whatever the run changed in its recipe goes into the card's command, so that the command repeats it."""
    if recipe not in shipped_configs():
        raise InputError(f"{recipe!r} is not a recipe in train_configs/. Name the run's with --recipe")
    seconds = RunResults.read(run / "results.json").training_seconds
    planned, used = (
        public_settings(load_config(source).model_dump()) for source in (recipe, run / "config.yaml")
    )
    if used["data.source"] == HIDDEN_PATH and dataset in NAMES:  # a local copy
        used["data.source"] = dataset
    changed = {key: value for key, value in used.items() if value != planned[key] and key not in _INCIDENTAL}
    return Stage(seconds=seconds, recipe=recipe, settings=changed)


def read_images(source: str, dataset: str) -> tuple[ImageSet, str]:
    if source.endswith(".npz"):
        images = npz.read_file(Path(source))
    else:
        splits = load_splits(source, validation_fraction=0)
        if splits.test_name == "held-out":
            raise InputError(f"{source} has no test split")
        images = splits.test
    return images, "validation" if dataset == "tiny-imagenet" else "test"  # its test split has no labels


def check_attack(attack: Attack, record: CardRecord) -> None:
    if attack.weights_sha256 != record.weights_sha256:
        raise InputError(f"The attack was on other weights than the packaged {record.name}")
    too_tight = attack.tightness and attack.tightness.quartiles[1] > 1
    if attack.broken_certificates or too_tight or not attack.vra <= attack.robust <= attack.clean:
        raise CheckFailedError("The attack contradicts the certificates, so no card was written")


if __name__ == "__main__":
    sys.exit(main())
