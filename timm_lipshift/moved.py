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
    "data.augmentation": "data.batches",
    "data.disk_cache": "data.loading",
    "data.download": "data.readers.download",
    "data.files": "data.readers.files",
    "data.generation": "generate",
    "data.generation.labeller": "generate",
    "data.generation.run": "generate",
    "data.generation.sampler": "generate",
    "data.label_choice": "data.readers.listing",
    "data.labels": "data.readers.listing",
    "data.listing": "data.readers.listing",
    "data.mapped_npz": "data.readers.npz",
    "data.matching": "data.readers.listing",
    "data.orientation": "data.decoding",
    "data.originals": "data.decoding",
    "data.pictures": "data.decoding",
    "data.readers.class_folders": "data.readers.image_tree",
    "data.readers.digits": "data.readers",
    "data.readers.file_finder": "data.readers.table",
    "data.readers.safe_pickle": "data.readers.cifar",
    "data.readers.table_columns": "data.readers.table_layout",
    "data.readers.table_merge": "data.readers.table_search",
    "data.readers.table_records": "data.readers.table_layout",
    "data.readers.table_text": "data.readers.table_layout",
    "data.scaling": "data.pixels",
    "data.sizing": "data.loading",
    "data.sources": "data.readers",
    "data.stacking": "data.loading",
    "data.stored_images": "data.readers.files",
    "data.survey": "data.loading data.readers.listing",
    "data.tiff": "data.decoding",
    # Training.
    "training.compact_form": "training.finetune",
    "training.config_files": "training.config",
    "training.folder": "training.checkpoint",
    "training.health": "training.validation",
    "training.images": "training.recipe training.validation training.checkpoint",
    "training.limits": "training.run",
    "training.objective": "training.losses",
    "training.power_iteration": "training.estimate",
    "training.results": "training.run",
    "training.resume": "training.checkpoint",
    "training.scales": "training.optimizer",
    "training.schedules": "training.loop",
    "training.start": "training.finetune",
    "training.stopping": "training.checkpoint",
    "training.team": "training.distributed",
    "training.whole_batch": "training.distributed",
    "training.yaml_values": "training.config",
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
    "SUFFIXES": "JSON_SUFFIXES",
    "choose": "choose_columns",
    "read": "read_digits",
    # Training.
    "Team": "World",
    "symptoms": "training_warnings",
    "check": "check_limits",
    "digest": "data_digest",
    "outline": "data_outline",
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


sys.meta_path.insert(0, _OldPaths())  # first: a folder with only stale bytecode would pass for a package
