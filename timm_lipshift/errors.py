"""The errors that users are meant to see."""

from .utils.terminal import printable_lines


class _Shown(Exception):
    """Messages quote names from files, and end up on a terminal."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class InputError(_Shown, ValueError):
    """Bad input: a config, a data set, an argument. The message names the cause."""


class CertificationError(_Shown, ValueError):
    """A refusal to certify, because a certificate could be false. The message says why."""


class DivergenceError(_Shown, RuntimeError):
    """Training reached a loss or weights that are not finite."""


class CheckFailedError(_Shown, RuntimeError):
    """A check found that something is not what it claims to be. The message names the difference."""
