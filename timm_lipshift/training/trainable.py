"""Find the model that a loop hands over, and what state its weights are in."""

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from ..errors import InputError
from ..layers import NormalizedLinear, PatchConv
from ..layers.integrity import is_built_in
from ..models import CertifiedModel
from ..networks import CertifiableNetwork

# float16 rounding moves a singular value by about 1e-3. Orthogonal steps repair this much in a few steps.
_ORTHOGONAL_WITHIN = 0.02


def unwrapped(model: nn.Module) -> CertifiedModel:
    """Look through `torch.compile` and the wrappers for several devices."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
        return unwrapped(inner)
    if not isinstance(model, CertifiedModel):
        raise InputError(
            f"A {type(model).__name__} has no proven bound to train for. Give one of our models, or "
            "wrap a network with timm_lipshift.certifiable"
        )
    if isinstance(model, CertifiableNetwork):
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("This network has no weights to train: none requires a gradient")
    elif not isinstance(model.head.fc, NormalizedLinear):
        raise InputError("This model has no classifier to train: build it with num_classes of 2 or more")
    return model


def is_trained(model: nn.Module) -> bool:
    """The biases of this package's layers all start at zero."""
    biases = (getattr(layer, "bias", None) for layer in model.modules() if is_built_in(layer))
    return any(bias is not None and bias.any() for bias in biases)


def is_orthogonal(model: nn.Module) -> bool:
    matrices = (layer.weight.flatten(1) for layer in model.modules() if isinstance(layer, PatchConv))
    return all(
        (torch.linalg.svdvals(matrix.detach().cpu().float()) - 1).abs().max() <= _ORTHOGONAL_WITHIN
        for matrix in matrices
    )
