"""Find a certificate's images again, and draw them and an attack on one."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...data import EARLIER_CUT, open_samples
from ...data.fingerprints import pixel_digest
from ...errors import InputError
from ...proof import Certifiable
from ...proof.devices import converted
from ..adversarial import minimum_norm_l2
from ..image_map import map_between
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
    certificate: CertificateFile, data: str, labels: str | None, images: Sequence[ImageRecord]
) -> Iterator[tuple[ImageRecord, Tensor]]:
    """Yield only the very pixels that were certified, and none if the data is gone."""
    wanted = {image.name: image for image in images}
    with suppress(InputError, OSError):
        samples = open_samples(
            data,
            split=certificate.data.split,
            skip_corrupt=True,
            labels=labels or certificate.data.labels,
            groups=certificate.data.groups or EARLIER_CUT,
            value_range=certificate.threat_model.value_range,
        ).uncut()
        for sample in samples.subset([i for i, name in enumerate(samples.names()) if name in wanted]):
            if pixel_digest(sample.pixels) == wanted[sample.name].sha256:
                yield wanted[sample.name], sample.pixels


def as_seen(model: Certifiable, original: Tensor) -> Tensor:
    return map_between(tuple(original.shape), (model.in_chans, *model.img_size))(original)


def illustrate(model: Certifiable, image: ImageRecord, original: Tensor) -> Illustration | None:
    """Change an image by exactly its radius, towards the nearest attack found. Each class is computed."""
    x = as_seen(model, original)[None]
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
