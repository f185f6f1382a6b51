"""Apply a model's stored rules to the images that it certifies. No certificate depends on them."""

from collections.abc import Iterator
from typing import Any

from ..utils.terminal import printable
from .certification import Certification
from .coverage import ListTally, likeliest_first
from .policy import Policy
from .records import ImageRecord
from .rules import Rules

UNCLEAR, UNFAMILIAR = "radius not above its threshold", "unlike its training images"


class AnsweredImage(ImageRecord):
    """Each added field is None without its rule."""

    abstained: bool | None
    unfamiliar: bool | None
    candidates: tuple[str, ...] | None

    @property
    def reason(self) -> str:
        """Why the model abstains, if it does."""
        return UNFAMILIAR if self.unfamiliar else UNCLEAR if self.abstained else ""


class Answering:
    """Iterate it in place of the `certification`, then read `lines` or `figures`."""

    def __init__(self, certification: Certification, rules: Rules) -> None:
        self.certification, self.rules = certification, rules
        self.reasons, self.lists = dict.fromkeys(("", UNCLEAR, UNFAMILIAR), 0), ListTally()

    def __iter__(self) -> Iterator[AnsweredImage]:
        certification, has_rule = self.certification, self.rules.abstention is not None
        classes, size = certification.header.model.classes, certification.inputs.size
        policy = Policy(size, certification.radii[0], certification.original_pixels, self.rules)
        for batch in certification.batches():
            abstained, unfamiliar, listed = policy(batch.pixels, batch.logits, *batch.radii())
            for index, image in enumerate(batch.images):
                names = (
                    None if listed is None else likeliest_first(listed[index], batch.logits[index], classes)
                )
                answered = AnsweredImage(
                    **vars(image),
                    abstained=bool(abstained[index]) if has_rule else None,
                    unfamiliar=bool(unfamiliar[index]) if has_rule else None,
                    candidates=names,
                )
                self.reasons[answered.reason] += 1
                if names:
                    self.lists.add(None if image.true_label is None else classes[image.true_label], names)
                yield answered

    def lines(self) -> list[str]:
        counts = ((reason, count) for reason, count in self.reasons.items() if reason and count)
        lines = [f"abstains on {count:,} image(s): {reason}" for reason, count in counts]
        return [*lines, printable(self.lists.text())] if self.rules.coverage else lines

    def figures(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self.rules.abstention:
            found["abstained"] = self.reasons[UNCLEAR] + self.reasons[UNFAMILIAR]
        if self.rules.coverage:
            lists = self.lists
            coverage = {name: lists.held[name] / count for name, count in lists.labelled.items()}
            found["candidates"] = {"mean_length": lists.mean_length, "coverage": coverage}
        return found
