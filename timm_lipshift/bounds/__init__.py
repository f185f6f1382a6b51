"""Tensors in, proven norms out. `docs/guarantee.md` gives the arguments behind each."""

from .arithmetic import product_up, round_up
from .convolution import convolution_bound, convolution_method, convolution_norm
from .enclosure import Enclosure
from .matrix import matrix_norm, row_distances
from .radius import Certificate, certified_radius
from .rounding import Rounding
from .worst_case import WorstCase

__all__ = [
    "Certificate",
    "Enclosure",
    "Rounding",
    "WorstCase",
    "certified_radius",
    "convolution_bound",
    "convolution_method",
    "convolution_norm",
    "matrix_norm",
    "product_up",
    "round_up",
    "row_distances",
]
