"""Check a certificate file by computing all of it again."""

import hashlib
import math
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ..data import EARLIER_CUT, examples
from ..data.readers.files import name_from
from ..errors import CertificationError, CheckFailedError, InputError
from ..layers.conv import CENTRE_TAP
from ..models import open_model, weights_digest
from ..models.shipped import renamed
from ..networks.sources import proven_stepwise
from ..proof import Certifiable
from .certification import ABSOLUTE_SLACK, RELATIVE_SLACK, Certification, hashed_part, layer_shares
from .image_map import map_between
from .inputs import Inputs
from .intervals import group_numbers
from .records import IN_MEMORY, CertificateFile, DataRecord, Header, ImageRecord, read_certificate
from .summary import trust_text
from .tally import Tally

# Release 0.1.0 bounded a kernel with one tap as it does any other. Its claims are weaker, and still true.
_SUPERSEDED = {(method, CENTRE_TAP) for method in ("banded", "frequency", "zero")}


def verify(
    path: str | Path,
    model: str | Path | Certifiable | None = None,
    data: str | Path | None = None,
    labels: str | None = None,
    groups: str | None = None,
) -> CertificateFile:
    """Give a file's content once all of it is proven here, else raise `CheckFailedError` with the cause.

    The file is trusted only to say what to look at. No claim stronger than this machine's proof passes.
    """
    return verify_with_notes(path, model, data, labels, groups)[0]


def verify_with_notes(
    path: str | Path,
    model: str | Path | Certifiable | None,
    data: str | Path | None,
    labels: str | None,
    groups: str | None,
) -> tuple[CertificateFile, list[str]]:
    """Also give sentences on the images that the certificate leaves out, and on any that flatter it."""
    claimed = read_certificate(path)
    radii = [row.eps for row in claimed.summary.all_radii()]
    model = model or model_source(claimed)
    is_earlier_network = claimed.trusted_rules is None and "graph" in claimed.model.arguments
    try:
        actual = Certification(
            proven_stepwise(model) if is_earlier_network else model,
            data or claimed.data.source,
            radii,
            split=claimed.data.split,
            skip_corrupt=True,  # so that a damaged image counts as a changed one
            slack=False,
            labels=labels or claimed.data.labels,
            groups=groups or claimed.data.groups or EARLIER_CUT,
            top_k=claimed.summary.top_k,
            original_pixels=bool(claimed.threat_model.original_pixels),
            keep_seen=True,
        )
    except CertificationError as error:
        raise CheckFailedError(
            f"The weights have no proof, so they are not the certified ones. {error}"
        ) from None
    _check_header(claimed, actual.header)
    try:
        notes = _check_results(claimed, actual, radii)
    except CheckFailedError as error:
        if not (remedy := actual.inputs.samples.other_readings):
            raise
        raise CheckFailedError(f"{error}. {remedy}") from None
    if claimed.trusted_rules is None:
        notes.append(trust_text(actual.header.trusted_rules))
    return claimed, [note for note in notes if note]


def _check_results(claimed: CertificateFile, actual: Certification, radii: list[float]) -> list[str]:
    data, inputs, original_pixels = claimed.data, actual.inputs, claimed.threat_model.original_pixels
    root = Path(inputs.source) if Path(inputs.source).is_dir() else Path(inputs.source).parent
    names = [name_from(root, image.name) for image in claimed.results]
    listed, skipped = set(names), {name_from(root, name) for name in data.skipped}
    if data.whole != (not (data.limit or skipped or data.seen)):
        raise CheckFailedError(f"The data's skipped files, limit and seen do not fit whole={data.whole}")
    notes = _choose_as_certified(inputs, data, listed, skipped)

    tally, digest = Tally(radii, claimed.model.classes, claimed.summary.top_k), hashlib.sha256()
    groups = []
    may_be_weaker = _has_superseded_bound(claimed, actual.header)
    for name, claim, image in zip_longest(names, claimed.results, actual):
        if image and image.name not in listed:
            raise CheckFailedError(
                f"The image {image.name!r} is in the data, but left out of the certificate"
            )
        if not (image and name == image.name):
            raise CheckFailedError(
                f"The image {name or image.name!r} is missing from the data, unreadable, repeated or "
                "out of order"
            )
        _check_image(claim, image, inputs.size, may_be_weaker)
        certified = claim.radius_in(original_pixels) > radii[0]
        _require_same(f"The `certified` flag of image {image.name!r}", claim.certified, certified)
        groups.append((claim.group, image.group))
        tally.add_image(claim, original_pixels)
        digest.update(hashed_part(claim))
    for name in inputs.samples.skipped:
        raise CheckFailedError(f"The data's skipped files do not include {name!r}, which cannot be read")
    _require_same("The data's split", data.split, inputs.samples.split)
    _require_same("The data's sha256", data.sha256, digest.hexdigest())
    if data.groups or any(claim is not None for claim, _ in groups):
        _check_groups(names, groups)
    elif len(np.unique(group_numbers([found for _, found in groups]))) < len(groups):
        notes.append("Its intervals count images and not their groups, so they are too narrow. Certify again")
    summary = tally.summary()
    claimed.summary.recall = claimed.summary.recall or summary.recall  # earlier files have none
    _require_same("The summary's", claimed.summary.model_dump(), summary.model_dump())
    return [*notes, inputs.samples.groups_from, inputs.caveat()]


def _check_groups(names: list[str], pairs: list[tuple[int | None, int | None]]) -> None:
    """Intervals count groups. Their numbers may differ, but not which images they join."""
    firsts = []
    for groups in zip(*pairs, strict=True):
        _, first, places = np.unique(group_numbers(groups), return_index=True, return_inverse=True)
        firsts.append(first[places])
    for place in np.flatnonzero(firsts[0] != firsts[1]):
        raise CheckFailedError(f"The group of image {names[place]!r} is not the one that the data gives it")


def _choose_as_certified(inputs: Inputs, data: DataRecord, listed: set[str], skipped: set[str]) -> list[str]:
    """Narrow a split to the images that the certificate must hold, and describe the rest."""
    notes = []
    if data.seen:
        inputs.samples = inputs.samples.uncut()
    everything = inputs.samples
    if data.seen and not inputs.seen:
        inputs.samples = everything.without(set(everything.names()) - listed)
        notes.append(
            f"It leaves out {data.seen:,} image(s) as seen in training. That choice could not be checked, "
            "since this copy of the model keeps no fingerprints"
        )
    else:
        if data.seen:
            inputs.leave_out_seen()
        inputs.take_sample(data.limit)
        _require_same("The data's seen", data.seen, inputs.left_out)
        _require_same("The data's limit", data.limit, inputs.limit)
        if data.limit and skipped and listed | skipped != set(inputs.samples.names()):
            inputs.sample_after_skipping(skipped)
        inputs.samples = inputs.samples.without(skipped)

    places = [index for index, name in enumerate(everything.names()) if name in skipped]
    if readable := [sample.name for sample in everything.subset(places)]:
        notes.append(
            f"{len(readable):,} file(s) that it skipped as unreadable can be read here, and are not "
            f"certified: {examples(readable)}"
        )
    if gone := sorted(skipped - set(everything.names())):
        notes.append(f"{len(gone):,} file(s) that it skipped are not in the data: {examples(gone)}")
    return notes


def model_source(claimed: Header) -> str:
    """Say where a certificate's model is. Shipped weights that were replaced live on under another tag."""
    source, sha256 = claimed.model.source, claimed.model.sha256
    if source == IN_MEMORY:
        raise InputError("This certificate is of a model in memory. Name its export with --model")
    present = renamed(source, sha256)
    # A lab's Hub namespace may still serve them under the first name.
    return present if present and weights_digest(open_model(source)) != sha256 else source


def _check_header(claimed: Header, actual: Header) -> None:
    if claimed.model.sha256 != actual.model.sha256:
        raise CheckFailedError(
            f"The weights differ: the certificate is for SHA-256 {claimed.model.sha256!r}, "
            f"and those of {actual.model.source} have {actual.model.sha256!r}"
        )
    _require_same("The model's", *(part.model.model_dump(exclude={"source"}) for part in (claimed, actual)))
    if claimed.trusted_rules is not None:
        _require_same("The list of trusted rules", claimed.trusted_rules, actual.trusted_rules)
    _require_same("The value range", claimed.threat_model.value_range, actual.threat_model.value_range)
    # Each image's flag, and the summary, are checked under the file's own `eps_in`.
    threats = (part.threat_model.model_dump(exclude={"eps_in"}) for part in (claimed, actual))
    _require_same("The threat model's", *threats)
    _check_bound(
        "The Lipschitz bound", claimed.lipschitz, actual.lipschitz, _has_superseded_bound(claimed, actual)
    )
    _require_same("The bound's number of layers", len(claimed.layers), len(actual.layers))
    for claim, layer in zip(claimed.layers, actual.layers, strict=True):
        superseded = (claim.method, layer.method) in _SUPERSEDED
        fields = {"name"} if superseded else {"name", "method"}
        _require_same(
            "In the bound, a layer's", *(part.model_dump(include=fields) for part in (claim, layer))
        )
        _check_bound(f"The bound of layer {layer.name!r}", claim.lipschitz, layer.lipschitz, superseded)
    for claim, share in zip(
        claimed.layers, layer_shares([layer.lipschitz for layer in claimed.layers]), strict=True
    ):
        _require_same(f"The share of the bound in layer {claim.name!r}", claim.share, share)


def _has_superseded_bound(claimed: Header, actual: Header) -> bool:
    pairs = zip(claimed.layers, actual.layers, strict=False)
    return any((claim.method, layer.method) in _SUPERSEDED for claim, layer in pairs)


def _check_bound(what: str, claimed: float, proven: float, may_be_weaker: bool) -> None:
    if not proven <= claimed <= (math.inf if may_be_weaker else proven * (1 + 2 * RELATIVE_SLACK)):
        raise CheckFailedError(f"{what} is given as {claimed!r}, but the proof gives {proven!r}")


def _check_image(
    claim: ImageRecord, image: ImageRecord, input_size: tuple[int, ...], may_be_weaker: bool
) -> None:
    which = f"image {image.name!r}"
    if (claim.sha256, claim.size) != (image.sha256, image.size):
        raise CheckFailedError(f"The pixels of {which} are not the ones that were certified")
    _require_same(f"The true label of {which}", claim.true_label, image.true_label)
    scale = 1 / map_between(tuple(image.size), input_size).norm
    for what, claimed, proven, slack in (
        ("radius", claim.radius, image.radius, ABSOLUTE_SLACK),
        ("original radius", claim.original_radius, image.original_radius, ABSOLUTE_SLACK * max(scale, 1)),
        ("top-k radius", claim.top_k_radius or 0, image.top_k_radius or 0, ABSOLUTE_SLACK * max(scale, 1)),
    ):
        least = 0 if may_be_weaker else max(0, proven * (1 - 2 * RELATIVE_SLACK) - 2 * slack)
        if not least <= claimed <= proven:
            raise CheckFailedError(
                f"The {what} of {which} is given as {claimed!r}, but the proof gives {proven!r}"
            )
    _require_same(f"The predicted label of {which}", claim.label, image.label if claim.radius else None)


def _require_same(what: str, claimed: Any, found: Any) -> None:
    if isinstance(claimed, dict) and isinstance(found, dict) and claimed.keys() == found.keys():
        for key in found:
            _require_same(f"{what} {key}", claimed[key], found[key])
    elif isinstance(claimed, list) and isinstance(found, list) and len(claimed) == len(found):
        for pair in zip(claimed, found, strict=True):
            _require_same(what, *pair)
    elif claimed != found and not _nearly_equal(claimed, found):
        raise CheckFailedError(f"{what} is given as {claimed!r}, but is {found!r}")


def _nearly_equal(claimed: object, found: object) -> bool:
    """Logarithms and quantiles differ in their last digits between libraries."""
    return (
        isinstance(claimed, float)
        and isinstance(found, float)
        and math.isclose(claimed, found, rel_tol=1e-10)
    )
