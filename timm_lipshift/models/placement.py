"""Write a compact network into a real LipShiFT, and read it back. `docs/models.md` explains the method.

Sums are taken in one fixed order, so that every machine places a shipped file to the same bits.
"""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..layers.blocks import GAIN
from .builder import FILTER_KEY, State
from .compact import SHIFT_DIVISIONS, CompactLipShiFT

_INACTIVE_CONV_SCALE = 0.2


class _Layout(NamedTuple):
    """How a compact network's numbers are shared among the real weights. All are powers of two."""

    growth: float
    """What a working block multiplies the activations by."""
    block_scale: float
    inner_scales: float
    """A working block's CenterNorm and s1, and so also how much smaller than its kernel they are."""
    merge_kernel: float
    inactive_norm: float
    logits: float
    most_blocks: float

    def opening(self, depth: int) -> float:
        """Give the activations' scale at a stage's start. If they grow, they start as far below 1."""
        return 8.0 if self.growth == 1 else self.growth ** -(depth // 2)

    @property
    def kernel(self) -> float:
        return self.growth / (self.block_scale * self.inner_scales)


# Adam moves every weight by about its rate, and a kernel has thousands to a row. So kernels are stored large,
# under small scales. Logits are large enough for their softmax to mean something.
_WITH_SKIP_GAINS = _Layout(1, 1 / 4, 1 / 4, 8, 1 / 8, 8, math.inf)
# A stage's gains then multiply, and must stay far inside float32's range.
_WITHOUT = _Layout(GAIN, GAIN, 1, 1, 1, 1, 6)


def _layout_of(model: Any) -> _Layout:
    return _WITHOUT if getattr(model.stages[0][-1], "skip_gain", None) is None else _WITH_SKIP_GAINS


def room_in(model: Any) -> tuple[list[int], list[int]]:
    """Give the largest compact widths and depths that a LipShiFT can hold."""
    depths = [int(min(len(stage) - 1, _layout_of(model).most_blocks)) for stage in model.stages]
    if not all(depths):
        raise InputError("The compact form needs a block in every stage; set model.form=dense")
    return [_largest_width(*_width_and_group(stage)) for stage in model.stages], depths


def check_fits(compact: CompactLipShiFT, model: Any) -> None:
    widths, depths = room_in(model)
    wanted, most = [*compact.widths, *compact.depths], [*widths, *depths]
    if len(wanted) != len(most) or any(map(int.__gt__, wanted, most)):
        raise InputError(
            f"A compact network of widths {list(compact.widths)} and depths {list(compact.depths)} does not "
            f"fit this model, which has room for widths {widths} and depths {depths}"
        )


def placed(compact: CompactLipShiFT, model: Any) -> State:
    """Give weights with which `model`, a LipShiFT, computes what `compact` does. Only its shape is read."""
    state, layout = _working_weights(compact, model), _layout_of(model)
    for index, (stage, depth) in enumerate(zip(model.stages, compact.depths, strict=True)):
        for position in range(1, len(stage) - depth):
            state |= inactive_block(
                f"stages.{index}.{position}", _width_and_group(stage)[0], layout.inactive_norm
            )
            if layout is _WITH_SKIP_GAINS:
                state[f"stages.{index}.{position}.skip_gain"] = torch.ones(())
    return state


def is_compact(state: State) -> bool:
    return "stages.0.0.center.bias" in state


def compact_from(state: State) -> CompactLipShiFT:
    """Build the compact network that these are the weights of."""
    depths = Counter(found[1] for key in state if (found := re.match(r"stages\.(\d+)\.\d+\.conv", key)))
    merges = [state[f"stages.{index}.0.conv.weight"] for index in range(len(depths))]
    shape = [len(merge) for merge in merges], [depths[str(index)] for index in range(len(depths))]
    with torch.device("meta"):
        compact = CompactLipShiFT(
            *shape, merges[0].shape[1], len(state["head.fc.bias"]), input_filter=FILTER_KEY in state
        )
    compact.load_state_dict({key: tensor.float() for key, tensor in state.items()}, assign=True)
    return compact


@torch.no_grad()
def compact_inside(model: Any) -> CompactLipShiFT | None:
    """Undo `placed`, or give None for weights that it did not write. The centring is all in the biases."""
    working = [[block for block in list(stage)[1:] if block.scale.any()] for stage in model.stages]
    layout = _layout_of(model)
    if not all(working) or any(one.scale.max() != layout.block_scale for each in working for one in each):
        return None
    state = _filter_of(model)
    at = torch.arange(model.in_chans)
    for index, (stage, blocks) in enumerate(zip(model.stages, working, strict=True)):
        width, merge = int(blocks[0].scale.count_nonzero()), stage[0] if index else model.stem.embed
        if width % 2 or width > _largest_width(*_width_and_group(stage)):
            return None
        (still, moving), scale = _channels(stage, width), layout.opening(len(blocks))
        for position, block in enumerate(blocks):
            if position:
                kernel = block.conv.weight[moving[:, None], moving, 1:2, 1:2] * layout.inner_scales
                kernel = (kernel + torch.eye(width)[:, :, None, None]) / layout.kernel
                kernel = _orthogonal(kernel, inputs=True, outputs=False)
            else:
                kernel = merge.conv.weight[still[:, None], at] / layout.merge_kernel
                kernel = _orthogonal(kernel, inputs=index > 0, outputs=True)
            bias = block.conv.bias[moving] / layout.kernel / scale / layout.growth**position
            state[f"stages.{index}.{position}.conv.weight"] = kernel
            state[f"stages.{index}.{position}.center.bias"] = bias
            state[f"stages.{index}.{position}.center.running_mean"] = torch.zeros(width)
        at = moving
    rows = model.head.fc.unit_rows()
    state["head.fc.weight"] = rows[:, at] + rows[:, _spare(at, rows.shape[1]), None] / math.sqrt(len(at))
    state["head.fc.bias"] = model.head.fc.bias / layout.logits
    compact, actual = compact_from(state), model.state_dict()
    compact.img_size = model.img_size
    same = (
        (tensor - actual[key]).abs().max() <= 1e-2 * tensor.abs().max()
        for key, tensor in _working_weights(compact, model).items()
    )
    return compact if all(same) else None


@torch.no_grad()
def wake_spare_channels(model: Any) -> None:
    """Let a placed model's unused channels learn. Its function and its bound stay the same."""
    for block in (block for stage in model.stages for block in list(stage)[1:] if block.scale.any()):
        unread, unwritten = (block.norm.weight == 0).nonzero()[:, 0], block.scale == 0
        block.conv.weight[unread, unread, 1, 1] = -1 / block.conv.scale[unread]  # cancels its own skip
        block.norm.weight[unread], block.scale[unwritten] = block.norm.weight.max(), block.scale.max()


def inactive_block(name: str, width: int, norm: float = 1.0) -> State:
    """Its kernel is random signs with rows of about unit length, so that its channels can learn apart."""
    words = np.random.PCG64(list(name.encode())).random_raw(9 * width * width // 64 + 1)
    bits = np.unpackbits(words.astype("<u8").view(np.uint8), count=9 * width * width)
    kernel = torch.from_numpy(bits).float().sub_(0.5).mul_(2 / math.sqrt(9 * width))
    return {
        f"{name}.norm.weight": torch.full((width,), float(norm)),
        f"{name}.norm.bias": torch.zeros(width),
        f"{name}.conv.weight": kernel.view(width, width, 3, 3),
        f"{name}.conv.bias": torch.zeros(width),
        f"{name}.conv.scale": torch.full((width,), _INACTIVE_CONV_SCALE),
        f"{name}.scale": torch.zeros(width),
    }


def ordered_mean(values: Tensor, dim: int) -> Tensor:
    return torch.from_numpy(values.numpy().cumsum(dim).take([-1], dim)) / values.shape[dim]


def centred(values: Tensor, dim: int) -> Tensor:
    return values - ordered_mean(values, dim)


def _working_weights(compact: CompactLipShiFT, model: Any) -> State:
    check_fits(compact, model)
    layout = _layout_of(model)
    own = {key: tensor.cpu().double() for key, tensor in compact.state_dict().items()}
    state = _filter_of(compact) | {"stem.embed.conv.bias": torch.zeros(len(model.stem.embed.conv.weight))}
    # The real activations are `scale` times the compact ones, and lie in the channels `at` out of `before`.
    scale, at, before = 1 / model.stem.pixels.std, torch.arange(compact.in_chans), compact.in_chans
    for index, (width, depth) in enumerate(zip(compact.widths, compact.depths, strict=True)):
        stage, name = model.stages[index], f"stages.{index}.0" if index else "stem.embed"
        full, (still, moving) = _width_and_group(stage)[0], _channels(stage, width)
        kernel, merge = torch.zeros(full, before, 2, 2), centred(own[f"stages.{index}.0.conv.weight"], 0)
        kernel[still[:, None], at] = (centred(merge, 1) if index else merge).float()
        gains = torch.full((before if index else full,), layout.opening(depth) / scale / layout.merge_kernel)
        state |= {f"{name}.conv.weight": kernel * layout.merge_kernel, **_norm(name, gains)}
        scale, at, before = layout.opening(depth), still, full
        for position in range(depth):
            unit = f"stages.{index}.{position}"
            # The first block finishes the merge's unit, in channels that the next can shift.
            matrix = centred(own[f"{unit}.conv.weight"].flatten(1), 1) if position else torch.eye(width)
            bias = scale * (own[f"{unit}.center.bias"] - own[f"{unit}.center.running_mean"])
            block = f"stages.{index}.{len(stage) - depth + position}"
            state |= _working_block(block, full, matrix.float(), bias.float(), at, moving, layout)
            scale, at = scale * layout.growth, moving
    return state | _head(own, before, at, layout.logits / scale, layout.logits)


def _filter_of(model: Any) -> State:
    return {key: tensor.cpu().float() for key, tensor in model.state_dict().items() if key == FILTER_KEY}


def _width_and_group(stage: Any) -> tuple[int, int]:
    full = len(stage[-1].scale)
    return full, full // stage[-1].shift.divisions


def _largest_width(full: int, group: int) -> int:
    """All must pass the inactive blocks unshifted, and the head needs one channel to spare."""

    def fits(width: int) -> bool:
        unused_in_groups = 4 * (group - width // SHIFT_DIVISIONS)
        return unused_in_groups >= 0 and width // 2 + unused_in_groups <= full // 2

    return max(filter(fits, range(0, min(full - 4 * group, full - 1) + 1, 2)), default=0)


def _channels(stage: Any, width: int) -> tuple[Tensor, Tensor]:
    """Give places that never shift, and places where MaxMin pairs and shifted groups meet the real ones."""
    (full, group), own_group = _width_and_group(stage), width // SHIFT_DIVISIONS
    groups = [direction * group + torch.arange(own_group) for direction in range(4)]
    first = torch.cat([*groups, 4 * group + torch.arange(width // 2 - 4 * own_group)])
    return 4 * group + torch.arange(width), torch.cat([first, first + full // 2])


def _spare(used: Tensor, full: int) -> int:
    return min(set(range(full)) - set(used.tolist()))


def _norm(name: str, gains: Tensor) -> State:
    """CenterNorm multiplies by D / (D - 1) itself."""
    return {f"{name}.norm.weight": gains * (1 - 1 / len(gains)), f"{name}.norm.bias": torch.zeros(len(gains))}


def _working_block(
    name: str, full: int, matrix: Tensor, bias: Tensor, reads: Tensor, writes: Tensor, layout: _Layout
) -> State:
    kernel, zeros = torch.zeros(full, full, 3, 3), torch.zeros(full)
    kernel[writes[:, None], reads, 1, 1] = matrix * layout.kernel
    kernel[reads, reads, 1, 1] -= 1  # the LiResConv adds its input
    kernel[:, :, 1, 1] /= layout.inner_scales
    state = _norm(name, zeros.index_fill(0, reads, layout.inner_scales)) | {
        f"{name}.conv.weight": kernel,
        f"{name}.conv.bias": zeros.index_copy(0, writes, bias * layout.kernel),
        f"{name}.conv.scale": torch.full((full,), float(layout.inner_scales)),
        f"{name}.scale": zeros.index_fill(0, writes, layout.block_scale),
    }
    return state if layout is _WITHOUT else state | {f"{name}.skip_gain": torch.tensor(layout.growth / GAIN)}


def _head(own: State, full: int, at: Tensor, gain: float, logits: float) -> State:
    """Centring shortens the rows. A spare channel that is always zero makes up their length."""
    unit, spare = own["head.fc.weight"], _spare(at, full)
    unit = unit / (ordered_mean(unit * unit, 1) * len(at)).sqrt()
    rows, gains = torch.zeros(len(unit), full), torch.full((full,), gain)
    rows[:, at], rows[:, spare] = centred(unit, 1).float(), ordered_mean(unit, 1)[:, 0] * math.sqrt(len(at))
    gains[spare] = 0
    return _norm("head", gains) | {
        "head.fc.weight": rows,
        "head.fc.bias": own["head.fc.bias"].float() * logits,
    }


def _orthogonal(kernel: Tensor, inputs: bool, outputs: bool) -> Tensor:
    """Give back what an orthogonal kernel lost when its inputs or outputs were centred over channels."""
    matrix, (rows, channels), taps = kernel.flatten(1).double(), kernel.shape[:2], kernel[0, 0].numel()
    # Orthonormal bases of the directions that centring removed, on the short side and on the long one.
    short = torch.full((rows, int(outputs)), rows**-0.5).double()
    long = (torch.eye(taps).repeat(channels, 1) * channels**-0.5).double()[:, : taps * inputs]
    if tall := rows > matrix.shape[1]:
        matrix, short, long = matrix.T, long, short
    if count := min(long.shape[1], len(matrix)):
        lost, directions = torch.linalg.eigh(torch.eye(len(matrix)) - matrix @ matrix.T - short @ short.T)
        matrix = matrix + (directions[:, -count:] * lost[-count:].clamp_min(0).sqrt()) @ long[:, :count].T
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return ((left @ right).T if tall else left @ right).reshape(kernel.shape).float()
