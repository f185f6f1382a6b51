"""Check in about a minute that this machine trains, resumes, certifies and attacks as it should."""

import os
from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", help="for its short runs, such as runtime.precision=fp32"
    )


def run(args: Namespace) -> int:
    from timm_lipshift.doctor import examine
    from timm_lipshift.errors import CheckFailedError, InputError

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
