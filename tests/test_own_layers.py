"""Layers that users write, with state that PyTorch does not register."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from reference import small_model

from timm_lipshift import CertificationError
from timm_lipshift.bounds import WorstCase
from timm_lipshift.layers import LayerBound, LipschitzLayer, MaxMin, provable
from timm_lipshift.layers.cache import remembered


@provable
class Scale(LipschitzLayer):
    """Multiply by the product of whatever `gains` holds."""

    def __init__(self, gains):
        super().__init__()
        self.gains = gains

    def forward(self, x):
        return x * np.prod(self.gains) if isinstance(self.gains, np.ndarray) else x * self.gains[0].prod()

    def prove(self, size):
        return LayerBound(float(self(torch.ones(1))), "scale", size, worst_case=WorstCase(2048))


@pytest.mark.parametrize("hold", [np.asarray, lambda gains: [torch.from_numpy(gains)]], ids=["array", "list"])
@pytest.mark.parametrize("exact", [False, True])
def test_an_edit_that_repr_would_hide_changes_the_bound_and_the_logits(hold, exact):
    gains, x = np.ones(2048, "f4"), torch.rand(4, 3, 8, 8)
    model = small_model("lipshiftv2", 0)
    fresh = deepcopy(model)
    model.stem.append(Scale(hold(gains)))
    before = model.lipschitz_constant()
    model.certify(x, exact=exact)
    gains[1000] = 64
    fresh.stem.append(Scale(hold(gains.copy())))
    assert model.lipschitz_constant() == pytest.approx(64 * before)
    assert torch.equal(model.certify(x, exact=exact).radius, fresh.certify(x, exact=exact).radius)


def test_modules_in_a_plain_container_are_refused():
    layer = Scale(np.ones(1))
    layer.parts = {"first": [MaxMin()]}
    with pytest.raises(CertificationError, match="'parts' holds unregistered modules"):
        layer.lipschitz_constant((2, 1, 1))


def test_plain_settings_keep_their_proof():
    layer, calls = MaxMin(), []
    layer.note = {"sides": (1, 2.5), "name": None}
    for _ in range(2):
        remembered(layer, "layer", "key", calls.append)
    assert calls == ["key"]
