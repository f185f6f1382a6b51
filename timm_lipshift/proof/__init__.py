"""From bounds on layers to guarantees about images. `docs/guarantee.md` gives the argument in words.

Read it in this order:

- `base`: `Certifiable`, whose methods are all that a user calls.
- `engine`: what an engine must prove, and how radii and intervals follow from that.
- `chain`, `view`, `certifier`: the engine for layers that run in turn. `networks` has the one for graphs.
- `integrity`, `cache`, `inference`: what makes sure that the network that runs is the one that was proven.
- `arguments`, `devices`, `limits`: what a call accepts, where it runs, and what it may cost.
"""

from .arguments import DEFAULT_EPS, Size, as_eps
from .base import Certifiable
from .chain import LayerBound
from .engine import ProvenPass
from .integrity import provable

__all__ = ["DEFAULT_EPS", "Certifiable", "LayerBound", "ProvenPass", "Size", "as_eps", "provable"]
