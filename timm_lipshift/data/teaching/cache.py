"""A teacher's features on disk, so that no image is computed twice, whatever the classes are."""

import hashlib
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...atomic import atomic_write
from ..download import cache_folder
from .teacher import Teacher

# Raise this whenever the same teacher comes to give other features.
_VERSION = 1


def features_folder() -> Path:
    return cache_folder() / "teacher"


def cached_features(teacher: Teacher, images: Tensor) -> Tensor:
    """What `teacher.features` gives. A file is named by all that went into it, so none can be stale."""
    digest = hashlib.sha256(repr((_VERSION, teacher.identity(), tuple(images.shape))).encode())
    digest.update(images.contiguous().numpy().data)
    path = features_folder() / teacher.weights_sha256[:16] / f"{digest.hexdigest()}.npz"
    # Absent or damaged, in any of the ways that a zip can be. Its checksum covers the values.
    with suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        return torch.from_numpy(stored["features"]).to(teacher.device)
    features = teacher.features(images)
    try:
        with atomic_write(path) as draft:
            np.savez(draft, features=features.cpu().numpy())
    except OSError as error:
        warnings.warn(
            f"The teacher's work cannot be cached in {features_folder()} ({error.strerror}), so a stopped "
            "run would repeat it. Set LIPSHIFT_DATA to a folder with room.",
            stacklevel=1,
        )
    return features
