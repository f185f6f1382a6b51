"""Training. Its Lipschitz estimates stay in this package, where no certificate can reach them.

A run, in `run.py`, goes one way: a `Request` becomes a `Plan`, which gives a `State`, and the `Trainer`
takes those two.
"""

from .config import TrainConfig
from .estimate import LipschitzEstimate, register_estimate
from .losses import CertifiedLoss, emma_loss, margin_loss, trades_loss
from .optimizer import OrthogonalAdamW, create_optimizer
from .recipes import load_config, shipped_configs
from .run import train

__all__ = [
    "CertifiedLoss",
    "LipschitzEstimate",
    "OrthogonalAdamW",
    "TrainConfig",
    "create_optimizer",
    "emma_loss",
    "load_config",
    "margin_loss",
    "register_estimate",
    "shipped_configs",
    "trades_loss",
    "train",
]
