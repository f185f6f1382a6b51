"""A run's folder: who may use it, and how its files are written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import Timeout
from safetensors import SafetensorError

from ..errors import InputError
from ..utils.atomic import atomic_write, exclusive

CONFIG, EXPORT, RESULTS, PSEUDO_LABELS = "config.yaml", "model", "results.json", "model-labelled.npz"
CHECKPOINT = Path("checkpoint", "state.safetensors")


def holds_run(output: Path) -> bool:
    return any((output / name).exists() for name in (CONFIG, CHECKPOINT.parent, EXPORT, RESULTS))


def check_usable(output: Path, resume: bool) -> None:
    if output.exists() and not output.is_dir():
        raise InputError(f"The output, {output}, is a file and not a folder")
    if not holds_run(output):
        return
    if not resume:
        raise InputError(
            f"{output} already holds a run. Continue it with --resume, or choose another --output"
        )
    if not (output / CHECKPOINT).exists() and any((output / name).exists() for name in (EXPORT, RESULTS)):
        raise InputError(
            f"There is nothing to resume: {output} has no checkpoint, and starting again would overwrite its "
            f"finished run. Choose another --output; to train that model further, add --model {output}"
        )


@contextmanager
def locked(output: Path) -> Iterator[None]:
    output.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            held.enter_context(exclusive(output / ".lock", wait=False))
        except Timeout:
            raise InputError(
                f"Another run is using {output} now. Wait for it, stop it, or choose another --output"
            ) from None
        yield


@contextmanager
def replacing(output: Path, target: Path) -> Iterator[Path]:
    """Draft a file of a run. The run's lock makes its scratch folder safe to clear."""
    with writing(target), atomic_write(target, output / ".partial") as draft:
        yield draft


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(
            f"Could not write {target} ({error}). Any earlier checkpoint is intact: "
            "put that right, then continue with --resume"
        ) from None


def write_text(output: Path, name: str, text: str) -> None:
    with replacing(output, output / name) as draft:
        draft.write_text(text, encoding="utf-8")
