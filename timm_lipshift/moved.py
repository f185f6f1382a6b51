"""Keep every released module importable under its old path. Nothing in this package uses one."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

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
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        if package != __package__ or old not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(key.startswith(f"{old}.") for key in MOVED))

    def exec_module(self, module: ModuleType) -> None:
        homes = MOVED[module.__name__.partition(".")[2]].split()
        for home in reversed(homes):
            names = vars(import_module(f"{__package__}.{home}"))
            vars(module).update({key: value for key, value in names.items() if not key.startswith("__")})
        vars(module).update({old: vars(module)[new] for old, new in RENAMED.items() if new in vars(module)})


sys.meta_path.append(_OldPaths())
