"""Fit a run to its hardware: threads, precision and compilation."""

import ctypes
import logging
import os
import platform
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, get_args

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ..errors import InputError
from ..models import CertifiedModel
from ..utils.device import best_device
from .config import TrainConfig
from .kernel import fixed_point_pays

Precision = Literal["fp32", "bf16", "fp16"]

# Compiling takes about a minute. These are the forward FLOPs of a run from which that is repaid.
_FLOPS_WORTH_COMPILING = {"cpu": 1.5e13, "cuda": 1e15}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Choices(TypedDict):
    """What `auto` came to. A checkpoint records it, so that a resumed run computes the same way."""

    device: str
    precision: Precision
    compile: bool
    threads: int
    kernel: NotRequired[bool]
    fixed_point: NotRequired[bool]
    graph: NotRequired[bool]


def choose(config: TrainConfig, flops: int) -> Choices:
    """`flops` counts the forward passes of the whole run."""
    device, wish = best_device().type, config.runtime
    precision = precision_of(config)
    compile_ = wish.compile
    if compile_ == "auto":
        # On a CPU the hand-written paths, which compilation bypasses, are as fast, unless matrix units
        # leave little but element-wise work.
        may_pay = device == "cuda" or (
            device == "cpu" and precision == "bf16" and torch.cpu._is_amx_tile_supported()
        )
        compile_ = may_pay and flops >= _FLOPS_WORTH_COMPILING[device]
    return Choices(
        device=device,
        precision=precision,
        compile=compile_,
        threads=threads_of(config),
        kernel=wish.kernel and device == "cpu",
        fixed_point=(wish.precision, precision) == ("auto", "fp32") and fixed_point_pays(),
    )


def budget_kind() -> str:
    """Name the budgets that a run gets. MPS gets a CPU's."""
    return "cuda" if best_device().type == "cuda" else "cpu"


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def precision_of(config: TrainConfig) -> Precision:
    return (
        best_precision(best_device().type) if config.runtime.precision == "auto" else config.runtime.precision
    )


def best_precision(device: str) -> Precision:
    launched_with = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched_with in ("bf16", "fp16"):
        return "bf16" if launched_with == "bf16" else "fp16"
    return "bf16" if has_hardware_for("bf16", device) else "fp32"


def has_hardware_for(precision: Precision, device: str) -> bool:
    """torch emulates the others, which can take twenty times as long."""
    if precision != "bf16":
        return precision == "fp32" or device != "cpu"
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device == "cpu" and torch.cpu._is_avx512_bf16_supported()


def launcher_notes(choices: Choices) -> Iterator[str]:
    """Say where a run departs from `accelerate launch`, which passes `no` whether or not it was asked to."""
    taken, asked = choices["precision"], os.environ.get("ACCELERATE_MIXED_PRECISION")
    if asked and taken != (asked_for := "fp32" if asked == "no" else asked):
        remedy = f": runtime.precision={asked_for} changes that" * (asked_for in get_args(Precision))
        yield f"Training in {taken}, although accelerate's mixed_precision is {asked!r}{remedy}."
    if (backend := os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()) != "no":
        yield f"accelerate's dynamo_backend, {backend!r}, is not used: runtime.compile=true compiles a run."


def threads_of(config: TrainConfig) -> int:
    """`accelerate launch` sets OMP_NUM_THREADS=1 unasked, which would leave all other cores idle."""
    if config.runtime.threads:
        return config.runtime.threads
    if "ACCELERATE_MIXED_PRECISION" not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return torch.get_num_threads()
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def forward_flops(model: CertifiedModel) -> int:
    """Count the matrix arithmetic of one image's forward pass."""
    x, training = next(model.parameters()).new_zeros(1, model.in_chans, *model.img_size), model.training
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.eval()(x)
    model.train(training)
    return counter.get_total_flops()


def check_trackers(config: TrainConfig) -> None:
    """accelerate only warns about a tracker that is missing, and the run would go unlogged."""
    for name in config.log_with:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise InputError(f"log_with names {name!r}; accelerate knows {', '.join(LOGGER_TYPE_TO_CLASS)}")
        if name not in map(str, get_available_trackers()):
            raise InputError(f"log_with names {name!r}, which is not installed: pip install {name}")


def accelerator_for(config: TrainConfig, choices: Choices, output: Path, processes: int) -> Accelerator:
    on_cpu = choices["device"] == "cpu"
    if on_cpu and choices["precision"] == "fp16":
        raise InputError("fp16 needs a GPU; on a CPU set runtime.precision to bf16 or fp32")
    AcceleratorState._reset_state(True)  # else a second run in this process inherits the first's precision
    accelerator = Accelerator(
        cpu=on_cpu,
        mixed_precision="no" if choices["precision"] == "fp32" else choices["precision"],
        dynamo_backend="no",  # the launcher's would compile the whole step again, and switch TF32 on
        log_with=list(config.log_with) or None,
        project_dir=output / "logs",
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
    )
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) != accelerator.num_processes:
        raise InputError(
            f"{launched} processes were launched, but accelerate sees {accelerator.num_processes}"
        )
    if config.batch_size % (processes * config.accumulation):
        raise InputError(
            f"batch_size ({config.batch_size}) must divide among {processes} processes "
            f"times {config.accumulation} accumulation steps"
        )
    if processes > 1:  # the gradient of a 1x1 kernel differs only in the strides of its sides of length 1
        warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
    torch.set_num_threads(choices["threads"])
    return accelerator


@contextmanager
def process_restored() -> Iterator[None]:
    """Put back the settings of the whole process that a run, or a library on its behalf, changes."""
    with warnings.catch_warnings(), ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        undo.callback(_put_back, os.environ, dict(os.environ))
        # With a run's state left in it, accelerate would refuse the caller another precision.
        for state in (AcceleratorState._shared_state, PartialState._shared_state):
            undo.callback(_put_back, state, dict(state))
        yield


def _put_back(mapping: MutableMapping[str, Any], saved: dict[str, Any]) -> None:
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)


@contextmanager
def deterministic(enabled: bool) -> Iterator[None]:
    if enabled:  # torch 2.9 refuses every product on CUDA without it, a teacher's too
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if not enabled or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and faulting it in again costs a tenth of a step.

    Nothing can undo this, so only a program that owns its process may call it. `train` does not.
    """
    if best_device().type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def compiled_or_eager(
    model: CertifiedModel, trial: Tensor, accelerator: Accelerator
) -> Callable[..., Tensor] | None:
    """Compile the features' forward and backward passes, or give None where that fails."""
    compiled = torch.compile(model.forward_features, dynamic=False)
    try:
        with dry_run(model):
            with accelerator.autocast():
                features = compiled(trial)
            features.float().mean().backward()
    except Exception as error:  # a missing compiler shows up as any of several errors
        logging.getLogger(__name__).info("Training without torch.compile: %s", error)
        return None
    return compiled


@contextmanager
def dry_run(model: nn.Module) -> Iterator[None]:
    """Undo what a forward and a backward pass leave behind."""
    buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        yield
    finally:
        model.zero_grad()
        for buffer, saved in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(saved)
