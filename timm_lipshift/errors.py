"""The errors that users are meant to see."""


class InputError(ValueError):
    """Bad input: a config, a data set, an argument. The message names the cause."""


class CertificationError(ValueError):
    """A refusal to certify, because a certificate could be false. The message says why."""


class DivergenceError(RuntimeError):
    """Training reached a loss or weights that are not finite."""


class CheckFailedError(RuntimeError):
    """A check found that something is not what it claims to be. The message names the difference."""
