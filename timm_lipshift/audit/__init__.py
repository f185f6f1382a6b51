"""Measure a model's certificates, write and check them, try to break them, and answer with them."""

from .adversarial import autoattack_l2, minimum_norm_l2, pgd_l2
from .attack import Attack
from .baseline import Baseline
from .calibration import Calibration
from .certification import Certification
from .image_map import ImageMap
from .inputs import Inputs
from .metrics import evaluate, measure
from .predictor import Answer, Predictor
from .records import read_certificate
from .rules import Abstention, Coverage
from .verification import verify
from .writing import write_certificate

__all__ = [
    "Abstention",
    "Answer",
    "Attack",
    "Baseline",
    "Calibration",
    "Certification",
    "Coverage",
    "ImageMap",
    "Inputs",
    "Predictor",
    "autoattack_l2",
    "evaluate",
    "measure",
    "minimum_norm_l2",
    "pgd_l2",
    "read_certificate",
    "verify",
    "write_certificate",
]
