"""The guarantees that a user asks a model for."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..bounds import Certificate
from ..errors import CertificationError
from .arguments import DEFAULT_EPS, Size, as_classes, as_eps, as_images, as_size
from .chain import LayerBound, total_bound
from .devices import device_of_results
from .engine import Proof, ProvenPass, as_class_logits
from .limits import MOST_NUMBERS, require_within

InputSize = int | Sequence[int] | None
"""A side, (height, width) or (channels, height, width). None is the model's own."""


class Certifiable(nn.Module):
    """A model with proven bounds, which takes pixels in [0, 1]. A subclass supplies `_proof`.

    Every guarantee is about the model in eval mode, and about l2 distances over [0, 1] pixels. Images are
    NCHW or CHW, as floats in [0, 1] or as uint8. Where a guarantee could be false, the call raises
    `CertificationError`.
    """

    __jit_unused_properties__ = ["trusted_rules"]

    in_chans: int
    img_size: tuple[int, int]
    num_classes: int
    # The constructor's arguments that, with the weights, fix what the model computes.
    shape_arguments: tuple[str, ...] = ()
    # The measured values that pixels of 0 and 1 stand for. Files are scaled by it; tensors never are.
    value_range: tuple[float, float] | None = None

    def _proof(self, size: Size) -> Proof:
        """Prove the model as it is now, for images of (channels, height, width)."""
        raise NotImplementedError

    @property
    def trusted_rules(self) -> tuple[str, ...]:
        """The sorted names of users' own layers and rules, whose bounds the proof takes on trust."""
        raise NotImplementedError

    def certify(self, x: Tensor, eps: float = DEFAULT_EPS, exact: bool | None = None) -> Certificate:
        """Predict each image's class, and prove an l2 radius within which the prediction cannot change.

        The logits are computed in float64, and the allowance for their rounding is proven. A second, tested
        allowance covers a float32 `model(x)`. `exact=True` leaves the second out, and runs on the CPU.
        `exact=False` computes in float32, with the tested allowance alone, which crafted weights can defeat.
        """
        eps = as_eps(eps)
        return self._proven_pass(x, exact).certificate(eps).to(device_of_results(x))

    def rivals(
        self,
        x: Tensor,
        labels: Tensor | Sequence[int],
        eps: float | Tensor = DEFAULT_EPS,
        exact: bool | None = None,
    ) -> Tensor:
        """Count, for each image, the other classes that might reach or pass its label within eps: int64 [N].

        Where that is below k, the label is proven to stay among the top k.
        """
        return self._proven_pass(x, exact).rivals(labels, eps).to(device_of_results(x))

    def output_bounds(
        self, x: Tensor, eps: float | Tensor = DEFAULT_EPS, exact: bool | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give `low` and `high`, float64 and shaped as `model(x)`. No output leaves them within eps."""
        low, high = self._proven_pass(x, exact).output_bounds(eps)
        return low.to(device_of_results(x)), high.to(device_of_results(x))

    def proven_pass(self, x: Tensor, exact: bool | None = None) -> ProvenPass:
        """Run the images once, for several guarantees or several values of eps."""
        return self._proven_pass(x, exact)

    def class_logits(self, outputs: Tensor) -> Tensor:
        """Turn `model(x)` into [N, K] logits whose argmax is the label, for losses and attacks."""
        return as_class_logits(outputs)

    def lipschitz_constant(self, input_size: InputSize = None) -> float:
        """Give a proven l2 Lipschitz bound from [0, 1] pixels to outputs.

        It leaves out rounding, and so the steps of that size in Softplus and Householder activations.
        Radii and `output_bounds` allow for both.

        `input_size` is a side, (height, width) or (channels, height, width); the model's own by default.
        """
        return total_bound(self.layer_bounds(input_size))

    def layer_bounds(self, input_size: InputSize = None) -> list[LayerBound]:
        """Give the proven bound of each layer, in order. Their product is `lipschitz_constant`."""
        return self._proof(self._size(input_size)).layer_bounds()

    def margin_lipschitz(
        self, input_size: InputSize = None, classes: Tensor | Sequence[int] | None = None
    ) -> Tensor:
        """Give proven Lipschitz bounds on each `z_i - z_j`: float64 [K, K]. Radii are computed from these.

        With N `classes`, such as a batch's labels, only their rows are computed: [N, K].
        """
        proof = self._proof(self._size(input_size))
        count = proof.class_count()
        rows = as_classes(range(count) if classes is None else classes, count)
        require_within(len(rows) * count, MOST_NUMBERS, "Ask for fewer `classes`. Too many bounds")
        table = torch.empty(len(rows), count, dtype=torch.float64, device="cpu")
        for part, chosen in zip(table.split(256), rows.split(256), strict=True):
            part.copy_(proof.margins(chosen))
        return table.scatter_(1, rows[:, None], 0.0)

    def _proven_pass(self, x: Tensor, exact: bool | None) -> ProvenPass:
        images = as_images(x, self.in_chans)
        proof = self._proof(tuple(images.shape[1:]))
        result = proof.run(images, None if exact is None else bool(exact))
        if images.shape[2:] != self.img_size:
            warnings.warn(
                f"These images are {images.shape[2]}x{images.shape[3]}, and the model is made for "
                f"{self.img_size[0]}x{self.img_size[1]}: the certificates are true, but fewer labels may be "
                "right. Resize with timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
                stacklevel=3,
            )
        for remark in proof.remarks(result):
            warnings.warn(remark, stacklevel=3)
        return result

    def _size(self, input_size: InputSize = None) -> Size:
        sides = self.img_size if input_size is None else input_size
        sides = tuple(sides) if isinstance(sides, Sequence) else (sides, sides)
        size = as_size(sides if len(sides) == 3 else (self.in_chans, *sides))
        if len(size) != 3 or size[0] != self.in_chans:
            raise CertificationError(f"The model takes images of {self.in_chans} channel(s), not size {size}")
        return size
