"""Render a record as a Hub model card. Its words are in `card.md.jinja`."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import yaml
from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from ..audit.figures import bound_text, interval_text, share_text
from ..models.registry import is_users
from ..models.value_range import unit_text
from .licences import licence_metadata
from .markdown import code_block, json_list, text
from .records import DATASETS, HIDDEN_PATH, CardRecord, Stage


def render_card(record: CardRecord, repo: str | None = None) -> str:
    """Give the card for the Hub repo `repo` or, without one, for the weights that ship in the package."""
    title, architecture = repo.rpartition("/")[2] if repo else record.name, record.name.partition(".")[0]
    return _template().render(
        dict(record),
        repo=repo,
        title=title,
        metadata=_metadata(record, title).to_yaml(),
        architecture=architecture,
        is_users=is_users(architecture),
        dataset=DATASETS.get(record.dataset or ""),
        commands=list(_commands(record.stages)),
    )


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "text": text,
        "bound": bound_text,
        "percent": share_text,
        "interval": interval_text,
        "radius": _radius,
        "unit": unit_text,
        "duration": _duration,
        "count": "{:,}".format,
        "code": lambda code, language: code_block(language, code),
        "json_list": json_list,
        "yaml": lambda values: yaml.safe_dump(values, sort_keys=False),
    }
    return environment.get_template("card.md.jinja")


def _metadata(record: CardRecord, title: str) -> ModelCardData:
    dataset = DATASETS.get(record.dataset or "")
    hub_id, results = dataset.hub_id if dataset else None, []
    if accuracy := record.accuracy:
        metrics = [("accuracy", "Clean accuracy", accuracy.clean)]
        metrics += [("vra", f"Proven VRA at l2 {_radius(at.eps)}", at.vra) for at in accuracy.certified]
        if recall := accuracy.recall:
            certified = f"Mean certified recall at l2 {_radius(accuracy.certified[0].eps)}"
            metrics[:0] = [
                ("recall", "Mean recall", recall.clean),
                ("certified_recall", certified, recall.vra),
            ]
        results = [
            EvalResult(
                task_type="image-classification",
                task_name="Image Classification",
                dataset_type=hub_id or "custom",
                dataset_name=dataset.title if dataset else "Custom",
                dataset_split=accuracy.split,
                metric_type=kind,
                metric_name=name,
                metric_value=round(value, 6),
            )
            for kind, name, value in metrics
        ]
    return ModelCardData(
        library_name="timm",
        pipeline_tag="image-classification",
        tags=["timm", "image-classification", "certified-robustness", "lipschitz"],
        datasets=[hub_id] if hub_id else None,
        model_name=title if results else None,
        eval_results=results or None,
        **licence_metadata(record.license),
    )


def _commands(stages: Sequence[Stage]) -> Iterator[str]:
    outputs: list[str] = []
    for stage in stages:
        if not stage.recipe:
            continue
        words, settings = ["accelerate", "launch", "train.py", "--config", stage.recipe], dict(stage.settings)
        if outputs and settings.get("model.name") == HIDDEN_PATH:
            settings["model.name"] = outputs[-1]
        output = f"runs/{stage.recipe}"
        if output in outputs:  # a run refuses a folder that is in use
            output = f"{output}-{len(outputs) + 1}"
            words += ["--output", output]
        outputs.append(output)
        words += [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in settings.items()
        ]
        yield shlex.join(words)


def _radius(eps: float) -> str:
    return f"{round(eps * 255)}/255" if math.isclose(eps * 255, round(eps * 255)) else f"{eps:.4g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
