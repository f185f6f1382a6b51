"""Training batches as a pure function of the seed and the step."""

import math

import numpy as np
import torch

from ..errors import InputError
from .augmentation import crop_and_flip, erase_squares, jitter_colours
from .generated import GeneratedSet
from .image_set import ImageSet
from .memory import fits_on
from .randomness import Purpose, check_seed, generator


class Batches:
    """Shuffled, augmented batches of real images, mixed with generated ones at a fixed ratio.

    `batch_size` counts real and generated images over all ranks. `generated_ratio` is generated images
    per real one, rounded to whole images. `steps_per_epoch` batches make one pass over the real images.
    """

    def __init__(
        self,
        real: ImageSet,
        *,
        batch_size: int,
        seed: int,
        crop_padding: int = 0,
        flip: bool = False,
        jitter: float = 0.0,
        erase: int = 0,
        generated: GeneratedSet | None = None,
        generated_ratio: float = 3.0,
        device: str | torch.device = "cpu",
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        check_seed(seed)
        _check_sharing(batch_size, rank, world_size)
        _check_images(real, generated, crop_padding)
        self._batch_size, self._seed, self._crop_padding, self._flip = batch_size, seed, crop_padding, flip
        if not (0 <= jitter < 1 and 0 <= erase < min(real.images.shape[2:])):
            raise InputError(
                f"jitter ({jitter}) must lie in [0, 1), and erase ({erase}) be below the images' side."
            )
        self._jitter, self._erase = jitter, erase
        self._device = torch.device(device)
        # A set that is too large for the device stays where it is, and each batch is sent on its own.
        self._is_resident = fits_on(self._device, real.images.nbytes)
        home = self._device if self._is_resident else real.images.device
        self._images, self._labels = real.images.to(home), real.labels.to(home)
        self._generated = generated
        self._real_count = batch_size if generated is None else _real_count(batch_size, generated_ratio)
        self._real_order = _ShuffledPasses(len(real), seed, Purpose.REAL_ORDER)
        self._generated_order = _ShuffledPasses(len(generated or ()), seed, Purpose.GENERATED_ORDER)
        # Real images fill the first slots of the global batch, so dealing slots in turn shares both kinds.
        self._slots = np.arange(rank, batch_size, world_size)
        self.steps_per_epoch = math.ceil(len(real) / self._real_count)

    def batch(self, step: int, mild: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's float32 images in [0, 1] (NCHW, channels-last) and int64 labels, on the device.

        A `mild` batch is cropped by at most one pixel, and has no jitter or erasure.
        """
        if step < 0:
            raise InputError(f"The step must be 0 or more, not {step}.")
        is_real = self._slots < self._real_count
        images, labels = self._draw_real(step, self._slots[is_real])
        if not is_real.all():
            more_images, more_labels = self._draw_generated(step, self._slots[~is_real] - self._real_count)
            images, labels = torch.cat([images, more_images]), torch.cat([labels, more_labels])
        if self._crop_padding or self._flip:
            images = self._augment(images, step, min(1, self._crop_padding) if mild else self._crop_padding)
        if (self._jitter or self._erase) and not mild:
            return self._repaint(images / 255, step).contiguous(memory_format=torch.channels_last), labels
        return images.to(torch.float32, memory_format=torch.channels_last).div_(255), labels

    def _draw_real(self, step: int, slots: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        positions = (step_in_epoch * self._real_count + slots) % len(self._labels)
        rows = self._real_order.at(epoch * len(self._labels) + positions)
        index = self._send(rows) if self._is_resident else torch.as_tensor(rows, device=self._images.device)
        images, labels = self._images.index_select(0, index), self._labels.index_select(0, index)
        return self._send(images), self._send(labels)

    def _draw_generated(self, step: int, slots: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._generated is not None
        positions = step * (self._batch_size - self._real_count) + slots
        images, labels = self._generated.take(self._generated_order.at(positions))
        return self._send(images), self._send(labels)

    def _augment(self, images: torch.Tensor, step: int, padding: int) -> torch.Tensor:
        # Every rank draws for the whole batch, so that the number of ranks changes nothing.
        rng = generator(self._seed, Purpose.AUGMENTATION, step)
        shifts = rng.integers(-padding, padding, (self._batch_size, 2), endpoint=True)
        flips = (rng.random(self._batch_size) < 0.5) & self._flip
        return crop_and_flip(images, self._send(shifts[self._slots]), self._send(flips[self._slots]))

    def _repaint(self, images: torch.Tensor, step: int) -> torch.Tensor:
        rng = generator(self._seed, Purpose.REPAINTING, step)
        factors = rng.uniform(1 - self._jitter, 1 + self._jitter, (self._batch_size, 3))
        # A square may hang over the edge, so that every pixel is as likely to be erased.
        corners = rng.integers(1 - self._erase, images.shape[2:], (self._batch_size, 2))
        if self._jitter:
            images = jitter_colours(images, self._send(factors[self._slots]))
        return erase_squares(images, self._send(corners[self._slots]), self._erase) if self._erase else images

    def _send(self, values: np.ndarray | torch.Tensor) -> torch.Tensor:
        tensor = torch.as_tensor(values)
        # Only a copy from pinned memory leaves the host free.
        if self._device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


class _ShuffledPasses:
    """An endless sequence of passes over `range(length)`, each in its own seeded order."""

    def __init__(self, length: int, seed: int, purpose: Purpose) -> None:
        self._length, self._seed, self._purpose = length, seed, purpose
        self._latest: tuple[int, np.ndarray] = (-1, np.empty(0))

    def at(self, positions: np.ndarray) -> np.ndarray:
        passes, offsets = np.divmod(positions, self._length)
        indices = np.empty(len(positions), dtype=np.int64)
        for number in np.unique(passes).tolist():
            indices[passes == number] = self._order(number)[offsets[passes == number]]
        return indices

    def _order(self, number: int) -> np.ndarray:
        cached_number, order = self._latest
        if cached_number != number:
            order = np.arange(self._length, dtype=np.min_scalar_type(self._length))
            generator(self._seed, self._purpose, number).shuffle(order)
            self._latest = (number, order)
        return order


def _real_count(batch_size: int, ratio: float) -> int:
    if not 0 <= ratio < math.inf:
        raise InputError(f"generated_ratio must be a finite number, 0 or more, not {ratio}.")
    count = round(batch_size / (1 + ratio))
    if ratio > 0 and not 0 < count < batch_size:
        raise InputError(
            f"A batch of {batch_size} is too small for {ratio:g} generated images per real one. "
            "Raise batch_size, or bring generated_ratio closer to 1."
        )
    return count


def _check_sharing(batch_size: int, rank: int, world_size: int) -> None:
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be at least 0 and below world_size ({world_size}), not {rank}.")
    if batch_size < 1 or batch_size % world_size:
        raise InputError(
            f"batch_size is {batch_size}. Make it a positive multiple of the number of processes "
            f"({world_size})."
        )


def _check_images(real: ImageSet, generated: GeneratedSet | None, crop_padding: int) -> None:
    if not len(real):
        raise InputError("The training set is empty. Batches need at least one real image.")
    side = min(real.images.shape[2:])
    if not 0 <= crop_padding < side:
        raise InputError(f"crop_padding must lie in 0..{side - 1} for these images, not {crop_padding}.")
    if generated is not None and generated.take([])[0].shape[1:] != real.images.shape[1:]:
        raise InputError("Generated and real images differ in shape. Open the generated set with like=real.")
