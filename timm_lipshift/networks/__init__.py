"""Certify a network that was written in plain PyTorch: record what it computes, and prove that."""

from .calls import register_rule
from .checking import RuleCheck, check_rule
from .model import CertifiableNetwork, certifiable

__all__ = ["CertifiableNetwork", "RuleCheck", "certifiable", "check_rule", "register_rule"]
