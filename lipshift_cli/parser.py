"""Pick the subcommand, and read its arguments."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from .commands import COMMANDS
from .package import version


def parse(argv: Sequence[str] | None = None) -> Namespace:
    parser = ArgumentParser(prog="lipshift", description="Image classifiers with a proven l2 radius.")
    parser.add_argument("--version", action="version", version=version())
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    # With subcommands, argparse takes only the first run of positionals, and leaves later ones over.
    args, left_over = parser.parse_known_args(argv)
    if left_over:
        if "overrides" not in args or any(word.startswith("-") for word in left_over):
            # These may be names of files, which must not steer the terminal.
            shown = (char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(left_over))
            parser.error(f"unrecognized arguments: {''.join(shown)}")
        args.overrides += left_over
    return args
