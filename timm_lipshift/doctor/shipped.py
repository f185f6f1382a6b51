"""Run shipped weights on the device, beside the CPU's exact path."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..audit import minimum_norm_l2, pgd_l2
from ..audit.novelty import unrelated_crops
from ..bounds import Certificate
from ..errors import CheckFailedError
from ..models import CertifiedModel, open_model
from ..proof.inference import strict_arithmetic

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
