"""Ground truth that owes nothing to the bounds: dense matrices, read off `forward`."""

import copy
import math

import timm
import torch

import timm_lipshift  # noqa: F401

SMALL = {
    "lipshift": ("lipshift_t", {"embed_dim": 12, "depths": (1, 1)}),
    "lipshiftv2": ("lipshiftv2_pico", {"widths": (16, 24), "depths": (1, 1), "patch_size": 2}),
}


def small_model(family, noise=0.1, **kwargs):
    name, shape = SMALL[family]
    model = timm.create_model(name, **{"img_size": 8, "num_classes": 4, **shape, **kwargs})
    return perturbed(model, noise).eval()


def perturbed(module, noise):
    for tensor in module.state_dict().values():
        tensor.add_(noise * torch.randn_like(tensor))
    return module


def in_float64(module):
    return copy.deepcopy(module).double().eval()


def without_biases(module):
    """A float64 copy of an affine module's linear part. Subtracting f(0) would cancel at extreme scales."""
    module = in_float64(module)
    for name, tensor in module.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.zero_()
    return module


def dense(linear_map, size):
    count = math.prod(size)
    with torch.no_grad():
        return linear_map(torch.eye(count, dtype=torch.float64).view(count, *size)).flatten(1).T


def norm(matrix):
    scale = float(matrix.abs().max()) or 1.0
    return float(torch.linalg.matrix_norm(matrix / scale, 2)) * scale


def jacobian(module, x):
    """At one CHW image."""
    exact = in_float64(module)
    return torch.autograd.functional.jacobian(
        lambda image: exact(image[None]).flatten(), x.double(), vectorize=True
    ).flatten(1)


def ideal_radius(model, x, label):
    """The radius in float64, with no allowance."""
    logits = in_float64(model)(x.double()).detach()
    radii = (logits.gather(1, label[:, None]) - logits) / model.margin_lipschitz(x.shape[1:])[label]
    return radii.scatter(1, label[:, None], math.inf).amin(1)


def attacked(objective, x, eps, steps=12):
    """Raise each image's objective by projected gradient steps, also outside [0, 1], to just inside eps."""
    change = torch.zeros_like(x)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(objective(x + change.requires_grad_()).sum(), change)
        change = change.detach() + eps * torch.nn.functional.normalize(gradient.flatten(1)).view_as(x)
        change = change.renorm(2, 0, eps * (1 - 1e-5))
    return x + change
