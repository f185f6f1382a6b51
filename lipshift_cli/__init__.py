"""The `lipshift` command, which answers `--help` and a mistyped flag at once.

It lies outside `timm_lipshift`, since importing that registers the models, and so takes seconds to load timm.
"""

import gc
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path

from .commands import COMMANDS
from .parser import parse

__all__ = ["main", "parse"]


def main(argv: Sequence[str] | None = None) -> int:
    """Exit with 0 for success, 1 for a failed check and 2 for bad input."""
    args = parse(argv)
    _import_package()
    if isinstance(sys.stdout, TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        with suppress(OSError):  # its descriptor was redirected to a pipe after it was opened
            sys.stdout.reconfigure(errors="backslashreplace")
    return _run(args)


def _import_package() -> None:
    """Torch and timm make objects that live for ever, and searching them for garbage slows start-up."""
    if "timm_lipshift" in sys.modules:
        return
    gc.disable()
    try:
        import_module("timm_lipshift.audit")
        gc.freeze()
    finally:
        gc.enable()


def _run(args: Namespace) -> int:
    from torch import OutOfMemoryError

    from timm_lipshift.errors import CertificationError, CheckFailedError, DivergenceError, InputError
    from timm_lipshift.models.registry import import_users_modules

    try:
        import_users_modules()
        for flag in ("data", "unlabelled", "like", "unlike"):
            _require_one_meaning(getattr(args, flag, None))
        return int(COMMANDS[args.command].run(args))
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
    from timm_lipshift.data.readers import NAMES, read_source
    from timm_lipshift.errors import InputError

    if data not in NAMES or not Path(data).exists():
        return
    try:
        read_source(Path(data), allow_missing=True)
    except InputError:
        return
    raise InputError(
        f"{data!r} is both a named data set and a folder of images here. Write ./{data} for the folder, "
        "or run the command from another folder for the named set"
    )


def _fail(message: object, status: int) -> int:
    from timm_lipshift.utils.terminal import printable_lines

    print(printable_lines(f"lipshift: {message}"), file=sys.stderr)
    return status
