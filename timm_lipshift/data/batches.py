"""Training batches as a pure function of the seed and the step: the host draws, and the device augments."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..errors import InputError
from .generated import GeneratedSet
from .image_set import ImageSet
from .memory import fits_on, sent_to
from .randomness import Purpose, check_seed, generator

_Source = tuple[torch.Tensor, torch.Tensor] | GeneratedSet


class Draw(NamedTuple):
    """A batch of uint8 images, and every random choice for it. What is None is left out."""

    images: torch.Tensor
    labels: torch.Tensor
    partners: torch.Tensor | None = None
    patches: torch.Tensor | None = None
    """[N, 5]: the box that shows the partner, and its opacity."""
    shifts: torch.Tensor | None = None
    flips: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    erasures: torch.Tensor | None = None
    """[N, 4]: boxes, as top, left, bottom and right."""
    vertical_flips: torch.Tensor | None = None


class Batches:
    """Shuffled, augmented batches of real images, mixed with generated ones at a fixed ratio.

    `batch_size` counts real and generated images over all ranks. `generated_ratio` is generated images
    per real one, rounded to whole images. `steps_per_epoch` batches make one pass over the real images.
    `cutmix` and `mixup` are the shares of the images that get up to half of another pasted or blended in.
    At a `balance` of 1 every class is drawn equally often, and at 0 as often as it has images. In between,
    its share follows `count ** (1 - balance)`.
    """

    def __init__(
        self,
        real: ImageSet,
        *,
        batch_size: int,
        seed: int,
        crop_padding: int = 0,
        flip: bool = False,
        vertical_flip: bool = False,
        jitter: float = 0.0,
        erase: int = 0,
        cutmix: float = 0.0,
        mixup: float = 0.0,
        balance: float = 0.0,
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
        if not (cutmix >= 0 and mixup >= 0 and cutmix + mixup <= 1):
            raise InputError(
                f"cutmix ({cutmix}) and mixup ({mixup}) must be shares that add up to at most 1."
            )
        if not 0 <= balance <= 1:
            raise InputError(f"balance must lie between 0 and 1, not {balance}.")
        self._jitter, self._erase, self._cutmix, self._mixup = jitter, erase, cutmix, mixup
        self._vertical_flip, self._device = vertical_flip, torch.device(device)
        # A set that is too large for the device stays where it is, and each batch is sent on its own.
        home = self._device if fits_on(self._device, real.images.nbytes) else real.images.device
        self._real = real.images.to(home), real.labels.to(home)
        self._generated: _Source | None = generated
        size = len(generated or ()) * real.images[0].nbytes
        if generated and self._device.type == "cuda" and fits_on(self._device, size):
            images, labels = generated.take(np.arange(len(generated)))
            self._generated = images.to(self._device), labels.to(self._device)
        self._real_count = batch_size if generated is None else _real_count(batch_size, generated_ratio)
        self._real_order = (
            _BalancedPasses(real.labels.cpu().numpy(), seed, balance)
            if balance
            else _ShuffledPasses(len(real), seed, Purpose.REAL_ORDER)
        )
        self._generated_order = _ShuffledPasses(len(generated or ()), seed, Purpose.GENERATED_ORDER)
        # Real images fill the first slots of the global batch, so dealing slots in turn shares both kinds.
        self._slots = np.arange(rank, batch_size, world_size)
        self.steps_per_epoch = math.ceil(len(real) / self._real_count)

    def batch(self, step: int, mild: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
        """This rank's float32 images in [0, 1] (NCHW, channels-last) and int64 labels, on the device.

        A `mild` batch is cropped by at most one pixel, and has no mixing, jitter or erasure.
        """
        draw = self.draw(step, mild)
        return augmented(draw), draw.labels

    def draw(self, step: int, mild: bool = False) -> Draw:
        """Do the host's part of `batch`. Every rank draws for all, so that their number changes nothing."""
        if step < 0:
            raise InputError(f"The step must be 0 or more, not {step}.")
        draw = Draw(*self._images_at(step))
        if self._crop_padding or self._flip or self._vertical_flip:
            draw = self._with_crops(draw, step, min(1, self._crop_padding) if mild else self._crop_padding)
        if (self._cutmix or self._mixup) and not mild:
            draw = self._with_partners(draw, step)
        if (self._jitter or self._erase) and not mild:
            draw = self._with_repainting(draw, step)
        return draw

    def _images_at(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        is_real, count = self._slots < self._real_count, len(self._real[1])
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        positions = (step_in_epoch * self._real_count + self._slots[is_real]) % count
        images, labels = self._take(self._real, self._real_order.at(epoch * count + positions))
        if is_real.all():
            return images, labels
        assert self._generated is not None
        positions = step * (self._batch_size - self._real_count) + self._slots[~is_real] - self._real_count
        more_images, more_labels = self._take(self._generated, self._generated_order.at(positions))
        return torch.cat([images, more_images]), torch.cat([labels, more_labels])

    def _take(self, source: _Source, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        if isinstance(source, GeneratedSet):
            images, labels = source.take(rows)
        else:
            index = sent_to(source[0].device, torch.from_numpy(rows))
            images, labels = source[0].index_select(0, index), source[1].index_select(0, index)
        return sent_to(self._device, images), sent_to(self._device, labels)

    def _with_crops(self, draw: Draw, step: int, padding: int) -> Draw:
        rng = generator(self._seed, Purpose.AUGMENTATION, step)
        shifts = rng.integers(-padding, padding, (self._batch_size, 2), endpoint=True)
        flips = (rng.random(self._batch_size) < 0.5) & self._flip
        vertical = self._own(rng.random(self._batch_size) < 0.5) if self._vertical_flip else None
        return draw._replace(shifts=self._own(shifts), flips=self._own(flips), vertical_flips=vertical)

    def _with_partners(self, draw: Draw, step: int) -> Draw:
        """The chance of taking the partner's label is the share that it shows, so any loss will do."""
        rng, sides = generator(self._seed, Purpose.MIXING, step), np.array(draw.images.shape[2:])
        kind, share, toss = rng.random((3, self._batch_size, 1))
        is_cut, is_blend = kind < self._cutmix, 1 - kind <= self._mixup
        lengths = np.where(is_cut, np.round(sides * np.sqrt(share / 2)), sides)
        corners = np.floor(rng.random((self._batch_size, 2)) * (sides - lengths + 1))
        opacity = np.where(is_cut, 1, is_blend * share / 2)
        shown = opacity * (lengths / sides).prod(1, keepdims=True)
        partners, labels = self._images_at(step + 1)
        return draw._replace(
            labels=torch.where(self._own((toss < shown)[:, 0]), labels, draw.labels),
            partners=partners,
            patches=self._own(np.hstack([corners, corners + lengths, opacity]).astype(np.float32)),
        )

    def _with_repainting(self, draw: Draw, step: int) -> Draw:
        rng = generator(self._seed, Purpose.REPAINTING, step)
        factors = rng.uniform(1 - self._jitter, 1 + self._jitter, (self._batch_size, 3))
        # A square may hang over the edge, so that every pixel is as likely to be erased.
        corners = rng.integers(1 - self._erase, draw.images.shape[2:], (self._batch_size, 2))
        return draw._replace(
            factors=self._own(factors.astype(np.float32)) if self._jitter else None,
            erasures=self._own(np.hstack([corners, corners + self._erase])) if self._erase else None,
        )

    def _own(self, values: np.ndarray) -> torch.Tensor:
        return sent_to(self._device, torch.from_numpy(values[self._slots]))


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
        if self._latest[0] != number:
            self._latest = (number, self._draw(number))
        return self._latest[1]

    def _draw(self, number: int) -> np.ndarray:
        order = np.arange(self._length, dtype=np.min_scalar_type(self._length))
        generator(self._seed, self._purpose, number).shuffle(order)
        return order


class _BalancedPasses(_ShuffledPasses):
    """Passes of the same length, through which each class's share is spread evenly.

    A class goes round its own images from pass to pass, so none is drawn again before all have been.
    """

    def __init__(self, labels: np.ndarray, seed: int, balance: float) -> None:
        super().__init__(len(labels), seed, Purpose.REAL_ORDER)
        counts = np.unique(labels, return_counts=True)[1]
        self._members = np.split(np.argsort(labels, kind="stable"), np.cumsum(counts)[:-1])
        weights = np.cumsum(counts ** (1.0 - balance))
        self._quotas = np.diff(np.rint(weights / weights[-1] * len(labels)).astype(int), prepend=0)

    def _draw(self, number: int) -> np.ndarray:
        rng, rows, times = generator(self._seed, self._purpose, number), [], []
        for label, (members, quota) in enumerate(zip(self._members, self._quotas.tolist(), strict=True)):
            first, offset = divmod(number * quota, len(members))
            rounds = [
                generator(self._seed, Purpose.CLASS_ORDER, turn * len(self._members) + label).permutation(
                    members
                )
                for turn in range(first, first + (offset + quota) // len(members) + 1)
            ]
            rows.append(np.concatenate(rounds)[offset : offset + quota])
            times.append((np.arange(quota) + rng.random(quota)) / quota)
        return np.concatenate(rows)[np.argsort(np.concatenate(times))]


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


# Mixes, crops, flips, colour changes and erasures of a whole batch.


def augmented(draw: Draw) -> torch.Tensor:
    """Give float32 images in [0, 1], in channels-last memory."""
    images = draw.images
    if draw.partners is not None and draw.patches is not None:
        opacity = _inside(draw.patches, images) * draw.patches[:, 4, None, None, None]
        images = torch.lerp(images.float(), draw.partners.float(), opacity)
    if draw.shifts is not None and draw.flips is not None:
        images = crop_and_flip(images, draw.shifts, draw.flips)
    if draw.vertical_flips is not None:
        images = torch.where(draw.vertical_flips[:, None, None, None], images.flip(2), images)
    if draw.factors is None and draw.erasures is None:
        return images.to(torch.float32, memory_format=torch.channels_last) / 255
    images = images / 255
    if draw.factors is not None:
        images = jitter_colours(images, draw.factors)
    if draw.erasures is not None:
        images = _erase(images, draw.erasures)
    return images.contiguous(memory_format=torch.channels_last)


def crop_and_flip(images: torch.Tensor, shifts: torch.Tensor, flips: torch.Tensor) -> torch.Tensor:
    """Crop NCHW images from their reflect-padded selves, then mirror those marked in `flips`.

    `shifts` is [N, 2]: how far down and right of centre each crop lies. Padding is never built: it is
    folded into the indices of one gather.
    """
    _, channels, height, width = images.shape
    rows = _reflected_positions(shifts[:, 0], height)
    columns = _reflected_positions(shifts[:, 1], width)
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    index = (rows[:, :, None] * width + columns[:, None, :]).flatten(1)
    return images.flatten(2).gather(2, index[:, None].expand(-1, channels, -1)).view(images.shape)


def _reflected_positions(shifts: torch.Tensor, length: int) -> torch.Tensor:
    positions = torch.arange(length, device=shifts.device) + shifts[:, None]
    last = length - 1
    return last - (last - positions.abs()).abs()


def jitter_colours(images: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Scale the brightness, contrast and saturation of [0, 1] images by their row of `factors`, [N, 3]."""
    brightness, contrast, saturation = factors.to(images.dtype).T[:, :, None, None, None]
    grey = images.mean(1, keepdim=True)
    level = grey.mean((2, 3), keepdim=True)
    base = (level + (grey * (1 - saturation) - level) * contrast) * brightness
    return (images * (saturation * contrast * brightness)).add_(base).clamp_(0, 1)


def _erase(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    return torch.lerp(images, images.mean((2, 3), keepdim=True), _inside(boxes, images).to(images.dtype))


def _inside(boxes: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """Give [N, 1, H, W] masks."""
    top, left, bottom, right = boxes.T[:4, :, None, None, None]
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))
