"""Run the subcommand, and turn errors into one message and an exit status."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import OutOfMemoryError

from lipshift_cli.parser import parse

from ..data.readers import NAMES, list_source
from ..errors import CertificationError, CheckFailedError, DivergenceError, InputError
from ..models.registry import import_users_modules
from ..terminal import guarded_output
from . import auditing, sharing, training

_COMMANDS = {
    "train": training.train_command,
    "certify": auditing.certify_command,
    "verify": auditing.verify_command,
    "attack": auditing.attack_command,
    "report": auditing.report_command,
    "calibrate": auditing.calibrate_command,
    "push": sharing.push_command,
    "export": sharing.export_command,
    "generate": training.generate_command,
    "sweep": training.sweep_command,
    "demo": training.demo_command,
    "doctor": training.doctor_command,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    return run(parse(argv))


def run(args: argparse.Namespace) -> int:
    with guarded_output():
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    try:
        import_users_modules()
        for flag in ("data", "unlabelled", "like", "unlike"):
            _require_one_meaning(getattr(args, flag, None))
        return _COMMANDS[args.command](args)
    except (InputError, OSError) as error:
        return _fail(error, 2)
    except (CertificationError, CheckFailedError, DivergenceError) as error:
        return _fail(error, 1)
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, torch has no error type for this.
        if isinstance(error, MemoryError | OutOfMemoryError) or "can't allocate memory" in str(error):
            return _fail("out of memory. Use smaller images, batches or models, or more accumulation", 2)
        raise


def _require_one_meaning(data: str | None) -> None:
    """A user's own `digits` folder must not give way to the named set in silence."""
    if data not in NAMES or not Path(data).exists():
        return
    try:
        list_source(Path(data), allow_missing=True)
    except InputError:
        return
    raise InputError(
        f"{data!r} is both a named data set and a folder of images here. Write ./{data} for the folder, "
        "or run the command from another folder for the named set"
    )


def _fail(message: object, status: int) -> int:
    print(f"lipshift: {message}", file=sys.stderr)
    return status
