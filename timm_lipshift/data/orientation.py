"""Turn an image upright, by its EXIF or XMP."""

import numpy as np
from PIL import ExifTags, Image

from .pixels import Size

_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


def mend_xmp(image: Image.Image) -> None:
    """A TIFF may type its XMP as text, or as numbers, and Pillow searches it as bytes."""
    xmp = image.info.get("xmp", b"")
    if not isinstance(xmp, bytes):
        image.info["xmp"] = str(xmp).encode()


def read_orientation(image: Image.Image) -> object:
    """Pillow's `exif_transpose` would also write every tag back, and fail on one of the wrong type."""
    try:
        # A PNG's own getexif decodes it.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers, too, show an image with a broken EXIF block as it is stored.
        return None


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Contiguous HWC."""
    turned = pixels.swapaxes(0, 1) if orientation in _TRANSPOSED else pixels
    axes = _FLIPPED_AXES.get(orientation)  # type: ignore[call-overload]
    return np.flip(turned, axes).copy() if axes else np.ascontiguousarray(turned)


def upright_size(size: Size, orientation: object) -> Size:
    return (size[1], size[0]) if orientation in _TRANSPOSED else size
