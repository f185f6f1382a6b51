"""Check that a machine trains, resumes, certifies and attacks as it should."""

import io
import os
import platform
import subprocess
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from safetensors.torch import load_file
from torch import Tensor

from . import __version__
from .audit import minimum_norm_l2, pgd_l2
from .audit.abstention import unrelated_crops
from .audit.attack import asks_for_cpu, best_device
from .audit.figures import share_text
from .bounds import Certificate
from .errors import CheckFailedError
from .hub.export import WEIGHTS_FILE
from .models import CertifiedModel, open_model
from .proof.inference import strict_arithmetic
from .training import checkpoint, load_config, train
from .utils.requirements import installed_version, requirements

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


# Check the installed versions, and the device.

_SHOWN_PACKAGES = ("torch", "timm", "accelerate", "huggingface-hub")


def check_versions() -> str:
    too_old, missing = [], []
    for wanted in requirements():
        if not (version := installed_version(wanted.name)):
            missing.append(wanted.name)
        elif Version(version).base_version not in wanted.specifier:  # vendors' builds look like pre-releases
            too_old.append(f"{wanted.name} is {version}, and must be {wanted.specifier}")
    if too_old:
        raise CheckFailedError("; ".join(too_old))
    versions = [f"timm-lipshift {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {installed_version(name)}" for name in _SHOWN_PACKAGES]
    # Whatever this command needs has been imported by now, or fails a later check.
    return ", ".join(versions) + (f". Not installed: {', '.join(missing)}" if missing else "")


def check_device(device: torch.device) -> str:
    is_deliberate = asks_for_cpu() or "CUDA_VISIBLE_DEVICES" in os.environ
    if device.type == "cpu" and not is_deliberate and (gpu := _gpu_of_the_driver()):
        cause = f"update the driver for CUDA {torch.version.cuda}" if torch.version.cuda else "it has no CUDA"
        raise CheckFailedError(
            f"nvidia-smi lists {gpu}, which torch {torch.__version__} cannot use: {cause}. "
            "pytorch.org names the command that installs another build"
        )
    if (total := float(torch.ones(8, 8, device=device).matmul(torch.ones(8, device=device)).sum())) != 64:
        raise CheckFailedError(f"{device} adds 64 ones to {total}")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"cuda: {card.name}, {card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    return f"{device}: {platform.machine()}, {platform.system()}, {torch.get_num_threads()} thread(s)"


def _gpu_of_the_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    return listed.strip().partition("\n")[0]


# Train a small model on handwritten digits: once unbroken, and once interrupted and resumed.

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


# Run shipped weights on the device, beside the CPU's exact path.

_IMAGES, _ATTACKED, _STEPS = 48, 12, 15
# As a share of the largest logit. Float32 is some 20 times closer, and TF32 some 20 times further.
_LOGIT_TOLERANCE = 2e-5
# What the float32 path's larger allowance for rounding may cost a radius, and what rounding itself may move.
_ALLOWANCE, _RADIUS_TOLERANCE = 2e-2, 1e-5
_TIMED_SECONDS = 1.0


class ShippedModel:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    def check_radii(self) -> str:
        x = self._pixels.to(self.device)
        label, radius, _ = (part.cpu() for part in self._on_device.certify(x))
        with strict_arithmetic(self.device):
            logits = _logits(self._on_device, x, exact=False)
        exact = self._exact
        error = float((logits - self._exact_logits).abs().max() / self._exact_logits.abs().max())
        gap = exact.radius - radius
        if wrong := int(((label != exact.label) & (radius > 0)).sum()):
            raise CheckFailedError(f"{wrong} certified label(s) are not those of the exact path")
        if not gap.min() >= 0:
            raise CheckFailedError(f"a radius exceeds the exact path's by {-gap.min():.1e}")
        text = f"logits within {error:.1e} of float64's, radii up to {gap.max():.1e} below the exact path's"
        if not (error <= _LOGIT_TOLERANCE and gap.max() <= _ALLOWANCE):
            raise CheckFailedError(f"too far apart: {text}")
        return text

    def check_radii_with_fast_flags(self) -> str:
        """The allowance could hide TF32's errors from the exact path, so compare with plain flags too."""
        x = self._pixels.to(self.device)
        with _fast_flags():
            text, radius = self.check_radii(), self._on_device.certify(x).radius
        if not (moved := (radius - self._on_device.certify(x).radius).abs().max()) <= _RADIUS_TOLERANCE:
            raise CheckFailedError(f"those flags move a radius by {moved:.1e}")
        return text

    def check_attack(self) -> str:
        """Attack on the device. The exact path is the judge."""
        x, (label, radius, _) = self._pixels[:_ATTACKED], (part[:_ATTACKED] for part in self._exact)
        there = self._on_device, x.to(self.device), label.to(self.device)
        inside = pgd_l2(*there, radius.float().to(self.device) * 0.999, _STEPS)
        found = torch.zeros_like(label, dtype=torch.bool)
        for examples in (inside.cpu(), minimum_norm_l2(*there, _STEPS).cpu()):
            lost = self._on_cpu.certify(examples, exact=True).label != label
            distance = (examples.double() - x.double()).flatten(1).norm(dim=1)
            if broken := int((lost & (distance < radius)).sum()):
                raise CheckFailedError(f"{broken} certificate(s) broken: an example lies inside the radius")
            found |= lost
        if not found.any():
            raise CheckFailedError("it changed no label at any distance, so its gradients must be wrong")
        return f"{int(found.sum())} of {len(x)} labels changed, and none inside its radius"

    def check_speed(self) -> str:
        x = self._pixels.repeat(4 if self.device.type == "cpu" else 32, 1, 1, 1).to(self.device)
        self._on_device.certify(x)
        started, images = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _TIMED_SECONDS or not images:
            images += len(self._on_device.certify(x).radius.cpu())
        return f"certifies {images / seconds:,.0f} images a second on {self.device}"

    @cached_property
    def _on_cpu(self) -> CertifiedModel:
        return open_model(self.name).requires_grad_(False)

    @cached_property
    def _on_device(self) -> CertifiedModel:
        return self._on_cpu if self.device.type == "cpu" else deepcopy(self._on_cpu).to(self.device)

    @cached_property
    def _pixels(self) -> Tensor:
        size = (self._on_cpu.in_chans, *self._on_cpu.img_size)
        return torch.stack(list(unrelated_crops(size, _IMAGES))).float()

    @cached_property
    def _exact(self) -> Certificate:
        return self._on_cpu.certify(self._pixels, exact=True)

    @cached_property
    def _exact_logits(self) -> Tensor:
        return _logits(self._on_cpu, self._pixels.double(), exact=True)


def _logits(model: CertifiedModel, x: Tensor, exact: bool) -> Tensor:
    """Give those that `certify` takes its radii from."""
    return model.frozen_view().certifier(tuple(x.shape[1:]), exact).run(x)[0].cpu().double()


@contextmanager
def _fast_flags() -> Iterator[None]:
    """Set what training scripts set, by the older switches that most of them use."""
    backends: Any = torch.backends
    cudnn, operations = backends.cudnn, (backends.cuda.matmul, backends.mkldnn.matmul)
    precisions = [operation.fp32_precision for operation in operations]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Please use the new API")  # says torch 2.9
        before = torch.get_float32_matmul_precision(), cudnn.enabled, cudnn.benchmark
        torch.set_float32_matmul_precision("high")
    cudnn.enabled = cudnn.benchmark = True  # its convolutions use TF32 by default
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        cudnn.enabled, cudnn.benchmark = before[1:]
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision
