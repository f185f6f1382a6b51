"""The training loop, and its schedules."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from tqdm.auto import tqdm

from ..data import Batches
from ..data.batches import Draw, augmented
from ..data.memory import sent_to
from ..errors import DivergenceError
from ..models import CertifiedModel
from ..utils.terminal import printable
from . import checkpoint, kernel, runtime
from .config import OptimizerConfig
from .false_alarms import limit_false_alarms
from .graphs import CudaGraphed
from .plan import Plan
from .signals import Stopped, stopping_later
from .state import State
from .validation import describe, lower_rates, tracker_values, training_warnings, validate
from .whole_batch import WholeBatch

# Unless the config names an interval: this often, but for no more than this share of the time.
_SAVE_SECONDS, _SAVE_SHARE = 30.0, 0.02
_OF_BATCHES = {
    "crop_padding",
    "flip",
    "vertical_flip",
    "jitter",
    "erase",
    "cutmix",
    "mixup",
    "balance",
    "generated_ratio",
}


class Trainer:
    """Take a state to the end of its plan, with checkpoints on the way. Only `fit` and `save` write."""

    def __init__(self, plan: Plan, state: State) -> None:
        config, world, progress = plan.config, plan.world, state.progress
        self.plan, self.config, self.world = plan, config, world
        self.state, self.progress, self.objective = state, progress, state.objective
        self.accelerator = accelerator = runtime.accelerator_for(
            config, progress.choices, plan.output, world.size
        )
        if accelerator.scaler and progress.scaler:
            accelerator.scaler.load_state_dict(progress.scaler)
        # A part of the batch must hold the same images whatever the number of processes, so with
        # accumulation each process draws the whole batch, and `_parts` takes its shard.
        self._shards = world.size if config.accumulation > 1 else 1
        self.batches = Batches(
            plan.splits.train,
            batch_size=config.batch_size,
            seed=config.seed,
            **config.data.model_dump(include=_OF_BATCHES),
            generated=plan.generated,
            device=world.device,
            rank=world.rank // self._shards,
            world_size=world.size // self._shards,
        )
        self.total_steps = min(config.epochs * self.batches.steps_per_epoch, config.max_steps or sys.maxsize)
        self._whole_batch = WholeBatch(state.objective.model, world)
        self._augmented: Callable[[Draw], Tensor] = augmented
        self._update: Callable[..., Tensor] = self._update_eagerly
        if progress.step < self.total_steps:
            self._speed_up()
        # accelerate's evaluation mode only leaves DDP out, which a process that trains alone must.
        self.prepared = accelerator.prepare_model(self.objective, evaluation_mode=world.size == 1)
        self.optimizer = accelerator.prepare_optimizer(state.optimizer)
        if world.size > 2:
            # DDP regroups the gradients after its first pass, which changes the order of sums of three
            # or more. A dry pass lets a resumed run add as the unbroken one does.
            with self._whole_batch.applied(), runtime.dry_run(self.objective):
                self.prepared(*self._parts(self.batches.draw(0))[0], config.eps).backward()
        widest = torch.float32 if accelerator.device.type == "mps" else torch.float64
        self._loss_sum = torch.tensor(progress.loss_sum, dtype=widest, device=accelerator.device)
        self._clock = self._saved_at = time.monotonic()
        self._saved_step, self._save_took = progress.step, 0.0

    @property
    def model(self) -> CertifiedModel:
        """The weights that the run is judged by."""
        return self.state.average.module if self.state.average else self.objective.model  # type: ignore[return-value]

    def fit(self) -> None:
        progress, total, quiet = self.progress, self.total_steps, not self.world.is_main
        interval = 0.5 if sys.stderr.isatty() else 30
        bar = tqdm(total=total, initial=progress.step, unit="step", disable=quiet, mininterval=interval)
        between_validations = self.config.validate_every * self.batches.steps_per_epoch
        self._clock = time.monotonic()
        with bar, stopping_later() as stop:
            while progress.step < total:
                self._loss_sum += self.step(progress.step)
                progress.step += 1
                bar.update()
                if progress.step % between_validations == 0 or progress.step == total:
                    self._checkpoint(validates=True)
                # A signal may reach one process only, and their clocks differ.
                signal, due = self.world.highest(stop.signal, self._save_is_due())
                if (signal or due) and self._saved_step != progress.step:
                    self._checkpoint(validates=False)
                if signal:
                    raise Stopped(signal)
        if stop.signal:
            raise Stopped(stop.signal)

    def step(self, step: int) -> Tensor:
        """Update the weights once. Nothing here waits for the device, but fp16's check for overflow."""
        config, device, done = self.config, self.accelerator.device, step / self.total_steps
        _seed_dropout(hash((config.seed, step, 0)), device)
        eps = config.eps * config.loss.eps_multiple * eps_share(done, config.loss.eps_ramp)
        schedule: Any = (eps, lr_share(done, config.optimizer))
        if device.type == "cuda":  # a graph, captured or compiled, would freeze plain numbers
            schedule = sent_to(device, torch.tensor(schedule, dtype=torch.float32, device="cpu"))
        mild = self.total_steps - step <= config.data.mild_finish * self.total_steps
        loss = self._update(*schedule, *self.batches.draw(step, mild))
        if self.state.average and not self.optimizer.step_was_skipped:
            _update_average(self.state.average, self.objective.model, config.optimizer.average_decay)
        return loss

    def _update_eagerly(self, eps: Tensor | float, rate: Tensor | float, *draw: Any) -> Tensor:
        config, accelerator, losses = self.config, self.accelerator, []
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * rate
        for part, (images, labels) in enumerate(self._parts(Draw(*draw)), 1):
            reduction = nullcontext() if part == config.accumulation else accelerator.no_sync(self.prepared)
            with reduction, self._whole_batch.applied():
                loss = self.prepared(images, labels, eps) / config.accumulation
                # accelerate divides by the launcher's accumulation steps, which this loop does not use.
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)
            losses.append(loss.detach())
        if config.optimizer.clip:
            accelerator.clip_grad_norm_(self.objective.parameters(), config.optimizer.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).sum()

    def _speed_up(self) -> None:
        """Take each faster path that the run asks for and that every process has, and record which."""
        choices, world, objective = self.progress.choices, self.world, self.objective
        device = self.accelerator.device.type
        if choices["compile"]:
            sample = self._parts(self.batches.draw(0))[0][0]
            with self._whole_batch.applied():
                compiled = runtime.compiled_or_eager(objective.model, sample, self.accelerator)
            choices["compile"] = all(world.gather(compiled is not None))
            if compiled and choices["compile"]:
                objective.features = compiled
            if choices["compile"] and device == "cuda":  # where many small operations cost most
                objective.loss = torch.compile(objective.loss, dynamic=False)
                self._augmented = torch.compile(augmented, dynamic=False)
        if choices.get("kernel"):
            applies = device == "cpu" and not choices["compile"]
            factors = torch.int16 if choices.get("fixed_point") else self.state.dtype
            fused = kernel.fused_features(objective.model, factors) if applies else None
            choices["kernel"] = all(world.gather(fused is not None))
            if fused and choices["kernel"]:
                objective.features = fused
        choices["fixed_point"] = bool(choices.get("fixed_point") and choices.get("kernel"))
        # Loss scaling asks the host at each step, and DDP's buckets are not made for capture.
        can_capture = device == "cuda" and world.size == 1 and not self.accelerator.scaler
        choices["graph"] = self.config.runtime.graph and can_capture
        if choices["graph"]:
            self._update = CudaGraphed(self._update_eagerly, self._go_on_without_graph)

    def _go_on_without_graph(self, error: Exception) -> None:
        self.optimizer.zero_grad()  # those gradients were never computed
        self.progress.choices["graph"] = False
        cause = printable(str(error).partition("\n")[0])
        tqdm.write(f"Warning: no CUDA graph, as with runtime.graph=false: {cause}", file=sys.stderr)

    def save(self) -> None:
        started, scaler = time.monotonic(), self.accelerator.scaler
        self.progress.scaler = scaler.state_dict() if scaler else None
        checkpoint.save(self.plan.output, self.progress, self.state.modules, self.optimizer)
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - started

    def _parts(self, draw: Draw) -> list[tuple[Tensor, Tensor]]:
        """Split a batch by stride, so that each part mixes real and generated images alike."""
        images, labels, count = self._augmented(draw), draw.labels, self.config.accumulation
        first, layout = count * (self.world.rank % self._shards), torch.channels_last
        strides = [slice(first + part, None, count * self._shards) for part in range(count)]
        return [(images[rows].contiguous(memory_format=layout), labels[rows]) for rows in strides]

    def _save_is_due(self) -> bool:
        interval = self.config.checkpoint_seconds
        interval = max(_SAVE_SECONDS, self._save_took / _SAVE_SHARE) if interval is None else interval
        return self.world.is_main and time.monotonic() - self._saved_at >= interval

    def _checkpoint(self, validates: bool) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        epoch = math.ceil(progress.step / per_epoch)
        loss_sum = float(self.accelerator.reduce(self._loss_sum, "mean"))
        progress.seconds += time.monotonic() - self._clock
        progress.loss_sum = 0.0 if validates else loss_sum
        self._loss_sum.fill_(progress.loss_sum)
        with self.world.together():
            tensors = self.state.modules.state_dict().values()
            if not (math.isfinite(loss_sum) and all(tensor.isfinite().all() for tensor in tensors)):
                raise DivergenceError(
                    f"Training diverged in epoch {epoch}: the loss or the weights are no longer finite. "
                    f"The checkpoint of step {self._saved_step:,} is kept. Start a new run with "
                    f"{lower_rates(self.config)}, or in runtime.precision=fp32"
                )
            if self.world.is_main and validates:
                validated = progress.history[-1]["epoch"] if progress.history else 0
                self._validate_and_save(epoch, loss_sum / (progress.step - validated * per_epoch))
            elif self.world.is_main:
                self.save()
        self._saved_step, self._clock = progress.step, time.monotonic()

    def _validate_and_save(self, epoch: int, loss: float) -> None:
        config, progress = self.config, self.progress
        if progress.step == self.total_steps and config.data.false_alarms is not None:
            limit_false_alarms(self.model, self.plan.splits, config.data.false_alarms)
        # The estimate follows the live weights, so averaged ones can only be proven.
        prove = bool(self.state.average or (config.prove_every and epoch % config.prove_every == 0))
        figures = {"epoch": epoch, "seconds": progress.seconds, "loss": loss}
        figures |= validate(self.model, self.objective.estimate, self.plan.splits.validation, config, prove)
        progress.history.append(figures)
        found = training_warnings(progress.history, progress.step, self.total_steps, self.plan.splits, config)
        news = {kind: text for kind, text in found.items() if kind not in progress.warnings}
        # The results keep only the trouble that the run ended in.
        progress.warnings = found if progress.step == self.total_steps else progress.warnings | news
        self.save()
        for line in (describe(figures), *(f"Warning: {text}" for text in news.values())):
            tqdm.write(line, file=sys.stderr)
        self.accelerator.log(tracker_values(figures), step=progress.step)


@torch.no_grad()
def _update_average(average: AveragedModel, model: nn.Module, decay: float) -> None:
    """`update_parameters` would wait for the device, to send it the count."""
    averaged, live = ([*each.parameters(), *each.buffers()] for each in (average.module, model))
    torch._foreach_lerp_(averaged, live, 1 - decay if average.n_averaged else 1.0)
    average.n_averaged += 1


def _seed_dropout(seed: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def eps_share(done: float, ramp: float) -> float:
    """Rise from 0 to 1 over the first `ramp` of the run. At 2/3 this is the paper's `min(3t / 2T, 1)`."""
    return min(done / ramp, 1.0) if ramp else 1.0


def lr_share(done: float, config: OptimizerConfig) -> float:
    """Stay at 1 for `hold`, then fall to `final_lr_share`. `done` is the share of the run that has passed."""
    fallen = max(done - config.hold, 0.0) / (1 - config.hold)
    height = (1 + math.cos(math.pi * fallen)) / 2 if config.schedule == "cosine" else 1 - fallen
    return config.final_lr_share + (1 - config.final_lr_share) * height
