"""A run's state on disk: one file, which is replaced whole."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from ..data import EARLIER_CUT
from ..errors import InputError
from ..models.loading import tensors_digest
from .config import TrainConfig
from .folder import CHECKPOINT, replacing
from .runtime import Choices
from .starting import Origin

FORMAT = 1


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

    @property
    def settings(self) -> TrainConfig:
        """`config`, with the keys that an earlier release lacked filled in."""
        return TrainConfig.model_validate(
            self.config | {"data": {"groups": EARLIER_CUT} | self.config["data"]}
        )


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
