"""Let an attack take gradients, whatever mode its caller is in."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn

from ..models import CertifiedModel
from ..models.inference import strict_inference


@contextmanager
def attackable(model: nn.Module, x: Tensor, labels: Tensor) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Autograd takes no tensor that was made under `inference_mode`, so give copies of those."""
    with torch.inference_mode(False):
        if any(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers())):
            model = deepcopy(model)
        with strict_inference(model, x.device):
            # A placed model would compare all its weights with their frozen copy at each of many small calls.
            if isinstance(model, CertifiedModel) and (trunk := model.narrow_trunk(x)):
                model = nn.Sequential(trunk, model.head).eval()
            # `certify` leaves the labels of MPS images on the CPU.
            yield model, x.detach().clone(), labels.to(x.device, copy=True)
