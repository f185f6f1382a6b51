"""Turn a request into a plan, for a new run or for one that resumes. Only caches are written."""

from dataclasses import replace

from ..data import GeneratedSet
from ..teaching.labelling import Task, load_pseudo_labels, teach
from ..utils.distributed import World
from . import checkpoint, defaults, runtime, starting
from .checkpoint import Progress
from .config import DataConfig, TrainConfig, flatten, with_values
from .folder import PSEUDO_LABELS, check_usable
from .limits import check_before_reading, check_limits
from .plan import Plan, read_splits
from .request import Request
from .sameness import check_processes_agree, check_same_settings, fixed_settings


def plan_for(request: Request, world: World) -> Plan:
    """Refuse whatever can be refused before any work. Every process must call this."""
    with world.together():
        runtime.check_trackers(request.config)
        check_usable(request.output, request.resume)
        is_saved = request.resume and checkpoint.checkpoint_path(request.output).exists()
        earlier = checkpoint.read_progress(request.output) if is_saved else None
        # A node that cannot see the checkpoint would otherwise start afresh beside those that resume.
        check_processes_agree({"the step": earlier.step if earlier else 0, "resuming": is_saved}, world)
        plan = _resumed_plan(request, earlier, world) if earlier else _new_plan(request, world)
        check_limits(plan.config, plan.empty_model, world.size)
        check_processes_agree(fixed_settings(plan.config), world)
    return plan


def _new_plan(request: Request, world: World) -> Plan:
    config, pretrained = request.config, starting.open_pretrained(request.config.model)
    if pretrained:
        request = replace(request, config=_with_range(config, pretrained.model.value_range))
    if request.given is not None:
        plan = defaults.fit_to_data(request, pretrained, world)
    else:
        if config.data.img_size and config.model.form == "dense" and not pretrained:
            check_before_reading(config, world.size)
        splits = read_splits(request.config.data, pretrained.required_size if pretrained else None)
        plan = Plan(request, world, splits, pretrained)
    plan = _with_extra_images(plan)
    notes = [f"{request.output} holds no checkpoint, so the run starts from the beginning."] * request.resume
    return replace(plan, notes=(*notes, *defaults.describe_choices(request.config, plan.config), *plan.notes))


def _with_extra_images(plan: Plan) -> Plan:
    task, generated = _task_of(plan.config.data), _generated(plan)
    if not (task.teacher or task.unlabelled):
        return replace(plan, generated=generated)
    pseudo_labels = teach(task, plan.splits, generated, plan.world)
    generated = pseudo_labels.joined(None if task.relabels else generated, plan.splits.train)
    return defaults.fit_to_extra_images(replace(plan, generated=generated, pseudo_labels=pseudo_labels))


def _resumed_plan(request: Request, earlier: Progress, world: World) -> Plan:
    """The run takes the choices that it was started with, and no key that its release lacked."""
    started_with, asked = earlier.settings, flatten(request.config.model_dump())
    keys = flatten(earlier.config) if request.given is None else request.given
    config = with_values(started_with, {key: asked[key] for key in keys if key in asked})
    config = _with_range(config, started_with.data.value_range)
    check_same_settings(config, started_with)

    splits = read_splits(config.data, earlier.origin["input_size"] if earlier.origin else None)
    notes = (f"Resuming from step {earlier.step:,}.",)
    plan = Plan(replace(request, config=config), world, splits, earlier=earlier, notes=notes)
    generated = None if _task_of(config.data).relabels else _generated(plan)
    if earlier.teacher:
        pseudo_labels = load_pseudo_labels(request.output / PSEUDO_LABELS, earlier.teacher, splits.train)
        generated = pseudo_labels.joined(generated, splits.train)
    return replace(plan, generated=generated)


def _with_range(config: TrainConfig, inherited: tuple[float, float] | list[float] | None) -> TrainConfig:
    """A range is stated once: a run that gives none takes its starting model's, or its checkpoint's."""
    if config.data.value_range or not inherited:
        return config
    return with_values(config, {"data.value_range": list(inherited)})


def _generated(plan: Plan) -> GeneratedSet | None:
    data = plan.config.data
    if not data.generated:
        return None
    return GeneratedSet(
        data.generated, like=plan.splits.train, count=data.generated_count, seed=plan.config.seed
    )


def _task_of(data: DataConfig) -> Task:
    return Task(**data.model_dump(include=set(Task._fields)))
