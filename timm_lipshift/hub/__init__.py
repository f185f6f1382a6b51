"""Models on their way out: as folders, as Hub repos with cards, and as ONNX."""

from .access import check_push_access
from .card import render_card
from .export import export_model, load_model, store_abstention
from .onnx_export import export_onnx
from .push import push_model, push_shipped
from .record import CardRecord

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
]
