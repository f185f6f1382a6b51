"""Independent random streams that never touch a global generator."""

from enum import IntEnum

import numpy as np

from ..errors import InputError


class Purpose(IntEnum):
    """Changing a value changes every seeded split or batch that uses it."""

    HELD_OUT = 1
    VALIDATION = 2
    SUBSAMPLE = 3
    REAL_ORDER = 4
    GENERATED_ORDER = 5
    AUGMENTATION = 6
    REPAINTING = 7
    MIXING = 8
    CLASS_ORDER = 9


def check_seed(seed: int) -> None:
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")


def generator(seed: int, purpose: Purpose, counter: int = 0) -> np.random.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=(int(purpose), counter))
    return np.random.Generator(np.random.PCG64(sequence))
