"""Stop and resume: a run's folder, its state as one file that is replaced whole, and Ctrl-C and SIGTERM."""

import hashlib
import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ..atomic import atomic_write, exclusive
from ..data import GeneratedSet, ImageSet, Splits
from ..errors import InputError
from ..models.loading import tensors_digest
from .config import TrainConfig, flatten
from .distributed import World
from .finetune import Origin
from .runtime import Choices

_RESULTS = ("model", "results.json")
_CONTENTS = ("config.yaml", "checkpoint", *_RESULTS)
CHECKPOINT = Path("checkpoint", "state.safetensors")

FORMAT = 1

# These leave the weights alone, or are checked through the data's digest.
_FREE_TO_CHANGE = (
    "log_with",
    "validate_every",
    "prove_every",
    "runtime.graph",
    "checkpoint_seconds",
    "data.source",
    "data.labels",
    "data.generated",
    "data.skip_corrupt",
)
_MOST_CHANGES_SHOWN = 4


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


@dataclass
class Progress:
    """All of a run's state that is not a tensor. Batches and dropout follow from the seed and the step."""

    config: dict[str, Any]
    choices: Choices
    data_digest: str
    step: int = 0
    seconds: float = 0.0
    scaler: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    loss_sum: float = 0.0
    """Over the steps so far of an unfinished epoch."""
    data_outline: dict[str, Any] | None = None
    origin: Origin | None = None
    warnings: dict[str, str] = field(default_factory=dict)
    teacher: dict[str, Any] | None = None


def checkpoint_path(output: Path) -> Path:
    return output / CHECKPOINT


def save(output: Path, progress: Progress, modules: nn.Module, optimizer: Optimizer) -> None:
    tensors = {f"modules.{key}": value for key, value in modules.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{key}": value for key, value in state.items()}
    metadata = {"format_version": str(FORMAT), "progress": json.dumps(asdict(progress))}
    tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
    metadata["sha256"] = _checksum(tensors, metadata["progress"])
    with replacing(output, checkpoint_path(output)) as draft:
        save_file(tensors, draft, metadata)


def read_progress(output: Path) -> Progress:
    """Give the progress, once the whole file has passed its checksum."""
    path = checkpoint_path(output)
    if not path.is_file():
        raise InputError(f"There is nothing to resume: {path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        if metadata["format_version"] == str(FORMAT):
            # The first checkpoints had no sum. A sum under a damaged name must not pass for one of those.
            has_sum = metadata.keys() != {"format_version", "progress"}
            if has_sum and metadata.get("sha256") != _checksum(load_file(path), metadata["progress"]):
                raise ValueError("its bytes have changed since it was written")
            return Progress(**json.loads(metadata["progress"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None
    raise InputError(f"{path} has format {metadata['format_version']!r}; upgrade timm-lipshift to resume it")


def restore(output: Path, modules: nn.Module, optimizer: Optimizer) -> None:
    weights: dict[str, Tensor] = {}
    states: dict[int, dict[str, Tensor]] = {}
    for name, tensor in load_file(checkpoint_path(output)).items():
        owner, _, key = name.partition(".")
        if owner == "modules":
            weights[key] = tensor
        else:
            index, _, key = key.partition(".")
            states.setdefault(int(index), {})[key] = tensor.clone()
    try:
        modules.load_state_dict(weights)
    except RuntimeError as error:
        raise _damaged(checkpoint_path(output), error) from None
    optimizer.load_state_dict({"state": states, "param_groups": optimizer.state_dict()["param_groups"]})


def _checksum(tensors: dict[str, Tensor], progress: str) -> str:
    return hashlib.sha256((tensors_digest(tensors) + progress).encode()).hexdigest()


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is damaged, or not a checkpoint: {' '.join(str(error).split())}. "
        "Put back a good copy, or start again in another --output"
    )


def check_same_settings(config: TrainConfig, earlier: Progress | TrainConfig) -> None:
    before = earlier.config if isinstance(earlier, Progress) else earlier.model_dump()
    if changes := _changes(_settings(before), _settings(config.model_dump())):
        raise InputError(f"Cannot resume with other settings: {'; '.join(changes)}")


def data_digest(splits: Splits, generated: GeneratedSet | None) -> str:
    total = hashlib.sha256(json.dumps([splits.train.classes, len(generated or ())]).encode())
    sample = generated.take(range(0, len(generated), len(generated) // 64 + 1)) if generated else ()
    for tensor in (splits.train.images, splits.train.labels, *sample):
        total.update(tensor.contiguous().numpy().data)
    return total.hexdigest()


def data_outline(train: ImageSet, generated: GeneratedSet | None) -> dict[str, Any]:
    """A digest tells only that images differ. This can tell how."""
    counts = train.labels.bincount(minlength=len(train.classes)).tolist()
    return {
        "the image shape": "x".join(map(str, train.images.shape[1:])),
        "the number of generated images": len(generated or ()),
        "the number of training images": len(train),
        **{f"the size of class {name!r}": count for name, count in zip(train.classes, counts, strict=True)},
    }


def check_same_images(
    digest: str, outline: dict[str, Any], earlier: Progress, output: Path, remedy: str = ""
) -> None:
    if digest != earlier.data_digest:
        changes = _changes(earlier.data_outline, outline) if earlier.data_outline else []
        how = "; ".join(changes[:_MOST_CHANGES_SHOWN]) or "their pixels, labels or order differ"
        raise InputError(
            f"Cannot resume: these are not the images that the run in {output} was started on: {how}"
            + (f". {remedy}" if remedy else "")
        )


def check_processes_agree(progress: Progress, team: World) -> None:
    """A node that cannot see the checkpoint would otherwise start afresh beside those that resume."""
    own = {"the step": progress.step, **_settings(progress.config), "the data's hash": progress.data_digest}
    main, *others = team.gather(own)
    for rank, other in enumerate(others, 1):
        for key in (key for key in main if main[key] != other[key]):
            raise InputError(
                f"The processes disagree: {key} is {main[key]!r} in the first and {other[key]!r} in process "
                f"{rank}. Give every node the same arguments and images and, to resume, a shared --output"
            )


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Validating fills in the keys that an earlier release lacked."""
    flat = flatten(TrainConfig.model_validate(config).model_dump())
    return {key: value for key, value in flat.items() if key not in _FREE_TO_CHANGE}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    pairs = {key: (before.get(key, 0), now.get(key, 0)) for key in before | now}
    return [f"{key} was {old!r} and is now {new!r}" for key, (old, new) in pairs.items() if old != new]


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
