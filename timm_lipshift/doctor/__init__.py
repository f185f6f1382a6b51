"""Check that a machine trains, resumes, certifies and attacks as it should."""

from .examination import Finding, examine

__all__ = ["Finding", "examine"]
