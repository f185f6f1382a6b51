"""Layers that users write, with state that PyTorch does not register."""

import threading
from copy import deepcopy

import numpy as np
import pytest
import torch
from reference import small_model

from timm_lipshift import CertificationError
from timm_lipshift.bounds import WorstCase
from timm_lipshift.layers import LayerBound, LipschitzLayer, LipschitzSequential, MaxMin, provable
from timm_lipshift.proof.cache import freeze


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


def test_plain_settings_keep_their_proof(model):
    model.head.note = {"sides": (1, 2.5), "name": None}
    assert model.frozen_view() is model.frozen_view()


def test_a_class_attribute_that_prove_reads_is_followed(model):
    @provable
    class Louder(LipschitzLayer):
        gain = 1.0

        def forward(self, x):
            return self.gain * x

        def prove(self, size):
            return LayerBound(self.gain, "scale", size)

    model.stem.append(Louder())
    before = model.lipschitz_constant()
    Louder.gain = 64.0
    assert model.lipschitz_constant() == pytest.approx(64 * before)


def test_what_cannot_be_copied_does_not_stop_a_proof():
    layer = Scale(np.full(1, 2.0))
    layer.lock = threading.Lock()
    assert layer.lipschitz_constant((2, 1, 1)) == 2


def test_settings_that_cannot_be_copied_stay_whole_under_each_name():
    layer = Scale([torch.tensor(2.0), threading.Lock()])
    layer.first = layer.second = layer.gains
    ((_, frozen),) = freeze([("scale", layer)])
    assert [len(getattr(frozen.module, name)) for name in ("gains", "first", "second")] == [2, 2, 2]


@provable
class Flip(LipschitzLayer):
    """It works out its weight on leaving training, as orthogonal layers often do."""

    def __init__(self):
        super().__init__()
        self.raw = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("ready", torch.ones(()))

    def train(self, mode=True):
        if self.training and not mode:
            self.ready.copy_(self.raw.detach().sign())
        return super().train(mode)

    def forward(self, x):
        return x * (self.raw.sign() if self.training else self.ready)

    def prove(self, size):
        return LayerBound(1.0, "sign change", size)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_layer_is_certified_as_eval_would_leave_it(model, exact, training):
    x, flip = torch.rand(4, 3, 8, 8), Flip()
    model.stages.append(flip)
    model.train(training)
    flip.raw.data.neg_()
    found = model.certify(x, exact=exact)
    assert flip.training == training and flip.ready == 1
    assert torch.equal(found.label, model.eval()(x).argmax(1))
    assert torch.equal(found.radius, model.certify(x, exact=exact).radius)


@provable
class Crop(LipschitzLayer):
    """It claims to keep its size, so the pooling after it would be credited with too many positions."""

    def __init__(self, when):
        super().__init__()
        self.when = when

    def forward(self, x):
        return x[:, :, :1, :1] if self.when(x) else x

    def prove(self, size):
        return LayerBound(1.0, "crop", size)


def test_a_wrong_output_size_gets_no_bound(model):
    model.stages.append(Crop(lambda _: True))
    for call in (
        model.lipschitz_constant,
        lambda: LipschitzSequential(model.stages[-1]).layer_bounds((2, 2, 2)),
    ):
        with pytest.raises(CertificationError, match=r"Crop.*output_size"):
            call()


@pytest.mark.parametrize("exact", [False, True])
def test_an_output_size_that_is_wrong_for_real_images_gets_no_certificate(model, exact):
    model.stages.append(Crop(torch.any))
    with pytest.raises(CertificationError, match=r"stages\.2.*output_size"):
        model.certify(torch.rand(2, 3, 8, 8), exact=exact)
