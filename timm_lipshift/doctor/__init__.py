"""Check that a machine trains, resumes, certifies and attacks as it should."""

import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..errors import CheckFailedError
from ..utils.device import best_device
from .machine import check_device, check_versions
from .runs import RECIPES, ShortRun
from .shipped import ShippedModel

# One model of each family. The second is a placed one, which takes other paths.
_MODELS = ("lipshiftv2_nano.cifar10", "lipshift_t_light.cifar10")

Check = Callable[[], str]
"""Gives what it measured, or raises."""


class Finding(NamedTuple):
    name: str
    passed: bool
    text: str
    seconds: float


def examine(overrides: Sequence[str] = ()) -> Iterator[Finding]:
    """Yield each finding once it is made. `overrides`, such as `runtime.precision=fp32`, are for the runs."""
    with TemporaryDirectory(prefix="lipshift-doctor-", ignore_cleanup_errors=True) as folder:
        for name, check in _checks(Path(folder), overrides):
            started = time.monotonic()
            yield Finding(name, *_outcome(check), time.monotonic() - started)


def _checks(folder: Path, overrides: Sequence[str]) -> Iterator[tuple[str, Check]]:
    device = best_device()
    runs = {family: ShortRun(family, overrides, folder / family, device) for family in RECIPES}
    yield "versions", check_versions
    yield "device", lambda: check_device(device)
    for family, run in runs.items():
        yield f"training {family}", run.check_training
        yield f"resume {family}", run.check_resume
        if device.type == "cuda" and run.config.runtime.compile == "auto":  # long runs compile there
            settings = [*overrides, "runtime.compile=true"]
            compiled = ShortRun(family, settings, folder / f"{family}-compiled", device)
            yield f"training {family}, compiled", compiled.check_training
    for name in _MODELS:
        model = ShippedModel(name, device)
        # First, so that whatever `certify` keeps between calls is made under those flags.
        yield f"radii {name}, TF32 and cuDNN on", model.check_radii_with_fast_flags
        yield f"radii {name}", model.check_radii
        yield f"attack {name}", model.check_attack
        yield f"speed {name}", model.check_speed


def _outcome(check: Check) -> tuple[bool, str]:
    try:
        return True, check()
    except CheckFailedError as error:
        return False, str(error)
    except Exception as error:  # a broken driver or library can raise anything
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = " ".join(str(error).split())
        return False, f"{type(error).__name__}: {message} ({Path(place.filename).name}, line {place.lineno})"
