"""Keep every released module importable under its old path. Nothing in this package uses one."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_COMMANDS = {
    **dict.fromkeys(("train", "sweep", "generate", "demo"), "training"),
    **dict.fromkeys(("certify", "verify", "attack", "calibrate", "report"), "auditing"),
    **dict.fromkeys(("push", "export"), "sharing"),
}

MOVED: dict[str, str] = {
    # Data.
    # Training.
    # All else.
    "audit.autoattack": "audit.adversarial",
    "audit.baseline": "audit.attack",
    "audit.evaluation": "audit.metrics",
    "audit.gradients": "audit.adversarial",
    "audit.image_map": "audit.inputs",
    "audit.minimum_norm": "audit.adversarial",
    "audit.novelty": "audit.abstention",
    "audit.pgd": "audit.adversarial",
    "audit.report.charts": "audit.report.page",
    "audit.report.pictures": "audit.report.subjects",
    "audit.runs": "audit.results",
    "audit.tally": "audit.metrics",
    "audit.thresholds": "audit.calibration",
    "audit.writers": "audit.certification",
    "cli.options": "cli.auditing",
    "drafts": "atomic",
    "hub.access": "hub.push",
    "hub.datasets": "hub.records",
    "hub.measurement": "hub.records",
    "hub.onnx_check": "hub.onnx_export",
    "hub.onnx_original": "hub.onnx_graph",
    "hub.packaged": "hub.records",
    "hub.record": "hub.records",
    "hub.runs": "hub.records",
    "hub.staging": "hub.push",
    "layers.audit": "layers.integrity",
    "models.core": "models.widening",
    **{f"cli.{command}": f"cli.{home}" for command, home in _COMMANDS.items()},
}
"""Each old module, and the modules that now hold its names, with spaces between."""

RENAMED: dict[str, str] = {
    # Data.
    # Training.
    # All else.
    "drafting": "atomic_write",
}

RELOCATED: dict[tuple[str, str], str] = {
    ("audit.runs", "Run"): "timm_lipshift.audit.results:RunResults",
    ("hub.onnx_original", "INPUT"): "timm_lipshift.hub.onnx_graph:ORIGINAL_INPUT",
    ("hub.onnx_original", "OUTPUTS"): "timm_lipshift.hub.onnx_graph:ORIGINAL_OUTPUTS",
    ("cli.generate", "timesteps"): "lipshift_cli.values:timesteps",
    ("cli.options", "radius"): "lipshift_cli.values:radius",
    **{
        ("cli.options", name): f"lipshift_cli.commands:_{name}"
        for name in ("add_model_and_data", "add_labels", "add_original_pixels")
    },
    **{(f"cli.{name}", "add_arguments"): f"lipshift_cli.commands:{name}" for name in _COMMANDS},
    **{
        (f"cli.{name}", "run"): f"timm_lipshift.cli.{home}:{name}_command" for name, home in _COMMANDS.items()
    },
}
"""Names whose new place or spelling depends on the old module."""


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != __package__ or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(key.startswith(f"{old}.") for key in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        homes = MOVED[path].split()
        for home in reversed(homes):
            names = vars(import_module(f"{__package__}.{home}"))
            vars(module).update({key: value for key, value in names.items() if not key.startswith("__")})
        vars(module).update({old: vars(module)[new] for old, new in RENAMED.items() if new in vars(module)})
        vars(module).update({old: resolve_name(new) for (at, old), new in RELOCATED.items() if at == path})


sys.meta_path.append(_OldPaths())
