"""Know an image by its decoded pixels, under any name and in any folder or class."""

import hashlib

import numpy as np
from torch import Tensor

NO_FINGERPRINTS = np.empty(0, np.uint64)


def pixel_digest(pixels: Tensor) -> str:
    """Give the SHA-256 of a sample's pixels, as a certificate holds it."""
    return _digest(str(pixels.dtype), pixels.numpy())


def fingerprint(digest: str) -> int:
    """64 bits of a `pixel_digest`. A chance match only leaves one image out of a measurement."""
    return int(digest[:16], 16)


def fingerprints(images: np.ndarray) -> np.ndarray:
    """The same for each image of a block that a reader gives."""
    kind = "uint8" if images.dtype == np.uint8 else "float64"
    digests = (_digest(f"torch.{kind}", image.astype(kind, copy=False)) for image in images)
    return np.fromiter(map(fingerprint, digests), np.uint64, len(images))


def _digest(kind: str, pixels: np.ndarray) -> str:
    digest = hashlib.sha256(f"{kind}{list(pixels.shape)}".encode())
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.hexdigest()
