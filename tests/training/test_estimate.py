import pytest
import torch
from reference import SMALL, small_model
from torch.utils._python_dispatch import TorchDispatchMode

from timm_lipshift.data import ImageSet
from timm_lipshift.training import (
    LipschitzEstimate,
    OrthogonalAdamW,
    emma_loss,
    load_config,
    margin_loss,
    trades_loss,
)
from timm_lipshift.training.losses import Objective
from timm_lipshift.training.validation import validate


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.parametrize(("sides", "vectors"), [((8, 8), 1), ((2, 7), 4), ((40, 36), 2)])
def test_the_estimate_converges_on_the_proof_from_below(family, sides, vectors):
    """At 40x36 the first block is proven by frequency, so the estimate must follow it there."""
    model = small_model(family, img_size=sides)
    estimate = LipschitzEstimate(model, vectors)
    trunk, margins = estimate(300)
    rivals = ~torch.eye(4, dtype=torch.bool)
    ratios = margins[rivals] / model.margin_lipschitz()[rivals]
    assert ratios.min() > 0.997 and ratios.max() < 1.0001
    assert (trunk * estimate.head_norm()).item() == pytest.approx(model.lipschitz_constant(), rel=0.003)


def test_descending_the_estimate_lowers_the_proven_bound(model):
    def trunk_bound():
        return model.lipschitz_constant() / model.layer_bounds()[-1].lipschitz

    before, estimate = trunk_bound(), LipschitzEstimate(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        estimate()[0].log().backward()
        optimizer.step()
    assert trunk_bound() < before / 2


def test_an_inactive_block_has_finite_gradients_and_can_wake():
    model = small_model("lipshift", 0, branch_scale=0.0)
    estimate = LipschitzEstimate(model)
    estimate()[1].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)
    model.stages[0][1].scale.data += 1
    assert (estimate(100)[0] * estimate.head_norm()).item() == pytest.approx(
        model.lipschitz_constant(), rel=0.01
    )


def test_an_estimate_leaves_no_trace_in_the_model(model):
    before = {key: value.clone() for key, value in model.state_dict().items()}
    LipschitzEstimate(model)()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(8, 8), (6, 20), (20, 6), (6, 5, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonal_steps_reach_a_target_and_stay_orthogonal(shape, dtype):
    weights = [torch.nn.Parameter(torch.nn.init.orthogonal_(torch.empty(shape))) for _ in range(2)]
    targets = []
    for weight in weights:
        left, _, right = torch.linalg.svd(
            (weight + 0.15 * torch.randn(shape)).flatten(1), full_matrices=False
        )
        targets.append((left @ right).view(shape).detach())
    optimizer = OrthogonalAdamW([{"params": weights, "orthogonal": True}], dtype)
    for step in range(150):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 150)
        optimizer.zero_grad()
        sum(
            (weight - target).square().sum() for weight, target in zip(weights, targets, strict=True)
        ).backward()
        optimizer.step()
        assert (torch.linalg.svdvals(weights[0].flatten(1)) - 1).abs().max() < 1e-3
    torch.testing.assert_close(weights, targets, atol=0.01, rtol=0)


def test_other_groups_take_plain_adamw_steps_and_zero_gradients_move_nothing():
    ours, theirs, matrix = (
        torch.nn.Parameter(start) for start in (torch.ones(3), torch.ones(3), torch.eye(3))
    )
    groups = [{"params": [ours]}, {"params": [matrix], "orthogonal": True}]
    ours.grad, theirs.grad, matrix.grad = torch.arange(3.0), torch.arange(3.0), torch.zeros(3, 3)
    OrthogonalAdamW(groups, lr=0.1).step()
    torch.optim.AdamW([theirs], lr=0.1).step()
    torch.testing.assert_close([ours, matrix], [theirs, torch.eye(3)])


@pytest.mark.parametrize("loss", [emma_loss, margin_loss, trades_loss])
def test_rows_give_the_loss_and_gradients_of_all_distances(model, loss):
    estimate, x, labels = (
        LipschitzEstimate(model).eval(),
        torch.rand(5, 3, 8, 8),
        torch.tensor([2, 0, 2, 3, 2]),
    )
    trunk, rows = estimate.by_rows()
    distances = trunk * (rows.head[:, None] - rows.head).norm(dim=2)
    values = [loss(model(x), labels, margins / 2, 0.3) for margins in (rows, distances, estimate()[1])]
    found = [(value, *torch.autograd.grad(value, model.parameters(), retain_graph=True)) for value in values]
    torch.testing.assert_close(found[1:], [found[0]] * 2, atol=1e-5, rtol=1e-4)


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        self.values = max(self.values, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_step_and_validation_build_nothing_of_the_classes_squared():
    classes, config = 2000, load_config("lipshiftv2_pico")
    model = small_model("lipshiftv2", num_classes=classes)
    pixels = torch.randint(256, (classes, 3, 8, 8), dtype=torch.uint8)
    images = ImageSet(pixels, torch.arange(classes), tuple(map(str, range(classes))))
    with Largest() as largest:
        objective = Objective(model, config)
        objective(pixels[:8] / 255, images.labels[:8], 0.1).backward()
        for prove in (False, True):
            validate(model, objective.estimate, images, config, prove)
    assert largest.values < classes**2 / 2


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += 1
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("sides", [(8, 8), (40, 36)])
def test_more_blocks_of_one_shape_add_few_operations_and_each_counts(sides):
    counts = []
    for depth in (1, 6):
        model = small_model("lipshift", depths=(depth, 1), img_size=sides)
        estimate = LipschitzEstimate(model)
        with Counted() as counted:
            estimate.trunk().backward()
        counts.append(counted.count)
    assert counts[1] - counts[0] < 5 * 15
    found = estimate.trunk(300) * estimate.head_norm()
    assert found.item() == pytest.approx(model.lipschitz_constant(), rel=0.005)


def test_the_step_back_to_orthogonal_ignores_a_lowered_precision():
    weight = torch.nn.Parameter(torch.nn.init.orthogonal_(torch.empty(64, 64)))
    weight.grad = torch.randn_like(weight)
    with torch.autocast("cpu", torch.bfloat16):
        OrthogonalAdamW([{"params": [weight], "orthogonal": True}], lr=1e-4).step()
    assert (torch.linalg.svdvals(weight.detach().double()) - 1).abs().max() < 1e-5
