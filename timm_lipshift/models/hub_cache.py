"""Before version 2, the Hub client falls back on its cache if the Hub is silent, but not if it hangs up."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from huggingface_hub import try_to_load_from_cache

Result = TypeVar("Result")


def or_cached(place: str, online: Callable[[], Result], cached: Callable[[Path], Result]) -> Result:
    """Give `online()` or, after a hang-up, `cached(folder)` for an earlier download of `REPO[@REVISION]`."""
    try:
        return online()
    except Exception as error:
        if type(error).__name__ != "RemoteProtocolError" or not place:  # by name: httpx may be absent
            raise
        repo, _, revision = place.partition("@")
        weights = try_to_load_from_cache(repo, "model.safetensors", revision=revision or None)
        if not (isinstance(weights, str) and Path(weights).with_name("config.json").is_file()):
            raise
    return cached(Path(weights).parent)
