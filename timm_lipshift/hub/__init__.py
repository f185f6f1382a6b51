"""Models as folders in the Hugging Face layout."""

from .export import export_model, load_model

__all__ = ["export_model", "load_model"]
