"""Measure a model's certificates, write and check them, try to break them, and answer with them."""

from .abstention import Abstention
from .attack import Attack
from .autoattack import autoattack_l2
from .baseline import Baseline
from .calibration import Calibration
from .certification import Certification
from .evaluation import evaluate
from .image_map import ImageMap
from .inputs import Inputs
from .minimum_norm import minimum_norm_l2
from .pgd import pgd_l2
from .predictor import Answer, Predictor
from .records import read_certificate
from .verification import verify
from .writers import write_certificate

__all__ = [
    "Abstention",
    "Answer",
    "Attack",
    "Baseline",
    "Calibration",
    "Certification",
    "ImageMap",
    "Inputs",
    "Predictor",
    "autoattack_l2",
    "evaluate",
    "minimum_norm_l2",
    "pgd_l2",
    "read_certificate",
    "verify",
    "write_certificate",
]
