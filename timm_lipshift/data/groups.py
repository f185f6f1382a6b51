"""Which images are not independent: those of one part or patient, copies, and near-copies."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..errors import InputError
from .classes import composed, loose_name
from .fingerprints import fingerprints
from .pixels import Scale, to_uint8
from .table import Table, counted

EARLIER_CUT = "v0.3"
"""As `groups`, it gives the reading and the cut of release 0.3, which its runs and certificates refer to."""
_AUTOMATIC, _NONE = (None, "auto"), ("none", EARLIER_CUT)

_THINGS = "parts?|patients?|lesions?|subjects?|participants?|specimens?|slides?|videos?|groups?|serial"
# These also head other things, so they count only with a word such as "id".
_MAYBE_THINGS = "case|study|exam|person|individual|animal|plant|wafer|board|unit|item|object|sample|series"
_GROUP_HEADING = re.compile(
    rf"({_THINGS})(name)?|({_THINGS}|{_MAYBE_THINGS})(instance)?(u?ids?|no|nr|num|number|code)"
)
_UNKNOWN = ("", "-", "?", "-1", "na", "n/a", "nan", "none", "null", "unknown")

# A pattern is an image's grey at 16x16 without its lowest frequencies, which most photos share.
_SIDE, _LOW, _LENGTH = 16, 3, 127
_CORRELATION = 0.9
_WAVES = np.rint(64 * np.cos(np.pi * np.outer(np.arange(_SIDE), np.arange(_SIDE) + 0.5) / _SIDE))
_WAVES[0] = 45
_COMPARED_AT_ONCE = 1 << 22

SURVEY = np.dtype(
    [("is_read", bool), ("fingerprint", np.uint64), ("size", np.uint32, 3), ("pattern", np.int8, _SIDE**2)]
)
"""What is noted of each image as its file holds it. Its size is (channels, height, width)."""


def group_columns(headings: Sequence[str], wanted: str | None) -> list[str]:
    """Those that `--groups` names, or by default all that plainly name a part or a patient."""
    if wanted in _AUTOMATIC:
        words = (
            re.sub("[^a-z]", "", heading.lower().rpartition(".")[2] or heading.lower())
            for heading in headings
        )
        return [
            heading for heading, word in zip(headings, words, strict=True) if _GROUP_HEADING.fullmatch(word)
        ]
    return [heading for heading in headings if _key(heading) in _wanted(wanted)]


def check_found(table: Table, wanted: str | None) -> None:
    found = set(map(_key, table.groups))
    if wanted not in (*_AUTOMATIC, *_NONE) and _key(wanted or "") not in found:
        for name in (wanted or "").split(","):
            if _key(name) not in found:
                raise InputError(
                    f"--groups names the column {name!r}, but {table.source} has no such column beside its "
                    "files and labels. Give its heading, or none."
                )


def _wanted(wanted: str | None) -> set[str]:
    return (
        set() if wanted is None or wanted in _NONE else {_key(name) for name in (wanted, *wanted.split(","))}
    )


def _key(text: str) -> str:
    return composed(text).strip().casefold()


def by_columns(table: Table) -> np.ndarray:
    """Each row's group, numbered by its first row. Images are joined if any column joins them."""
    links = []
    for cells in table.groups.values():
        # To join two parts that are spelt alike costs little. To part one would flatter the model.
        keys = np.array([loose_name(cell).casefold() for cell in cells.tolist()], dtype=object)
        rows = np.flatnonzero([key not in _UNKNOWN for key in keys])
        links.append(_equal(rows, keys[rows]))
    return _joined(np.arange(len(table)), links)


def with_copies(groups: np.ndarray, rows: np.ndarray, labels: np.ndarray, survey: np.ndarray) -> np.ndarray:
    """Also join the identical images among `rows`, and each class's near-copies that are in no group yet.

    Look-alike images, such as stripes, chain up. Where one chain takes most of a class, none counts there.
    """
    rows = rows[survey["is_read"][rows]]
    links = [_equal(rows, survey["fingerprint"][rows])]
    patterned = rows[(survey["pattern"].any(1) & (np.bincount(groups)[groups] == 1))[rows]]
    for label in np.unique(labels[patterned]):
        members = patterned[labels[patterned] == label]
        chains = np.arange(len(members))
        for pairs in _near_copies(survey["pattern"][members]):
            chains = _joined(chains, [pairs])
        if 2 * np.bincount(chains).max() <= (labels[rows] == label).sum():
            links.append((members, members[chains]))
    return _joined(groups, links)


def _equal(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return rows, rows[first[inverse]]


def _joined(groups: np.ndarray, links: Iterable[tuple[np.ndarray, ...]]) -> np.ndarray:
    rows = np.arange(len(groups))
    one, other = map(np.concatenate, zip((rows, groups), *links, strict=True))
    if (one == other).all():
        return rows
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(len(rows), len(rows)))
    return _equal(rows, connected_components(graph, directed=False)[1])[1]


def _near_copies(patterns: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    values = patterns.astype(np.float32)  # Whole numbers whose sums are exact, so every machine agrees.
    step = max(1, _COMPARED_AT_ONCE // len(values))
    for start in range(0, len(values), step):
        one, other = np.nonzero(values[start : start + step] @ values[start:].T >= _CORRELATION * _LENGTH**2)
        yield start + one, start + other


def note(survey: np.ndarray, rows: np.ndarray, block: np.ndarray, with_patterns: bool) -> None:
    survey["is_read"][rows], survey["size"][rows] = True, block.shape[1:]
    survey["fingerprint"][rows] = fingerprints(block)
    if with_patterns and min(block.shape[2:]) >= _SIDE:
        survey["pattern"][rows] = _patterns(block)


def take_survey(table: Table, rows: np.ndarray, scale: Scale) -> np.ndarray:
    """Read these images for their copies alone. The pass that uses them reports those that cannot be read."""
    survey = np.zeros(len(table), SURVEY)
    for found, block in table.images.read(rows, lambda _: None, scale):
        note(survey, found, block, with_patterns=True)
    return survey


def _patterns(block: np.ndarray) -> np.ndarray:
    """Every sum is of whole numbers, so that no order of adding can move an image across the cut."""
    step = max(1, min(block.shape[2:]) // (16 * _SIDE))
    grey = to_uint8(block[:, :, ::step, ::step]).sum(1, dtype=np.int64) * (3 // block.shape[1])
    tops, lefts = (np.arange(_SIDE + 1) * length // _SIDE for length in grey.shape[1:])
    sums = np.add.reduceat(np.add.reduceat(grey, tops[:-1], 1), lefts[:-1], 2)
    cells = 4 * sums // np.outer(np.diff(tops), np.diff(lefts))
    spectrum = _WAVES @ (cells - cells.sum((1, 2), keepdims=True) // _SIDE**2) @ _WAVES.T
    spectrum[:, :_LOW, :_LOW] = 0
    spectrum = np.rint(spectrum / 1024).reshape(len(block), -1)
    return np.rint(_LENGTH * spectrum / np.sqrt((spectrum**2).sum(1, keepdims=True)).clip(1))


def if_any(groups: np.ndarray) -> np.ndarray | None:
    """None where every image stands alone."""
    return groups if len(np.unique(groups)) < len(groups) else None


def describe(table: Table, groups: np.ndarray) -> str:
    """Say what was taken for the `groups` of some rows."""
    count = f"{counted(len(groups), 'image')} are {counted(len(np.unique(groups)), 'group')}"
    if table.groups:
        columns = " or ".join(map(repr, table.groups))
        return (
            f"Images with the same {columns} stay together: {count}. --groups names another column, or none."
        )
    if if_any(groups) is None:
        return ""
    return (
        f"Copies and near-copies stay together: {count}. If other images share a part or a patient, say so "
        "in a table's column, such as part_id."
    )


def describe_shared(table: Table, groups: np.ndarray) -> Iterator[str]:
    """Warn of groups in two of the source's own splits, which are never changed."""
    for at, split in enumerate(names := table.labelled_splits):
        rows = table.rows(split)
        if len(shared := rows[np.isin(groups[rows], groups[table.rows(*names[:at])])]):
            example, columns = table.images.name(shared[0]), " or ".join(map(repr, table.groups))
            yield (
                f"{len(shared):,} of the {len(rows):,} {split} images, such as {example}, share their "
                f"{columns} with {' or '.join(names[:at])} images. So figures for that split flatter the "
                "model. Mend the source's splits, or remove them."
            )
