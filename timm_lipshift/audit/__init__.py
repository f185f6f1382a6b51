"""Measure a model's certificates, write and check them, try to break them, and answer with them."""

from .adversarial import autoattack_l2, minimum_norm_l2, pgd_l2
from .attack import Attack
from .baseline import Baseline
from .calibration import Calibration
from .certification import Certification
from .inputs import ImageMap, Inputs
from .metrics import evaluate
from .predictor import Answer, Predictor
from .records import read_certificate
from .rules import Abstention
from .verification import verify
from .writing import write_certificate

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
