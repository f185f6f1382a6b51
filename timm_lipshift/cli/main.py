"""Run the subcommand, and turn errors into one message and an exit status."""

import argparse
import sys
from collections.abc import Sequence

from torch import OutOfMemoryError

from lipshift_cli.parser import parse

from ..errors import CertificationError, CheckFailedError, DivergenceError, InputError
from ..models.registry import import_users_modules
from ..terminal import guarded_output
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


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    return run(parse(argv))


def run(args: argparse.Namespace) -> int:
    with guarded_output():
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    try:
        import_users_modules()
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
