"""Layers that prove their own Lipschitz bounds. All take NCHW, and run fastest in channels-last memory."""

from .activation import MaxMin, PartialAbs
from .base import LayerBound, LipschitzLayer, provable
from .container import LipschitzSequential
from .conv import LiResConv, PatchConv
from .head import AvgPool, NormalizedHead, NormalizedLinear
from .input_filter import InputFilter
from .norm import BatchCenter, CenterNorm, ChannelCenter, PixelNorm
from .shift import Shift

__all__ = [
    "AvgPool",
    "BatchCenter",
    "CenterNorm",
    "ChannelCenter",
    "InputFilter",
    "LayerBound",
    "LiResConv",
    "LipschitzLayer",
    "LipschitzSequential",
    "MaxMin",
    "NormalizedHead",
    "NormalizedLinear",
    "PartialAbs",
    "PatchConv",
    "PixelNorm",
    "Shift",
    "provable",
]
