"""Pick the subcommand, and turn errors into one message and an exit status."""

import argparse
import sys
from collections.abc import Sequence

from torch import OutOfMemoryError

from .. import __version__
from ..errors import CertificationError, CheckFailedError, DivergenceError, InputError
from ..terminal import guarded_output, printable
from . import attack, calibrate, certify, demo, doctor, export, generate, push, report, sweep, train, verify

_COMMANDS = {
    "train": train,
    "certify": certify,
    "verify": verify,
    "attack": attack,
    "report": report,
    "calibrate": calibrate,
    "push": push,
    "export": export,
    "generate": generate,
    "sweep": sweep,
    "demo": demo,
    "doctor": doctor,
}


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="lipshift", description="Image classifiers with a proven l2 radius."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    # With subcommands, argparse takes only the first run of positionals, and leaves later ones over.
    args, left_over = parser.parse_known_args(argv)
    if left_over:
        if "overrides" not in args or any(word.startswith("-") for word in left_over):
            parser.error(f"unrecognized arguments: {printable(' '.join(left_over))}")
        args.overrides += left_over
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    args = parse(argv)
    with guarded_output():
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    try:
        return int(_COMMANDS[args.command].run(args))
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


def _fail(message: object, status: int) -> int:
    print(f"lipshift: {message}", file=sys.stderr)
    return status
