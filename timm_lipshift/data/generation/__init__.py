"""Make a generated set: sample a diffusion model, label the images, and keep the most confident."""

from .run import Generation, generate

__all__ = ["Generation", "generate"]
