"""A run's folder: who may write to it, and writes that a kill cannot tear."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..atomic import atomic_write
from ..errors import InputError

_RESULTS = ("model", "results.json")
_CONTENTS = ("config.yaml", "checkpoint", *_RESULTS)
CHECKPOINT = Path("checkpoint", "state.safetensors")


def holds_run(output: Path) -> bool:
    return any((output / name).exists() for name in _CONTENTS)


def check_usable(output: Path, resume: bool) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"The output, {output}, is a file and not a folder")
    if not holds_run(output):
        return
    if not resume:
        raise InputError(
            f"{output} already holds a run. Continue it with --resume, or choose another --output"
        )
    if not (output / CHECKPOINT).exists() and any((output / name).exists() for name in _RESULTS):
        raise InputError(
            f"There is nothing to resume: {output} has no checkpoint, and starting again would overwrite its "
            f"finished run. Choose another --output; to train that model further, add --model {output}"
        )


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """The system frees the lock when its process dies, so a killed run leaves none to clear."""
    output.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another run is using {output} now. Wait for it, stop it, or choose another --output"
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(output: Path, target: Path) -> Iterator[Path]:
    """Draft a file or a folder of a run. The run's lock makes its scratch folder safe to clear."""
    try:
        with atomic_write(target, output / ".partial") as draft:
            yield draft
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Could not write {target} ({error}). Any earlier checkpoint is intact: "
            "put that right, then continue with --resume"
        ) from None


def write_text(output: Path, name: str, text: str) -> None:
    with replacing(output, output / name) as draft:
        draft.write_text(text, encoding="utf-8")
