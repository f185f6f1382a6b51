"""Certify any ordinary PyTorch classifier: record what it computes, and prove that."""

from .model import CertifiableNetwork, certifiable

__all__ = ["CertifiableNetwork", "certifiable"]
