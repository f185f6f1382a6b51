"""Label images with a pretrained model. A teacher only makes training data, and has no part in a proof."""

from .selection import CopyFinder, find_copies
from .teacher import DEFAULT_TEACHER, Teacher, Verdicts, default_teacher

__all__ = ["DEFAULT_TEACHER", "CopyFinder", "Teacher", "Verdicts", "default_teacher", "find_copies"]
