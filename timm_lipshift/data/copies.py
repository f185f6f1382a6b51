"""Copies and near-copies, found in what is noted of each image while it is decoded.

Stored runs and certificates refer to the cut that follows from this. Any change here moves their images.
"""

from collections.abc import Iterator

import numpy as np

from .fingerprints import fingerprints
from .groups import joined, link_equal
from .pixels import Scale, to_uint8
from .table import Table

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


def with_copies(groups: np.ndarray, rows: np.ndarray, labels: np.ndarray, survey: np.ndarray) -> np.ndarray:
    """Also join the identical images among `rows`, and each class's near-copies that are in no group yet.

    Look-alike images, such as stripes, chain up. Where one chain takes most of a class, none counts there.
    """
    rows = rows[survey["is_read"][rows]]
    links = [link_equal(rows, survey["fingerprint"][rows])]
    patterned = rows[(survey["pattern"].any(1) & (np.bincount(groups)[groups] == 1))[rows]]
    for label in np.unique(labels[patterned]):
        members = patterned[labels[patterned] == label]
        chains = np.arange(len(members))
        for pairs in _near_copies(survey["pattern"][members]):
            chains = joined(chains, [pairs])
        if 2 * np.bincount(chains).max() <= (labels[rows] == label).sum():
            links.append((members, members[chains]))
    return joined(groups, links)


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
