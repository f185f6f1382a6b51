"""Stacks that are too large for memory, kept on disk and memory-mapped."""

import hashlib
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..errors import InputError
from .download import cache_folder
from .stacking import Stack, Stacker

_MANIFEST = "manifest.json"


def cached_stack(stacker: Stacker, source: str | Path) -> Stack:
    """What `stacker.fill` returns, as a read-only map. A source keeps a copy for each shape and range."""
    settings = (stacker.size, stacker.channels, *(stacker.value_range or ()))
    identity = ascii((str(Path(source).expanduser().resolve()), *settings))
    slot = cache_folder() / "decoded" / hashlib.sha256(identity.encode()).hexdigest()[:16]
    entry = slot / stacker.fingerprint()
    try:
        slot.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(slot.with_suffix(".lock")):  # The other processes of a run wait, then share the copy.
            if found := _open(entry):
                return found
            shutil.rmtree(slot, ignore_errors=True)
            _build(stacker, entry, source)
            found = _open(entry)
            assert found is not None
            return found
    except OSError as error:
        raise InputError(
            f"The images of {source} need up to {stacker.most_bytes() / 1e6:,.0f} MB, too much for memory, "
            f"and cannot be cached in {slot.parent} ({error}). Set LIPSHIFT_DATA to a folder with room, or "
            "set a smaller data.img_size."
        ) from error


def _open(entry: Path) -> Stack | None:
    try:
        manifest = json.loads((entry / _MANIFEST).read_text())
        shape = tuple(manifest["shape"])
        # A private writable map would count against the memory that the system is willing to promise.
        images = np.memmap(_pixel_file(entry, shape), np.uint8, "r", shape=shape)
        return Stack(images, manifest["skipped"], manifest["warnings"])
    except (FileNotFoundError, ValueError, KeyError):  # Never built, or damaged since.
        return None


def _build(stacker: Stacker, entry: Path, source: str | Path) -> None:
    entry.mkdir(parents=True, exist_ok=True)
    try:
        stack, skipped, warnings = stacker.fill(lambda shape: _allocate(entry, shape))
        assert isinstance(stack, np.memmap)
        stack.flush()
        shape = stack.shape
        del stack
        for file in set(entry.iterdir()) - {_pixel_file(entry, shape)}:
            file.unlink()  # The grey stack that a colour image outgrew.
        if stacker.fingerprint() != entry.name:
            raise InputError(f"The files of {source} changed while they were read. Try again.")
        # Written last: a build that is killed leaves no manifest, or one that does not parse.
        (entry / _MANIFEST).write_text(json.dumps({"shape": shape, "skipped": skipped, "warnings": warnings}))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _allocate(entry: Path, shape: tuple[int, ...]) -> np.ndarray:
    size, free = math.prod(shape), shutil.disk_usage(entry).free
    if size > free:
        raise OSError(f"only {free / 1e6:,.0f} MB are free")
    with _pixel_file(entry, shape).open("w+b") as file:
        if hasattr(os, "posix_fallocate"):  # A disk that fills up under a sparse map kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, np.uint8, "r+", shape=shape)


def _pixel_file(entry: Path, shape: tuple[int, ...]) -> Path:
    return entry / f"pixels-{shape[1]}.u8"
