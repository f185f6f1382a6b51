"""scikit-learn's 8x8 handwritten digits, with their values 0..16 scaled to 0..255."""

import numpy as np
import torch

from ..image_set import ImageSet


def read() -> dict[str, ImageSet]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.from_numpy(np.rint(digits.images * 255 / 16).astype(np.uint8))[:, None]
    whole = ImageSet(images, torch.from_numpy(digits.target).long(), tuple("0123456789"))
    # Every fifth image of each class: a test split that no seed can change.
    is_test = np.zeros(len(whole), dtype=bool)
    for digit in range(10):
        is_test[np.flatnonzero(digits.target == digit)[4::5]] = True
    return {"train": whole.subset(~is_test), "test": whole.subset(is_test)}
