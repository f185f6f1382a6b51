"""Extra training images: sampled from a diffusion model, or labelled by a pretrained teacher.

Neither model has any part in a proof.
"""

from .selection import CopyFinder, find_copies
from .teacher import DEFAULT_TEACHER, Teacher, Verdicts, default_teacher

__all__ = ["DEFAULT_TEACHER", "CopyFinder", "Teacher", "Verdicts", "default_teacher", "find_copies"]
