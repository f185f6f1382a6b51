from .utils.terminal import command_line, printable, printable_lines  # noqa: F401
