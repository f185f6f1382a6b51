"""The model families. Importing this registers them with timm."""

from .base import CertifiedModel
from .lipshift import LipShiFT
from .lipshiftv2 import LipShiFTv2

__all__ = ["CertifiedModel", "LipShiFT", "LipShiFTv2"]
