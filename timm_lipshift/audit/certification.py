"""Certify a stream of images on the exact path."""

import hashlib
import json
import math
import sys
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
from ..models import class_names, shape_of, weights_digest
from ..models.identity import architecture_of, stored_name
from ..models.loading import class_count
from ..networks import CertifiableNetwork
from ..networks.sources import open_stored
from ..proof import Certifiable
from .image_map import ImageMap
from .inputs import Input, Inputs
from .metrics import batch_size_for, check_top_k, top_k_radii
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
from .tally import Tally

RELATIVE_SLACK, ABSOLUTE_SLACK = 2.0**-21, 2.0**-40
"""A file claims this much less than was proven, so that another machine's proof covers it too."""


class CertifiedBatch(NamedTuple):
    images: list[ImageRecord]
    pixels: Tensor
    """As the model saw them."""
    logits: Tensor

    def radii(self) -> Tensor:
        """Give the radii, and below them the original radii."""
        pairs = [(image.radius, image.original_radius) for image in self.images]
        return torch.tensor(pairs, dtype=torch.float64).T


class Certification:
    """One streaming pass over a source: read `header`, iterate the images, then call `footer`.

    The first of `radii` is the main one. For a run's model, the radius and the split default to the run's.
    A model object is copied, so that it may go on training. Without `slack`, figures are as proven here.
    With `original_pixels`, only the radius in each file's own pixels must be above `eps`; by default the
    one in the model's must too. `keep_seen` and `groups` are as for `Inputs`, and `top_k` as for `evaluate`.
    """

    def __init__(
        self,
        model: str | Path | Certifiable,
        data: str | Path,
        radii: Sequence[float] | None = None,
        *,
        split: str | None = None,
        limit: int | None = None,
        skip_corrupt: bool = False,
        slack: bool = True,
        labels: str | None = None,
        groups: str | None = None,
        top_k: int | None = None,
        original_pixels: bool = False,
        keep_seen: bool = False,
    ) -> None:
        if radii is not None and not (radii and all(0 <= eps < math.inf for eps in radii)):
            raise InputError(f"Each eps must be a finite number, zero or more; got {list(radii)}")
        self.model, source = private_model(model)
        check_top_k(top_k, class_count(self.model))
        self.original_pixels, self.top_k = original_pixels, top_k
        self.run = run = run_of(source, weights_digest(self.model))
        self.radii = radii or [default_eps(run)]
        self.inputs = Inputs(
            self.model,
            data,
            split,
            limit,
            skip_corrupt,
            labels=labels,
            groups=groups,
            run=run,
            keep_seen=keep_seen,
        )
        if top_k and not self.inputs.samples.labelled:
            raise InputError(f"{data} has no labels, and top-k accuracy is about the true class")
        self._slack = slack
        self.header = self._header(source)

    def __iter__(self) -> Iterator[ImageRecord]:
        return (image for batch in self.batches() for image in batch.images)

    def batches(self) -> Iterator[CertifiedBatch]:
        self._tally, self._digest = Tally(self.radii, self.header.model.classes, self.top_k), hashlib.sha256()
        count = batch_size_for(self.model, self.model.img_size)
        with tqdm(total=len(self.inputs), desc="Certifying", unit="image", delay=2, leave=False) as bar:
            for batch, pixels in self.inputs.batches(count):
                proven = self.model.proven_pass(pixels, exact=True)
                k_radii = [None] * len(batch)
                if self.top_k:
                    truth = torch.tensor([item.true_label for item in batch])
                    k_radii = top_k_radii(proven, truth, self.top_k).tolist()
                images = list(
                    map(self._record, batch, proven.label.tolist(), proven.radius.tolist(), k_radii)
                )
                for image in images:
                    self._tally.add_image(image, self.original_pixels)
                    self._digest.update(hashed_part(image))
                yield CertifiedBatch(images, pixels, proven.logits)
                bar.update(len(batch))

    def _record(self, item: Input, label: int, proven: float, top_k_radius: float | None) -> ImageRecord:
        radius, original_radius, counted = self._claimed(proven, item.image_map)
        return ImageRecord(
            name=item.name,
            sha256=item.sha256,
            size=list(item.image_map.original),
            true_label=item.true_label,
            label=label if radius else None,
            radius=radius,
            original_radius=original_radius,
            certified=counted > self.radii[0],
            group=item.group,
            top_k_radius=None if top_k_radius is None else self._claimed(top_k_radius, item.image_map)[2],
        )

    def _claimed(self, proven: float, image_map: ImageMap) -> tuple[float, float, float]:
        """Give the radius to state, the same in the original's pixels, and the one to compare with `eps`."""
        radius = claimed_radius(proven) if self._slack else proven
        original_radius = image_map.original_radius(radius)
        return radius, original_radius, counted_radius(radius, original_radius, self.original_pixels)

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
            groups=inputs.groups,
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
            trusted_rules=list(model.trusted_rules),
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


def private_model(model: object) -> tuple[Certifiable, str]:
    """Give a model that nobody else holds, and where `verify` can find it."""
    if isinstance(model, str | Path):
        return open_stored(model)
    if isinstance(model, CertifiableNetwork):
        return model.frozen().cpu(), model.source or IN_MEMORY
    if not isinstance(model, Certifiable):
        raise InputError(
            f"A {type(model).__name__} has no proven bound. Give a model, its name or its folder, "
            "or wrap it with timm_lipshift.certifiable"
        )
    copy = deepcopy(model).cpu().eval()
    return copy, stored_name(copy) or IN_MEMORY


def layer_shares(factors: Sequence[float]) -> list[float]:
    """Give each layer's share of how far the layers' bounds lie from 1, on a log scale."""
    distances = [abs(math.log(max(factor, sys.float_info.min))) for factor in factors]  # a bound can be 0
    return [distance / (sum(distances) or 1) for distance in distances]
