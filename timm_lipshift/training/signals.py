"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(KeyboardInterrupt):
    """A signal ended the run. Its folder is ready for `--resume`."""

    @property
    def signal(self) -> int:
        return int(self.args[0])


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise `Stopped` on either signal. For work that leaves nothing to save."""

    def stop(number: int) -> None:
        raise Stopped(number)

    with _handled(stop):
        yield


@contextmanager
def stopping_later() -> Iterator[StopRequest]:
    """Only note either signal: half-way through a step there is no state to save."""
    request = StopRequest()

    def note(number: int) -> None:
        # A second Ctrl-C means now. A second SIGTERM does not: schedulers and launchers each send one.
        if number == request.signal == signal.SIGINT:
            raise Stopped(number)
        request.signal = number

    with _handled(note):
        yield request


@contextmanager
def _handled(handler: Callable[[int], None]) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if allowed else ()
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
