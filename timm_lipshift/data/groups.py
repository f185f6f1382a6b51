"""Groups of images that are not independent, such as those of one part or patient. See also `copies`."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..errors import InputError
from .classes import composed, loose_name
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


def group_columns(headings: Sequence[str], wanted: str | None) -> list[str]:
    """Those that `--groups` names, or by default all that plainly name a part or a patient."""
    if wanted in _AUTOMATIC:
        return list(filter(_names_groups, headings))
    names = () if wanted in _NONE else (str(wanted), *str(wanted).split(","))
    return [heading for heading in headings if _key(heading) in map(_key, names)]


def _names_groups(heading: str) -> bool:
    """Of a nested key such as `meta.patient`, the last part says what it holds."""
    return bool(_GROUP_HEADING.fullmatch(re.sub("[^a-z]", "", heading.lower().rstrip(".").split(".")[-1])))


def check_found(table: Table, wanted: str | None) -> None:
    found = set(map(_key, table.groups))
    if wanted not in (*_AUTOMATIC, *_NONE) and _key(wanted or "") not in found:
        for name in (wanted or "").split(","):
            if _key(name) not in found:
                raise InputError(
                    f"--groups names the column {name!r}, but {table.source} has no such column beside its "
                    "files and labels. Give its heading, or none."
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
        links.append(link_equal(rows, keys[rows]))
    return joined(np.arange(len(table)), links)


def link_equal(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair each row with the first that has its value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return rows, rows[first[inverse]]


def joined(groups: np.ndarray, links: Iterable[tuple[np.ndarray, ...]]) -> np.ndarray:
    """Merge the groups of each linked pair of rows. A group's number is its first row."""
    rows = np.arange(len(groups))
    one, other = map(np.concatenate, zip((rows, groups), *links, strict=True))
    if (one == other).all():
        return rows
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(len(rows), len(rows)))
    return link_equal(rows, connected_components(graph, directed=False)[1])[1]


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
