"""The images on a report's page."""

import base64
import io
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...data import open_samples
from ...errors import InputError
from ...models import CertifiedModel
from ...models.pixels import converted
from ..inputs import map_between, pixel_digest
from ..minimum_norm import minimum_norm_l2
from ..records import CertificateFile, ImageRecord

_THUMBNAIL = 96
_LARGE = 256


class Panel(NamedTuple):
    title: str
    picture: str
    label: int
    distance: float


class Illustration(NamedTuple):
    image: ImageRecord
    panels: list[Panel]
    change: str
    magnified: int


def originals(
    certificate: CertificateFile, data: str, labels: str | None, images: list[ImageRecord]
) -> dict[str, Tensor]:
    """Give only the very pixels that were certified, and none if the data is gone."""
    wanted, found = {image.name: image.sha256 for image in images}, {}
    with suppress(InputError, OSError):
        split, value_range = certificate.data.split, certificate.threat_model.value_range
        samples = open_samples(data, split=split, skip_corrupt=True, labels=labels, value_range=value_range)
        for sample in samples.subset([i for i, name in enumerate(samples.names()) if name in wanted]):
            if pixel_digest(sample.pixels) == wanted[sample.name]:
                found[sample.name] = sample.pixels
    return found


def illustrate(model: CertifiedModel, image: ImageRecord, original: Tensor) -> Illustration | None:
    """Change an image by exactly its radius, towards the nearest attack found. Each class is computed."""
    x = map_between(tuple(original.shape), (model.in_chans, *model.img_size))(original)[None]
    label = model.certify(x, exact=True).label
    change = minimum_norm_l2(model, converted(x, next(model.parameters())), label).cpu().double() - x
    distance = float(change.norm())
    lengths = {"The image": 0, "Changed by its radius": image.radius, "The nearest attack found": distance}
    if not distance > image.radius > 0:
        return None
    shown = torch.cat([x + change * (length / distance) for length in lengths.values()])
    labels = model.certify(shown, exact=True).label.tolist()
    if labels[2] == labels[0]:
        return None
    panels = map(Panel, lengths, (data_url(pixels, _LARGE) for pixels in shown), labels, lengths.values())
    magnified = max(1, int(0.5 / float(change.abs().max())))
    return Illustration(image, list(panels), data_url(0.5 + magnified * change[0], _LARGE), magnified)


def data_url(pixels: Tensor, side: int = _THUMBNAIL) -> str:
    levels = pixels if pixels.dtype == torch.uint8 else (pixels.clamp(0, 1) * 255).round().byte()
    picture = Image.fromarray((levels.permute(1, 2, 0) if len(levels) == 3 else levels[0]).numpy())
    picture.thumbnail((side, side))
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
