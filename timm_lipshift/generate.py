"""`lipshift generate`, for programs: `generate(Generation(count), "set.npz")`."""

from .teaching.generation import Generation, generate

__all__ = ["Generation", "generate"]
