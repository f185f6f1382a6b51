"""Count a stream of certified images into accuracies with confidence intervals."""

from collections.abc import Sequence

from scipy.special import betaincinv

from .records import AtRadius, CertificateFile, ImageRecord, Summary


class Tally:
    """The first of `radii` is the main one."""

    def __init__(self, radii: Sequence[float], original_pixels: bool = False) -> None:
        self.original_pixels = original_pixels
        self.radii = [float(eps) for eps in radii]
        self.images = self.correct = 0
        self.labelled = True
        self.certified, self.verified = [0] * len(radii), [0] * len(radii)

    def add(self, image: ImageRecord) -> None:
        correct = image.label is not None and image.label == image.true_label
        self.images += 1
        self.correct += correct
        self.labelled &= image.true_label is not None
        radius = image.radius_in(self.original_pixels)
        for index, eps in enumerate(self.radii):
            self.certified[index] += radius > eps
            self.verified[index] += correct and radius > eps

    def summary(self) -> Summary:
        main, *others = (
            AtRadius(
                eps=eps,
                certified=certified / self.images,
                vra=self._share(verified),
                vra_interval=self._interval(verified),
            )
            for eps, certified, verified in zip(self.radii, self.certified, self.verified, strict=True)
        )
        return Summary(
            **main.model_dump(),
            images=self.images,
            clean=self._share(self.correct),
            clean_interval=self._interval(self.correct),
            other_radii=others,
        )

    def _share(self, count: int) -> float | None:
        return count / self.images if self.labelled else None

    def _interval(self, count: int) -> list[float] | None:
        return confidence_interval(count, self.images) if self.labelled else None


def is_weaker_in_its_file(image: ImageRecord, radii: Sequence[float]) -> bool:
    """Enlarging an image, or repeating its grey, lengthens every change to it."""
    return any(image.original_radius <= eps < image.radius for eps in radii)


def count_weaker_in_their_files(certificate: CertificateFile) -> int:
    radii = [row.eps for row in certificate.summary.all_radii() if not certificate.threat_model.eps_in]
    return sum(is_weaker_in_its_file(image, radii) for image in certificate.results)


def resize_caveat(count: int) -> str:
    return (
        f"{count:,} image(s) are certified only as the model sees them, enlarged or in colour. "
        "In their files' own pixels the radius (original_radius) is not above eps"
    )


def confidence_interval(count: int, total: int) -> list[float]:
    """Give the Clopper-Pearson interval, at 95%, of a share."""
    low = betaincinv(count, total - count + 1, 0.025) if count else 0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1
    return [float(low), float(high)]
