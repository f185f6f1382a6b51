"""Image classifiers for timm whose predictions come with a proven l2 radius. Importing registers them."""

from .bounds import Certificate
from .errors import CertificationError, InputError
from .models import CertifiedModel, LipShiFT, LipShiFTv2
from .networks import CertifiableNetwork, certifiable, check_rule, register_rule
from .proof import Certifiable, LayerBound

__version__ = "0.4.0"

__all__ = [
    "Certifiable",
    "CertifiableNetwork",
    "Certificate",
    "CertificationError",
    "CertifiedModel",
    "InputError",
    "LayerBound",
    "LipShiFT",
    "LipShiFTv2",
    "certifiable",
    "check_rule",
    "register_rule",
]
