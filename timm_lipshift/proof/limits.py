"""What a proof may cost. Past these limits it is refused at once, unless `LIPSHIFT_NO_LIMITS=1` is set."""

import math
import os

from ..errors import CertificationError

MOST_NUMBERS = 2**27
"""In one image, in what any layer makes of it, or in a table of margins."""
MOST_CONVOLVED_PIXELS = 128 * 128
"""In the map of a full convolution, each of whose frequencies is proven apart."""
MOST_FLOPS = 3e13
"""For all such frequencies together."""


def require_within(amount: float, limit: float, what: str) -> None:
    if amount > limit and os.environ.get("LIPSHIFT_NO_LIMITS") != "1":
        raise CertificationError(
            f"{what}: {amount:.3g}, where the limit is {limit:.3g}. Set LIPSHIFT_NO_LIMITS=1 to try anyway"
        )


def require_affordable_work(flops: float, size: tuple[int, ...]) -> None:
    require_within(flops, MOST_FLOPS, f"Use smaller images. A proof at size {size} takes too many operations")


def require_affordable_map(height: int, width: int) -> None:
    what = f"Use smaller images. A full convolution would be proven on {height}x{width}, too many pixels"
    require_within(height * width, MOST_CONVOLVED_PIXELS, what)


def require_affordable_size(size: tuple[int, ...], what: str) -> None:
    require_within(
        math.prod(size), MOST_NUMBERS, f"Use smaller images. {what} of size {size} holds too many numbers"
    )
