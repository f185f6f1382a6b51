"""Training. Its Lipschitz estimates stay in this package, where no certificate can reach them."""

from .config import TrainConfig
from .config_files import load_config, shipped_configs
from .estimate import LipschitzEstimate
from .losses import emma_loss, margin_loss, trades_loss
from .optimizer import OrthogonalAdamW
from .run import train

__all__ = [
    "LipschitzEstimate",
    "OrthogonalAdamW",
    "TrainConfig",
    "emma_loss",
    "load_config",
    "margin_loss",
    "shipped_configs",
    "trades_loss",
    "train",
]
