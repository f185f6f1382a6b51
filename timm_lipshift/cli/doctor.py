"""Check in about a minute that this machine trains, resumes, certifies and attacks as it should."""

import os
from argparse import Namespace

from ..doctor import examine
from ..errors import CheckFailedError, InputError


def run(args: Namespace) -> int:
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
