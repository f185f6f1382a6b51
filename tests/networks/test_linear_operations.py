"""Every ordinary linear operation, and writes in place, against dense Jacobians."""

import random

import pytest
import torch
import torch.nn.functional as F
from oracle import norm_of, require_sound, require_tight
from random_networks import Call, batch_norm, written_in_parts
from torch import nn

from timm_lipshift import CertificationError, certifiable

SIZE = (4, 4, 5)
MIX = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def edited(edit):
    def layer(x):
        x = x.clone()
        edit(x)
        return x

    return layer


def padded_by_assignment(x):
    wide = torch.zeros(len(x), 6, 6, 7, dtype=x.dtype)
    earlier_view = wide[:, :5]
    wide[:, :4, 1:-1, 1:-1] = x
    wide[:, 4, :4, :5].copy_(x[:, 0]).mul_(3)
    return earlier_view


def interleaved(x):
    out = torch.empty_like(x)
    out[:, ::2], out[:, 1::2] = x[:, :2], x[:, 2:].abs()
    return out


def accumulated(x):
    total = x.new_zeros(x.shape)
    for part in (x, x):
        total += part
    return total


def seen_through_a_view(x):
    x = x.clone()
    view = x.transpose(2, 3)[:, 1:]
    x *= 5
    return view


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x.repeat(1, 2, 1, 3),
        lambda x: x.repeat_interleave(2, 2),
        lambda x: x.repeat_interleave(torch.tensor([1, 0, 3, 1]), 1),
        lambda x: x[:, :, [0, 0, 2], [1, 1, 4]],
        lambda x: x[:, MIX[:1].T.expand(4, 4) > 0],
        lambda x: x.gather(3, torch.tensor([0, 0, 1]).expand(len(x), 4, 4, 3)),
        lambda x: x.unfold(2, 2, 1),
        lambda x: F.unfold(x, 3, padding=1),
        lambda x: F.fold(x.flatten(2)[..., :4], 4, 2, stride=2),
        lambda x: x.tril().rot90(1, (2, 3)).diagonal(0, 2, 3),
        lambda x: torch.cat([x, torch.zeros(len(x), 2, 4, 5), torch.ones_like(x), x[:, :0]], 1),
        lambda x: x.masked_fill(MIX[0, :, None, None] > 0, 0.5),
        lambda x: torch.where(MIX[0, :, None, None] > 0, x, x.flip(1)),
        lambda x: x + torch.ones_like(x),
        lambda x: x.cumsum(2),
        lambda x: F.pad(x, (1, 2), value=0.3),
        lambda x: torch.lerp(x, x.flip(1), 0.3),
        edited(lambda x: x.__setitem__((slice(None), 0), x[:, 0].mul_(4))),
        lambda x: MIX.to(x.dtype) @ x,
        lambda x: x.mT @ MIX.to(x.dtype).T,
        lambda x: x.mT @ MIX.to(x.dtype)[0],
        lambda x: torch.einsum("bchw,oc->bohw", x, MIX.to(x.dtype)),
        lambda x: torch.einsum("oh,...hw->...wo", MIX.to(x.dtype), x),
        lambda x: torch.addcmul(x, x, MIX[0, :1].abs(), value=2),
        lambda x: torch.stack([x, x]).sum(0),
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (7, 3), mode="nearest-exact"),
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, (9, 4), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (6, 8), mode="bicubic"),
        lambda x: F.interpolate(x, (3, 2), mode="bicubic", antialias=True),
        lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True),
        lambda x: F.interpolate(x.flatten(2), 7, mode="linear"),
        lambda x: F.interpolate(x[:, None], (5, 3, 6), mode="trilinear"),
        lambda x: F.avg_pool1d(x.flatten(2), 2),
        lambda x: F.avg_pool3d(x[:, None], 2),
        lambda x: F.adaptive_avg_pool3d(x[:, None], (2, 2, 5)),
        lambda x: F.max_pool1d(x.flatten(2), 2),
        lambda x: F.max_pool3d(x[:, None], 2),
        lambda x: torch.cat([x[:, :2], 3 * x[:, 2:].flip(1)], 1),
        lambda x: (x[:, :2] ** 2 + x[:, 2:].square()).sqrt(),
        padded_by_assignment,
        interleaved,
        accumulated,
        seen_through_a_view,
        edited(lambda x: x[:, :2].mul_(100)),
        edited(lambda x: x[..., 1:].zero_()),
        edited(lambda x: x.__setitem__((slice(None), [0, 1]), x[:, [3, 3]])),
        edited(lambda x: x.__setitem__((slice(None), 0), x[:, 1])),
    ],
)
def test_bounds_are_exact(layer):
    require_tight(Call(layer), SIZE)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: Call(written_in_parts, nn.Conv2d(4, 4, 1)),
        lambda: Call(edited(lambda x: x[:, :2].add_(x[:, 2:]))),
        lambda: Call(lambda x: (torch.stack([x, x]) * MIX[0, :2].view(2, 1, 1, 1, 1)).mean(0)),
        lambda: Call(lambda x: F.fold(F.unfold(x, 2), (4, 5), 2)),
        lambda: Call(lambda x, f: torch.cat([x[:, :3], f(x[:, 2:])], 1), nn.Conv2d(2, 2, 1)),
        lambda: Call(lambda x: torch.cat([3 * x[:, :1].tanh(), 3 * x.tanh()], 1)),
        lambda: Call(lambda x: torch.cat([3 * x[:, 3:].tanh(), 3 * (x[:, :1] + x).tanh()], 1)),
        lambda: Call(lambda x: (x[:, :3] ** 2 + 2 * x[:, 1:] ** 2 + 4).sum(2).sqrt()),
        lambda: Call(lambda x: torch.stack([x, 3 * x.flip(1)]).softmax(2).amax(0)),
    ],
)
def test_parts_that_overlap_are_bounded(layer):
    require_sound(nn.Sequential(layer(), nn.Flatten()), SIZE)


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_of_any_rank_and_their_transposes_are_bounded(seed):
    draw, rank, is_transposed = random.Random(seed), seed % 3 + 1, seed % 2

    def some(*values):
        return tuple(draw.choice(values) for _ in range(rank))

    while True:
        sides, groups = some(2, 3, 4), draw.choice([1, 2])
        settings = {
            "stride": some(1, 1, 2),
            "padding": some(0, 1),
            "dilation": some(1, 1, 2),
            "groups": groups,
        }
        if is_transposed:
            settings["output_padding"] = tuple(draw.randrange(step) for step in settings["stride"])
        else:
            settings["padding_mode"] = draw.choice(["zeros", "circular"])
        conv = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")(4, 2, some(1, 2, 3), **settings)
        conv.weight.data += seed // 12  # all taps add up, as in the worst case for padding
        kind = getattr(nn, f"BatchNorm{rank}d")
        shaped = Call(lambda x, sides=sides: x.view(len(x), 4, *sides))
        layer, size = (
            nn.Sequential(shaped, batch_norm(4, kind), conv, batch_norm(2, kind)).eval(),
            (4, 1, torch.Size(sides).numel()),
        )
        try:
            if layer(torch.zeros(1, *size)).numel():
                break
        except RuntimeError:
            pass
    require_sound(nn.Sequential(layer, nn.Flatten()), size)


def test_a_transposed_convolution_has_the_bound_of_its_adjoint():
    proven, true = norm_of(nn.ConvTranspose2d(4, 3, 4, 2, 1), SIZE)
    assert true <= proven <= 1.001 * true


KEPT = torch.zeros(8, *SIZE)


def into_what_outlasts(x):
    KEPT[: len(x)] = x
    return KEPT[: len(x)]


def across_images(x):
    wide = x.new_zeros(2 * len(x), *SIZE)
    wide[: len(x)] = x
    return wide.view(len(x), -1)


def read_back(x):
    wide = torch.zeros(x.shape)
    wide[:] = x
    return x * float(wide.numpy().max())


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (into_what_outlasts, "outlast the pass"),
        (across_images, "batch's dimension"),
        (read_back, "numpy"),
        (lambda x: x.repeat(2, 1, 1, 1).view(len(x), -1), "batch's dimension"),
        (lambda x: x[torch.zeros(len(x), 1, dtype=torch.long)], "batch's dimension"),
        (lambda x: x.cumsum(0), "batch's dimension"),
        (lambda x: torch.stack([x, x])[0], "Stack along dimension 1"),
        (lambda x: torch.stack([x, x]).mean(1), "batch's dimension"),
        (lambda x: x.gather(1, x.sort(1)[1]), "positions"),
        (lambda x: torch.cat([x, torch.rand(x.shape)], 1), "batch's dimension"),
        (lambda x: x.masked_fill(MIX[0, :, None, None] > 0, -torch.inf), "infinite"),
        (
            lambda x: x.transpose(0, 1).index_put((torch.tensor([0, 0]),), torch.tensor(1.0)),
            "batch's dimension",
        ),
        (
            lambda x: torch.ops.aten.index_put(x, [None, torch.tensor([0, 0])], x[:, :2], True),
            "copies entries",
        ),
        (edited(lambda x: x[:, 1:].copy_(x[:, :-1])), "just written"),
        (lambda x: F.pad(x, (1, 1), value=-torch.inf), "infinite"),
        (lambda x: x @ x.mT, "'bmm'"),
    ],
)
def test_what_mixes_images_or_hides_a_write_is_refused(layer, words):
    with pytest.raises(CertificationError, match=words):
        certifiable(nn.Sequential(Call(layer), nn.Flatten()), SIZE)
    assert not KEPT.any()
