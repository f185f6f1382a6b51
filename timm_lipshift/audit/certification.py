"""Certify a stream of images on the exact path."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import timm
import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import __version__
from ..bounds import product_up
from ..errors import InputError
from ..models import CertifiedModel, class_names, shape_of, weights_digest
from ..models.identity import architecture_of, stored_name
from ..networks import CertifiableNetwork
from ..networks.sources import open_stored
from .inputs import Inputs
from .metrics import Tally, batch_size_for
from .records import (
    IN_MEMORY,
    CertificateFile,
    DataRecord,
    Footer,
    Header,
    ImageRecord,
    LayerRecord,
    ModelRecord,
    ThreatModel,
    counted_radius,
)
from .results import default_eps, run_of

RELATIVE_SLACK, ABSOLUTE_SLACK = 2.0**-21, 2.0**-40
"""A file claims this much less than was proven, so that another machine's proof covers it too."""


class CertifiedBatch(NamedTuple):
    images: list[ImageRecord]
    pixels: Tensor
    """As the model saw them."""

    def radii(self) -> Tensor:
        """Give the radii, and below them the original radii."""
        pairs = [(image.radius, image.original_radius) for image in self.images]
        return torch.tensor(pairs, dtype=torch.float64).T


class Certification:
    """One pass over a source, in constant memory: read `header`, iterate the images, then call `footer`.

    The first of `radii` is the main one. For a run's model, the radius and the split default to the run's.
    A model object is copied, so that it may go on training. Without `slack`, figures are as proven here.
    With `original_pixels`, only the radius in each file's own pixels must be above `eps`; by default the
    one in the model's must too. `unseen` is as for `Inputs`.
    """

    def __init__(
        self,
        model: str | Path | CertifiedModel,
        data: str | Path,
        radii: Sequence[float] | None = None,
        *,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        slack: bool = True,
        labels: str | None = None,
        original_pixels: bool = False,
        unseen: bool | None = None,
    ) -> None:
        if radii is not None and not (radii and all(0 <= eps < math.inf for eps in radii)):
            raise InputError(f"Each eps must be a finite number, zero or more; got {list(radii)}")
        self.model, source = private_model(model)
        self.original_pixels = original_pixels
        self.run = run = run_of(source, weights_digest(self.model))
        self.radii = radii or [default_eps(run)]
        self.inputs = Inputs(
            self.model, data, split, limit, skip_corrupt, labels=labels, run=run, unseen=unseen
        )
        self._slack = slack
        self.header = self._header(source)

    def __iter__(self) -> Iterator[ImageRecord]:
        return (image for batch in self.batches() for image in batch.images)

    def batches(self) -> Iterator[CertifiedBatch]:
        self._tally, self._digest = Tally(self.radii, self.original_pixels), hashlib.sha256()
        count = batch_size_for(self.model, self.model.img_size)
        with tqdm(total=len(self.inputs), desc="Certifying", unit="image", delay=2, leave=False) as bar:
            for batch, pixels in self.inputs.batches(count):
                labels, radii, _ = self.model.certify(pixels, exact=True)
                images = []
                for item, label, proven in zip(batch, labels.tolist(), radii.tolist(), strict=True):
                    radius = claimed_radius(proven) if self._slack else proven
                    original_radius = item.image_map.original_radius(radius)
                    image = ImageRecord(
                        name=item.name,
                        sha256=item.sha256,
                        size=list(item.image_map.original),
                        true_label=item.true_label,
                        label=label if radius else None,
                        radius=radius,
                        original_radius=original_radius,
                        certified=counted_radius(radius, original_radius, self.original_pixels)
                        > self.radii[0],
                    )
                    self._tally.add(image)
                    self._digest.update(hashed_part(image))
                    images.append(image)
                yield CertifiedBatch(images, pixels)
                bar.update(len(batch))

    def footer(self) -> Footer:
        inputs = self.inputs
        data = DataRecord(
            source=str(inputs.source),
            split=inputs.samples.split,
            whole=not (inputs.limit or inputs.samples.skipped or inputs.left_out),
            limit=inputs.limit,
            skipped=list(inputs.samples.skipped),
            sha256=self._digest.hexdigest(),
            labels=inputs.labels,
            seen=inputs.left_out,
        )
        return Footer(data=data, summary=self._tally.summary())

    def in_memory(self) -> CertificateFile:
        results = list(self)
        return CertificateFile(**dict(self.header), results=results, **dict(self.footer()))

    def _header(self, source: str) -> Header:
        model, bounds = self.model, self.model.layer_bounds()
        # The layers share the slack, so that their product is still the whole bound.
        factors = [bound.lipschitz * (1 + self._slack * RELATIVE_SLACK / len(bounds)) for bound in bounds]
        return Header(
            kind="timm_lipshift certificate",
            format_version=1,
            versions={
                "timm_lipshift": __version__,
                "timm": timm.__version__,
                "torch": str(torch.__version__),
            },
            threat_model=ThreatModel.of(
                self.inputs.size, self.inputs.samples.value_range, self.original_pixels
            ),
            model=ModelRecord(
                source=source,
                architecture=architecture_of(model) or type(model).__name__,
                arguments=shape_of(model),
                sha256=weights_digest(model),
                classes=list(class_names(model)),
            ),
            lipschitz=product_up(factors),
            layers=[
                LayerRecord(name=bound.name, lipschitz=factor, share=share, method=bound.method)
                for bound, factor, share in zip(bounds, factors, layer_shares(factors), strict=True)
            ],
        )


def hashed_part(image: ImageRecord) -> bytes:
    """Give what the data's hash holds of an image."""
    return json.dumps([image.name, image.sha256, image.true_label]).encode()


def claimed_radius(proven: float) -> float:
    return max(0.0, proven * (1 - RELATIVE_SLACK) - ABSOLUTE_SLACK)


def private_model(model: object) -> tuple[CertifiedModel, str]:
    """Give a model that nobody else holds, and where `verify` can find it."""
    if isinstance(model, str | Path):
        return open_stored(model)
    if isinstance(model, CertifiableNetwork):
        return model.frozen().cpu(), model.source or IN_MEMORY
    if not isinstance(model, CertifiedModel):
        raise InputError(
            f"A {type(model).__name__} has no proven bound. Give a model, its name or its folder, "
            "or wrap it with timm_lipshift.certifiable"
        )
    copy = deepcopy(model).cpu().eval()
    return copy, stored_name(copy) or IN_MEMORY


def layer_shares(factors: Sequence[float]) -> list[float]:
    """Give each layer's share of how far the layers' bounds lie from 1, on a log scale."""
    distances = [abs(math.log(factor)) for factor in factors]
    return [distance / (sum(distances) or 1) for distance in distances]
