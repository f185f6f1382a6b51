"""Measure a model's certificates, write and check them, and try to break them."""

from .attack import Attack
from .autoattack import autoattack_l2
from .certification import Certification
from .evaluation import evaluate
from .image_map import ImageMap
from .inputs import Inputs
from .minimum_norm import minimum_norm_l2
from .pgd import pgd_l2
from .records import read_certificate
from .verification import verify
from .writers import write_certificate

__all__ = [
    "Attack",
    "Certification",
    "ImageMap",
    "Inputs",
    "autoattack_l2",
    "evaluate",
    "minimum_norm_l2",
    "pgd_l2",
    "read_certificate",
    "verify",
    "write_certificate",
]
