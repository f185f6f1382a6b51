"""What a network's own code shows of its constants and its rounding, with no help from the proof."""

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.functional import jacobian

from timm_lipshift import certifiable
from timm_lipshift.bounds.flow import rounding_errors


def dense(function, x):
    return jacobian(lambda x: function(x[None]).flatten(), x, vectorize=True).flatten(1)


def norm_of(layer, size):
    """Give the proven bound of a layer alone, and the norm of its Jacobian."""
    net = nn.Sequential(layer, nn.Flatten()).double().eval()
    true = torch.linalg.matrix_norm(dense(net, torch.rand(size, dtype=torch.float64)), 2)
    return certifiable(net, size).lipschitz_constant(), float(true)


def steepest(net, size, steps=25):
    """Search pairs of inputs of many sizes for the largest slope."""
    stream = torch.Generator().manual_seed(0)
    x, change = torch.randn(2, 16, *size, dtype=torch.float64, generator=stream)
    scales = torch.logspace(-1, 2, 16, dtype=torch.float64).view(-1, 1, 1, 1)
    x, best = x * scales, 0.0
    for _ in range(steps):
        change = (0.1 * scales * F.normalize(change, dim=(1, 2, 3))).requires_grad_()
        rise = (net(x + change) - net(x.clone())).flatten(1).norm(dim=1)
        best = max(best, float((rise / (0.1 * scales.flatten())).detach().max()))
        change = torch.autograd.grad(rise.square().sum(), change)[0] + 1e-9 * change.detach()
    return best


def require_sound(net, size, **normalisation):
    """Test a float32 network's bounds against Jacobians and attacks, and its allowances against its errors.

    Gives its proven constant.
    """
    model = certifiable(net.eval(), size, **normalisation).requires_grad_(False)
    x = torch.rand(4, *size)
    proof, results, truths = model._proof(), {}, {}
    constants = [item.double() if item.is_floating_point() else item for item in proof.graph.constants]
    torch.testing.assert_close(
        proof.graph.run(x, visit=results.__setitem__), model._through_net(x.clone()), rtol=1e-3, atol=1e-4
    )
    proof.graph.run(x.double(), constants, truths.__setitem__)
    steps = proof.steps
    norms = {step: results[node].reshape(4, -1).double().norm(dim=1) for node, step in steps.step_of.items()}
    errors = rounding_errors(steps.steps, steps.bounds, norms, torch.zeros(4).double(), False).total
    for node, step in steps.step_of.items():
        assert ((results[node] - truths[node]).reshape(4, -1).norm(dim=1) <= errors[step].base).all()

    # The record, with the weights that float32 worked out, is what the bounds are about.
    def wide(x):
        return proof.graph.run(x, constants)

    margins, constant = model.margin_lipschitz(), model.lipschitz_constant()
    for point in x.double():
        matrix = dense(wide, point)
        assert torch.linalg.matrix_norm(matrix, 2) <= constant * (1 + 1e-14)
        distances = torch.cdist(matrix, matrix, compute_mode="donot_use_mm_for_euclid_dist")
        assert (distances <= margins + 1e-14 * constant).all()
    assert steepest(wide, size, 6) <= constant * (1 + 1e-6) + 1e-9

    label, radius, _ = model.certify(x.double(), exact=True)
    assert all((model.certify(x, exact=exact).radius <= radius).all() for exact in (None, False))
    change, length = torch.zeros_like(x.double()), radius.clamp_max(1e3).view(-1, 1, 1, 1)
    for _ in range(5):
        logits = wide(x + change.requires_grad_())
        assert (logits.argmax(1) == label)[radius > 0].all()
        rival = logits.scatter(1, label[:, None], -math.inf).amax(1) - logits.gather(1, label[:, None])[:, 0]
        step = F.normalize(torch.autograd.grad(rival.sum(), change)[0], dim=(1, 2, 3))
        change = F.normalize(change.detach() + length * step, dim=(1, 2, 3)) * length * (1 - 1e-12)
    return constant


def require_tight(layer, size, within=1.001):
    """Test a layer alone, and that its own code comes this close to the bound."""
    constant = require_sound(net := nn.Sequential(layer, nn.Flatten()), size)
    net, x = deepcopy(net).double(), torch.rand(size, dtype=torch.float64) - 0.5
    true = float(torch.linalg.matrix_norm(dense(lambda x: net(x.clone()), x), 2))
    assert true <= constant * (1 + 1e-6) and constant <= within * true
