"""Faster ways to run frozen layers. They change no function and no bound.

- `prepared`: stand-ins that do once what each pass would repeat.
- `narrow`, `narrow_layers`: stand-ins that leave out the channels that the weights keep at zero.
- `view`: which of them runs for each layer.
"""

from .view import FastView, narrow_trunk

__all__ = ["FastView", "narrow_trunk"]
