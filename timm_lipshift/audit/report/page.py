"""Fill in the report's page."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, StrictUndefined, Template

from ..coverage import groups_needed
from ..figures import allowance_text, bound_text, interval_text, radius_text, share_text
from ..rules import coverage_text
from .charts import all_charts
from .subjects import Subject

OPENING = '<!doctype html>\n<html lang="en" data-generator="timm_lipshift">'


def render_page(subjects: list[Subject]) -> str:
    return _template().render(subjects=subjects, charts=all_charts(subjects))


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "percent": _percent,
        "bound": bound_text,
        "radius": radius_text,
        "interval": interval_text,
        "allows": allowance_text,
        "coverage_text": coverage_text,
        "groups_needed": groups_needed,
    }
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _percent(value: float | None) -> str:
    return "–" if value is None else share_text(value)
