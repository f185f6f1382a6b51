"""Layers that prove their own Lipschitz bounds. All take NCHW, and run fastest in channels-last memory."""

from ..proof import LayerBound, provable
from .activation import Activation, MaxMin, PartialAbs
from .base import LipschitzLayer
from .container import LipschitzSequential
from .conv import LiResConv, PatchConv
from .head import AvgPool, MaxPool, NormalizedHead, NormalizedLinear
from .input_filter import InputFilter
from .norm import BatchCenter, CenterNorm, ChannelCenter, PixelNorm
from .shift import Shift

__all__ = [
    "Activation",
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
    "MaxPool",
    "NormalizedHead",
    "NormalizedLinear",
    "PartialAbs",
    "PatchConv",
    "PixelNorm",
    "Shift",
    "provable",
]
