"""The model families. Importing this registers them with timm."""

from .base import CertifiedModel
from .lipshift import LipShiFT
from .lipshiftv2 import LipShiFTv2
from .loading import class_names, open_model, shape_of, timm_name, weights_digest

__all__ = [
    "CertifiedModel",
    "LipShiFT",
    "LipShiFTv2",
    "class_names",
    "open_model",
    "shape_of",
    "timm_name",
    "weights_digest",
]
