"""Models on their way out: as folders, as Hub repos with cards, and as ONNX."""

from .card import render_card
from .export import export_model, load_model, store_abstention, store_coverage
from .onnx_export import export_onnx
from .push import check_push_access, push_model, push_shipped
from .records import CardRecord

__all__ = [
    "CardRecord",
    "check_push_access",
    "export_model",
    "export_onnx",
    "load_model",
    "push_model",
    "push_shipped",
    "render_card",
    "store_abstention",
    "store_coverage",
]
