"""Label images with a pretrained model. A teacher only makes training data, and has no part in a proof."""

from .teacher import DEFAULT_TEACHER, Teacher, Verdicts

__all__ = ["DEFAULT_TEACHER", "Teacher", "Verdicts"]
