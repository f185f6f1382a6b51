"""All that training changes. A plan gives it either afresh or from its checkpoint."""

from dataclasses import replace

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ..models import CertifiedModel
from ..models.value_range import as_value_range
from . import checkpoint, runtime, starting
from .checkpoint import Progress
from .losses import Objective
from .optimizer import create_optimizer
from .plan import Plan
from .sameness import check_same_images, data_digest, data_outline


class State:
    def __init__(self, plan: Plan, model: CertifiedModel, progress: Progress) -> None:
        config, self.progress = plan.config, progress
        torch.set_num_threads(progress.choices["threads"])
        self.objective = Objective(model.to(plan.world.device), config)
        self.dtype = torch.bfloat16 if progress.choices["precision"] == "bf16" else torch.float32
        scales = plan.origin.get("scales", {}) if plan.origin else {}
        self.optimizer = create_optimizer(model, config.optimizer, direction_dtype=self.dtype, scales=scales)
        self.average = AveragedModel(model) if config.optimizer.average_decay else None
        self.modules = nn.ModuleDict({"objective": self.objective, "average": self.average or nn.Identity()})


def start(plan: Plan) -> State:
    config, train = plan.config, plan.splits.train
    model = _model(plan)
    starting.initialize(model, plan.pretrained, plan.origin, train, config)
    progress = Progress(
        config.model_dump(),
        _choices(plan),
        data_digest(plan.splits, plan.generated),
        data_outline=data_outline(train, plan.generated),
        origin=plan.origin,
        teacher=plan.pseudo_labels.record if plan.pseudo_labels else None,
    )
    return State(plan, model, progress)


def resume(plan: Plan, earlier: Progress) -> State:
    check_same_images(plan.splits, plan.generated, earlier, plan.output)
    choices = earlier.choices.copy()
    choices["device"] = plan.world.device.type
    can_keep = all(plan.world.gather(runtime.has_hardware_for(choices["precision"], choices["device"])))
    if plan.config.runtime.precision == "auto" and not can_keep:
        choices = _choices(plan)
    state = State(plan, _model(plan), replace(earlier, choices=choices, history=earlier.history.copy()))
    checkpoint.restore(plan.output, state.modules, state.optimizer)
    return state


def _choices(plan: Plan) -> runtime.Choices:
    # Nodes may differ in their hardware, but must compute alike.
    choices = plan.world.gather(runtime.choose(plan.config, plan.forward_flops * plan.images_to_see))[0]
    choices["threads"] = runtime.threads_of(plan.config)
    return choices


def _model(plan: Plan) -> CertifiedModel:
    """Give the model with random weights. The run's seed starts here."""
    config = plan.config
    torch.manual_seed(config.seed)
    model = starting.create(config.model, plan.splits.train, plan.origin)
    model.value_range = as_value_range(config.data.value_range)
    starting.check_exportable(model, config.model, plan.origin)
    return model
