import math

import pytest
import torch
import torch.nn.functional as F
from reference import small_model
from timm.data import Mixup

from timm_lipshift.training import CertifiedLoss, emma_loss, load_config, margin_loss, trades_loss
from timm_lipshift.training.config import OptimizerConfig
from timm_lipshift.training.loop import eps_share, lr_share
from timm_lipshift.training.losses import Objective

RATES = 2 * (1 - torch.eye(4))
FIRST = torch.tensor([0])


def test_emma_clips_each_rivals_radius_and_passes_no_gradient_through_it():
    logits = torch.tensor([[3.0, 0.0, 2.6, 4.0]], requires_grad=True)
    rates = RATES.clone().requires_grad_()
    loss = emma_loss(logits, FIRST, rates, 0.5)
    radii = torch.tensor([0, 0.5, 0.2, 0.005])
    raised = logits.detach() + 2 * radii
    torch.testing.assert_close(loss, F.cross_entropy(raised, FIRST))
    by_logit, by_rate = torch.autograd.grad(loss, [logits, rates])
    torch.testing.assert_close(by_logit, raised.softmax(1) - F.one_hot(FIRST, 4))
    torch.testing.assert_close(by_rate[0], raised.softmax(1)[0] * radii)


@pytest.mark.parametrize("loss", [emma_loss, margin_loss])
@pytest.mark.parametrize(("rates", "eps"), [(RATES, 0.0), (0 * RATES, 0.5)])
def test_without_eps_or_slope_they_are_the_cross_entropy(loss, rates, eps):
    logits = torch.tensor([[1.0, 1.0, 0.0, 2.0]])
    torch.testing.assert_close(loss(logits, FIRST, rates, eps), F.cross_entropy(logits, FIRST))


def test_margin_loss_raises_every_rival_in_full():
    assert margin_loss(torch.tensor([[1.0, 0, 0, 0]]), FIRST, RATES, 0.5) == pytest.approx(math.log(4))


@pytest.mark.parametrize("loss", [emma_loss, margin_loss])
@pytest.mark.parametrize("saturation", [1e-9, 0.25, 1])
def test_saturation_weighs_an_images_gradient_by_a_power_of_its_probability(loss, saturation):
    logits = torch.tensor([[3.0, 0, 1, 2], [-9.0, 5, 0, 0], [-1e4, 0, 0, 0]], requires_grad=True)
    labels = FIRST.expand(3)
    probabilities = torch.stack([-loss(row[None], FIRST, RATES, 0.5) for row in logits.detach()]).exp()
    plain, saturated = (
        torch.autograd.grad(loss(logits, labels, RATES, 0.5, power), logits)[0] for power in (0, saturation)
    )
    torch.testing.assert_close(saturated[:2], (plain * probabilities[:, None] ** saturation)[:2])
    assert saturated.isfinite().all() and loss(logits, labels, RATES, 0.5, saturation) <= 1 / saturation


def test_a_run_trains_with_its_saturation(model):
    images, labels = torch.rand(8, model.in_chans, *model.img_size), torch.arange(8) % 4
    plain, saturated = (
        Objective(model.eval(), load_config("demo", [f"loss.saturation={power}"]))(images, labels, 0.1)
        for power in (0, 1)
    )
    assert saturated < 1 < plain


def test_trades_is_the_divergence_from_the_logits_with_one_more_class():
    logits = torch.tensor([[1.0, 2.0, 1.5, 0.0]])
    extended = torch.cat([logits, torch.tensor([[2.5]])], 1)
    divergence = F.kl_div(extended.log_softmax(1), F.pad(logits.softmax(1), (0, 1)), reduction="sum")
    expected = F.cross_entropy(logits, FIRST) + 3 * divergence
    torch.testing.assert_close(trades_loss(logits, FIRST, RATES, 0.5, weight=3), expected)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", ["emma", "margin"])
def test_at_no_radius_weights_and_smoothing_are_those_of_torch(name, soft, classes):
    model, logits = small_model("lipshiftv2", num_classes=classes), torch.randn(9, classes)
    labels = torch.rand(9, classes).softmax(1) if soft else torch.arange(9) % classes
    options = {"weight": torch.rand(classes), "label_smoothing": 0.2}
    loss = CertifiedLoss(model, 0, name=name, temperature=None, **options)
    torch.testing.assert_close(loss(logits, labels), F.cross_entropy(logits, labels, **options))


@pytest.mark.parametrize("name", ["emma", "margin", "trades"])
def test_a_mix_of_two_labels_gives_that_mix_of_their_losses(name):
    loss = CertifiedLoss(small_model("lipshiftv2"), name=name).eval()
    logits, first, second = torch.randn(8, 4), torch.arange(8) % 4, torch.arange(8) // 2
    mixed = 0.7 * F.one_hot(first) + 0.3 * F.one_hot(second)
    torch.testing.assert_close(loss(logits, mixed), 0.7 * loss(logits, first) + 0.3 * loss(logits, second))


def test_timms_mixup_trains_and_its_smoothing_certifies_no_wrong_class():
    model = small_model("lipshiftv2")
    images, labels = Mixup(num_classes=4)(torch.rand(8, model.in_chans, 8, 8), torch.arange(8) % 4)
    loss, logits, even = CertifiedLoss(model).eval(), model(images), torch.full((8, 4), 0.25)
    assert loss(logits, labels) > loss(logits, labels, eps=0)
    assert loss(logits, even) == loss(logits, even, eps=0)
    loss(logits, labels).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("shape", [{"num_classes": 1}, {"global_pool": "max"}], ids=["one logit", "maximum"])
def test_other_heads_are_estimated_as_they_are_proven(shape):
    model = small_model("lipshiftv2", **shape)
    loss = CertifiedLoss(model)
    torch.testing.assert_close(loss.estimate(50)[1].double(), model.margin_lipschitz(), rtol=0.02, atol=1e-4)
    assert loss(model(torch.rand(4, model.in_chans, 8, 8)), torch.arange(4) % 2).isfinite()


def test_the_papers_schedules():
    assert [eps_share(t / 6, 2 / 3) for t in (0, 1, 2, 4, 6)] == pytest.approx([0, 0.25, 0.5, 1, 1])
    paper = OptimizerConfig()
    assert [paper.lr * lr_share(t, paper) for t in (0, 0.5, 1)] == pytest.approx([5e-4, 2.525e-4, 5e-6])


def test_a_held_then_linear_rate():
    config = OptimizerConfig(schedule="linear", hold=0.2, final_lr_share=0.0)
    assert [lr_share(t, config) for t in (0, 0.2, 0.6, 1)] == pytest.approx([1, 1, 0.5, 0])
