"""Parquet files as the Hugging Face Hub stores image classification sets."""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...utils.requirements import how_to_install
from ..classes import as_vector
from ..decoding import Opener
from ..groups import group_columns
from ..stored import EncodedImages
from ..table import NO_LABEL, SPLIT_NAMES, UNSPLIT, Found, Rows
from .files import FileTree, is_image
from .words import split_named

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels")
# A table about image files, where other parquet files hold the images themselves.
METADATA = "metadata.parquet"


def read_folder(tree: FileTree, column: str, groups: str | None) -> Found:
    """Nothing if the tree has no parquet files, or they only lie beside an image folder's images."""
    paths = [path for path in tree.paths if path[-1].lower().endswith(".parquet")]
    if any(is_image(path[-1]) for path in tree.paths):
        paths = [path for path in paths if not path[-1].lower().endswith(METADATA)]
    if not paths or len({path[:-1] for path in tree.paths if len(path) > 1 and is_image(path[-1])}) > 1:
        return {}
    splits = [_split(path) for path in paths]
    shards: dict[str, list[Path]] = defaultdict(list)
    for path, split in zip(paths, splits if any(splits) else [UNSPLIT] * len(paths), strict=True):
        if split is None:
            raise InputError(
                f"{tree.locate(path)} belongs to no split. Move it away, or put one of "
                f"{', '.join(SPLIT_NAMES)} in its name."
            )
        shards[split].append(tree.locate(path))
    for files in shards.values():
        _check_shards(files)
    return {split: read_shards(files, column, groups) for split, files in shards.items()}


def _split(path: tuple[str, ...]) -> str | None:
    """By the last word that names one, in the file's name or else in its folder's."""
    words = re.findall("[a-z]+", "/".join(path[-2:]).lower())
    return next(filter(None, map(split_named, reversed(words))), None)


def read_records(content: bytes, origin: str) -> list[dict[str, Any]]:
    with _open(Path(origin), content) as file:
        return list(file.read().to_pylist())


def read_shards(files: list[Path], column: str, groups: str | None) -> Rows:
    values, names, columns = zip(*(_labels(file, column) for file in files), strict=True)
    for file, shard_names in zip(files, names, strict=True):
        if shard_names != names[0]:
            raise InputError(f"{files[0]} and {file} name different classes. Keep one data set per folder.")
    origin = str(files[0]) if len(files) == 1 else f"{files[0]} with its other shards"
    if not sum(map(len, values)):
        raise InputError(f"{origin} holds no images. Get a complete copy.")
    images, labels = _Shards(files, list(map(len, values))), np.concatenate(values)
    if (labels == NO_LABEL).all():
        wanted = " or ".join(_LABEL_COLUMNS)
        why = f"{origin} has no column with labels. It needs one named {wanted}, or --labels COLUMN."
        rows = Rows(images, origin=why)
    else:
        rows = Rows.stored(images, labels, names[0], f"the column {columns[0]!r} of {origin}")
    cells: dict[str, list[object]] = defaultdict(list)
    for path in files:
        with _open(path) as file:
            for name in group_columns(
                [name for name in file.schema_arrow.names if name != columns[0]], groups
            ):
                cells[name] += file.read([name])[name].to_pylist()
    if any(len(values) != len(images) for values in cells.values()):
        raise InputError(f"Not all shards of {origin} have the columns {list(cells)}. Keep one data set.")
    return replace(rows, groups=cells)


class _Shards(EncodedImages):
    def __init__(self, files: list[Path], counts: list[int]) -> None:
        self._files, self._starts = files, np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def origin(self, row: int) -> str:
        shard = int(np.searchsorted(self._starts, row, side="right")) - 1
        return f"row {row - self._starts[shard]} of {self._files[shard]}"

    def _openers(self, rows: np.ndarray) -> Iterator[tuple[int, Opener]]:
        is_chosen = np.zeros(len(self), dtype=bool)
        is_chosen[rows] = True
        for row, content in enumerate(content for file in self._files for content in _images(file)):
            if is_chosen[row]:
                yield row, partial(io.BytesIO, content)


def _check_shards(files: list[Path]) -> None:
    if files[0].parent != files[-1].parent:
        raise InputError(f"{files[0]} and {files[-1]} are of different data sets. Pass the folder of one.")
    total = re.search(r"-\d+-of-(\d+)", files[0].name)
    if total and int(total[1]) != len(files):
        raise InputError(
            f"{files[0]} is one of {int(total[1])} shards, but its folder has {len(files)}. "
            "Get a complete copy."
        )


def _labels(path: Path, chosen: str) -> tuple[np.ndarray, list[str] | None, str]:
    with _open(path) as file:
        _column(file, _IMAGE_COLUMNS, path)
        if not chosen and not set(_LABEL_COLUMNS) & set(file.schema_arrow.names):
            return np.full(file.metadata.num_rows, NO_LABEL), None, ""
        column = _column(file, (chosen,) if chosen else _LABEL_COLUMNS, path)
        values = np.asarray(file.read([column])[column].to_pylist())
        try:
            names = json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column][
                "names"
            ]
        except (KeyError, TypeError):
            names = None
    return as_vector(values, len(values), str(path)), names, column


def _images(path: Path) -> Iterator[bytes]:
    with _open(path) as file:
        column = _column(file, _IMAGE_COLUMNS, path)
        cells = (cell for batch in file.iter_batches(256, columns=[column]) for cell in batch[0].to_pylist())
        for row, cell in enumerate(cells):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(content, bytes):
                raise InputError(f"Row {row} of {path} holds no image bytes. Save it with images embedded.")
            yield content


def _column(file: Any, candidates: tuple[str, ...], path: Path) -> str:
    columns = file.schema_arrow.names
    for name in candidates:
        if name in columns:
            return name
    raise InputError(f"{path} has the columns {columns}. It needs one named {' or '.join(candidates)}.")


@contextmanager
def _open(path: Path, content: bytes | None = None) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"Reading {path} needs pyarrow. {how_to_install('parquet')}") from error
    try:
        with pyarrow.parquet.ParquetFile(path if content is None else io.BytesIO(content)) as file:
            yield file
    except (OSError, pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise InputError(
            f"Cannot read {path} ({error}). Get a complete copy; in a Git clone, run 'git lfs pull'."
        ) from error
