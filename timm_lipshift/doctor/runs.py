"""Train a small model on handwritten digits: once unbroken, and once interrupted and resumed."""

import io
import threading
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..audit.figures import share_text
from ..errors import CheckFailedError
from ..hub.export import WEIGHTS_FILE
from ..training import checkpoint, load_config, train

# Between them: both optimisers, dropout, dropped paths, crops and the paper's estimate. Some biases have a
# true gradient of zero, and the default epsilon would scale their rounding errors up to whole steps.
_SHARED = "data.source=digits data.crop_padding=1 model.drop_rate=0.1 batch_size=64 optimizer.epsilon=1e-4"
RECIPES = {
    "lipshiftv2": "demo epochs=3",
    "lipshift": "lipshift_t epochs=3 model.embed_dim=16 model.depths=[1,1] optimizer.lr=1e-2",
}
_LEAST_ACCURACY = 0.4
# A device may add in any order, and training spreads the difference. As a share of the weights' norm:
_MOST_DRIFT = 0.05


class ShortRun:
    def __init__(self, family: str, overrides: Sequence[str], folder: Path, device: torch.device) -> None:
        recipe, *settings = f"{RECIPES[family]} {_SHARED}".split()
        self.config, self.device = load_config(recipe, [*settings, *overrides]), device
        self._unbroken, self._resumed = folder / "unbroken", folder / "resumed"

    def check_training(self) -> str:
        choices, clean = self._results["runtime"], self._results["clean"]
        if choices["device"] != self.device.type:
            raise CheckFailedError(f"it ran on {choices['device']}, and not on {self.device.type}")
        if not clean >= _LEAST_ACCURACY:
            raise CheckFailedError(f"it learned too little: {share_text(clean)} of the test digits are right")
        ways = [choices["precision"], *(key for key, value in choices.items() if value is True)]
        if self.config.runtime.compile is True and not choices["compile"]:
            ways.append("eager, since torch.compile fails here")
        return (
            f"{share_text(clean)} of the test digits right after {self._results['training_seconds']:.1f} s "
            f"on {choices['device']} ({', '.join(ways)})"
        )

    def check_resume(self) -> str:
        _ = self._results
        with redirect_stderr(_Interrupter(self._resumed)), suppress(_Interrupted):
            train(self.config, self._resumed)
            raise CheckFailedError("the run ended without having saved its progress on the way")
        step = checkpoint.read_progress(self._resumed).step
        with redirect_stderr(io.StringIO()):
            train(self.config, self._resumed, resume=True)
        verdict = compare(_weights(self._unbroken), _weights(self._resumed), self.device)
        return f"stopped at step {step} of {checkpoint.read_progress(self._resumed).step}; {verdict}"

    @cached_property
    def _results(self) -> dict[str, Any]:
        # With `resume`, a second try after an error meets that error again, and not a used folder.
        with redirect_stderr(io.StringIO()):
            return train(self.config, self._unbroken, resume=True) or {}


def compare(unbroken: Tensor, resumed: Tensor, device: torch.device) -> str:
    if torch.equal(unbroken, resumed):
        return "bit-identical to the unbroken run"
    change = resumed - unbroken
    drift = float(change.norm() / unbroken.norm())
    largest = float(change.abs().max())
    text = f"weights differ from the unbroken run's by up to {largest:.1e}, and by {drift:.1e} of their norm"
    if device.type == "cpu" or not drift <= _MOST_DRIFT:
        raise CheckFailedError(text)
    return text


def _weights(output: Path) -> Tensor:
    tensors = load_file(output / "model" / WEIGHTS_FILE)
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


class _Interrupted(KeyboardInterrupt):
    """Unlike the user's own Ctrl-C, this one does not end the command."""


class _Interrupter(io.StringIO):
    """Stops a run at its first remark after a checkpoint. A timer would miss on a fast machine."""

    def __init__(self, output: Path) -> None:
        super().__init__()
        self._output, self._is_armed, self._thread = output, True, threading.get_ident()

    def write(self, text: str) -> int:
        # tqdm also writes from a thread of its own.
        may_stop = self._is_armed and threading.get_ident() == self._thread
        is_saved = may_stop and checkpoint.checkpoint_path(self._output).exists()
        if is_saved and checkpoint.read_progress(self._output).step:
            self._is_armed = False
            raise _Interrupted
        return len(text)
