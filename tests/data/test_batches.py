import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from timm_lipshift.data import Batches, GeneratedSet, ImageSet, load_splits
from timm_lipshift.data.batches import jitter_colours
from timm_lipshift.errors import InputError

# Every image is its own class: 0..9 are real and 10..49 generated.
IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (50, 3, 5, 6), dtype=np.uint8))
REAL = ImageSet(IMAGES[:10], torch.arange(10), tuple(map(str, range(50))))


@pytest.fixture
def generated(tmp_path):
    np.savez(tmp_path / "set.npz", image=IMAGES[10:].permute(0, 2, 3, 1).numpy(), label=np.arange(10, 50))
    with pytest.warns(UserWarning, match="no images of 10 classes"):
        return GeneratedSet(tmp_path, like=REAL)


def labels_of(batches, steps):
    return torch.cat([batches.batch(step)[1] for step in steps]).tolist()


def test_plain_batches_are_the_pixels_over_255():
    x, y = Batches(REAL, batch_size=4, seed=0).batch(0)
    assert (x.dtype, y.dtype) == (torch.float32, torch.int64)
    assert x.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(x, IMAGES[y] / 255)


def test_an_epoch_is_one_pass_filled_up_by_wrapping_round():
    batches = Batches(REAL, batch_size=4, seed=0)
    assert batches.steps_per_epoch == 3
    first, second = labels_of(batches, range(3)), labels_of(batches, range(3, 6))
    assert sorted(first[:10]) == sorted(second[:10]) == list(range(10))
    assert first[10:] == first[:2]
    assert first != second


def test_a_set_smaller_than_a_batch():
    batches = Batches(REAL, batch_size=30, seed=0)
    assert batches.steps_per_epoch == 1
    assert batches.batch(7)[1].bincount().tolist() == [3] * 10


def test_generated_images_keep_their_ratio_and_come_once_per_pass(generated):
    batches = Batches(REAL, batch_size=8, seed=0, generated=generated)
    assert batches.steps_per_epoch == 5
    labels = np.reshape(labels_of(batches, range(14)), (14, 8))
    assert ((labels < 10).sum(1) == 2).all()
    stream = labels[labels >= 10].tolist()
    assert sorted(stream[:40]) == sorted(stream[40:80]) == list(range(10, 50))
    assert sorted(stream[:40]) != stream[:40] != stream[40:80]
    assert (
        max(labels_of(Batches(REAL, batch_size=8, seed=0, generated=generated, generated_ratio=0), [0])) < 10
    )


@pytest.mark.parametrize(("padding", "flip"), [(2, True), (1, False), (0, True)])
def test_augmentation_draws_every_reflected_crop_and_nothing_else(generated, padding, flip):
    x, y = Batches(REAL, batch_size=2000, seed=0, crop_padding=padding, flip=flip, generated=generated).batch(
        0
    )
    assert x.is_contiguous(memory_format=torch.channels_last)
    padded = F.pad(IMAGES[y] / 255, [padding] * 4, mode="reflect")
    corners = itertools.product(range(2 * padding + 1), repeat=2)
    crops = [padded[..., top : top + 5, left : left + 6] for top, left in corners]
    crops += [crop.flip(3) for crop in crops if flip]
    matches = torch.stack([(x == crop).flatten(1).all(1) for crop in crops])
    assert matches.any(0).all()
    assert matches[:, y >= 10].any(1).all()
    assert matches[:, y < 10].any(1).all()


def test_a_batch_depends_on_seed_and_step_alone(generated):
    options = {"batch_size": 8, "crop_padding": 2, "flip": True, "generated": generated}
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    unbroken = Batches(REAL, seed=3, **options)
    history = [unbroken.batch(step)[0] for step in range(20)]
    resumed = Batches(REAL, seed=3, **options)
    for step in 19, 6, 13, 6, 0:
        assert torch.equal(resumed.batch(step)[0], history[step])
    assert not torch.equal(Batches(REAL, seed=4, **options).batch(0)[0], history[0])
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)


@pytest.mark.parametrize("world_size", [2, 3, 4, 12])
def test_ranks_share_out_the_single_process_batch(generated, world_size):
    options = {"batch_size": 12, "seed": 0, "crop_padding": 2, "flip": True, "generated": generated}
    x, y = Batches(REAL, **options).batch(4)
    real_counts = []
    for rank in range(world_size):
        own_x, own_y = Batches(REAL, rank=rank, world_size=world_size, **options).batch(4)
        assert torch.equal(own_x, x[rank::world_size])
        assert torch.equal(own_y, y[rank::world_size])
        real_counts.append(int((own_y < 10).sum()))
    assert max(real_counts) - min(real_counts) <= 1


def test_no_value_is_read_back_from_the_device(generated):
    """Meta tensors have no values, so any synchronising call raises."""
    batches = Batches(
        REAL, batch_size=8, seed=0, crop_padding=2, flip=True, generated=generated, device="meta"
    )
    x, y = batches.batch(0)
    assert (x.shape, x.device.type, y.device.type) == ((8, 3, 5, 6), "meta", "meta")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 3}, "multiple of the number of processes"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 1}, "rank"),
        ({"crop_padding": 5}, "0..4"),
        ({"generated_ratio": float("nan")}, "generated_ratio"),
        ({"generated_ratio": 100}, "too small"),
        ({"real": REAL.subset([])}, "empty"),
        ({"real": ImageSet(REAL.images[:, :1], REAL.labels, REAL.classes)}, "differ in shape"),
    ],
)
def test_bad_arguments(generated, options, message):
    with pytest.raises(InputError, match=message):
        Batches(**{"real": REAL, "batch_size": 8, "seed": 0, "generated": generated, **options})


def test_colour_jitter_is_brightness_contrast_and_saturation():
    x = 0.3 + 0.3 * torch.rand(3, 3, 5, 5)
    brighter, flatter, grey = jitter_colours(x, torch.tensor([[1.2, 1, 1], [1, 0.5, 1], [1, 1, 0]]))
    torch.testing.assert_close(brighter, 1.2 * x[0])
    torch.testing.assert_close(flatter, (x[1] + x[1].mean()) / 2)
    torch.testing.assert_close(grey, x[2].mean(0).expand(3, -1, -1))


def test_erasing_fills_one_square_and_ranks_agree():
    real = ImageSet(torch.randint(256, (8, 3, 9, 9), dtype=torch.uint8), torch.arange(8) % 2, ("a", "b"))
    plain, erased = (Batches(real, batch_size=8, seed=0, erase=side).batch(0)[0] for side in (0, 3))
    changed = (plain != erased).any(1)
    assert torch.equal(changed.sum((1, 2)), changed.any(1).sum(1) * changed.any(2).sum(1))
    assert changed.sum((1, 2)).max() == 9 and changed.any((1, 2)).all()
    settings = {"batch_size": 8, "seed": 0, "erase": 3, "jitter": 0.5}
    whole, half = (
        Batches(real, **settings).batch(1)[0],
        Batches(real, **settings, rank=1, world_size=2).batch(1)[0],
    )
    torch.testing.assert_close(whole[1::2], half)
    assert whole.min() >= 0 and whole.max() <= 1


@pytest.mark.parametrize(("padding", "mild_padding"), [(0, 0), (3, 1)])
def test_a_mild_batch_keeps_flips_and_the_smallest_crop(padding, mild_padding):
    real = ImageSet(torch.randint(256, (8, 3, 9, 9), dtype=torch.uint8), torch.arange(8) % 2, ("a", "b"))
    common = {"batch_size": 8, "seed": 0, "flip": True}
    strong = Batches(real, **common, crop_padding=padding, jitter=0.5, erase=3)
    assert torch.equal(
        strong.batch(2, mild=True)[0], Batches(real, **common, crop_padding=mild_padding).batch(2)[0]
    )


def black_and_white():
    """An image's colour is its class, so the mean of a mix is the share of class 1."""
    labels = torch.arange(4000) % 2
    return ImageSet((255 * labels).byte()[:, None, None, None].expand(-1, 1, 8, 8), labels, ("0", "1"))


@pytest.mark.parametrize("kind", ["cutmix", "mixup"])
def test_a_mixed_image_takes_each_label_as_often_as_it_shows_it(kind):
    plain = Batches(black_and_white(), batch_size=4000, seed=0).batch(0)[1]
    batches = Batches(black_and_white(), batch_size=4000, seed=0, **{kind: 0.5})
    x, y = batches.batch(0)
    foreign = (x.mean((1, 2, 3)) - plain).abs()
    # Half are mixed, and half of those with the other colour.
    assert (foreign > 0).float().mean().item() == pytest.approx(0.25, abs=0.03) and foreign.max() < 0.6
    assert (y == plain)[foreign == 0].all()
    for chosen in (foreign > 0.25, (foreign > 0) & (foreign <= 0.25)):
        assert (y != plain)[chosen].float().mean().item() == pytest.approx(
            foreign[chosen].mean().item(), abs=0.05
        )
    assert (len(x.unique()) == 2) == (kind == "cutmix")
    assert torch.equal(batches.batch(0, mild=True)[1], plain)


def test_ranks_mix_as_one_process_does(generated):
    settings = {"batch_size": 8, "seed": 3, "cutmix": 0.5, "mixup": 0.5, "generated": generated}
    x, y = Batches(REAL, **settings).batch(2)
    for rank in range(2):
        own = Batches(REAL, rank=rank, world_size=2, **settings).batch(2)
        torch.testing.assert_close(own, (x[rank::2], y[rank::2]), atol=0, rtol=0)


def test_shares_of_mixing_past_one_are_refused():
    with pytest.raises(InputError, match="at most 1"):
        Batches(REAL, batch_size=4, seed=0, cutmix=0.7, mixup=0.4)


def test_a_seed_keeps_its_split_and_its_batches():
    splits = load_splits("digits")
    x, y = Batches(splits.train, batch_size=8, seed=1, crop_padding=1, flip=True, jitter=0.2, erase=2).batch(
        200
    )
    assert splits.validation.images.sum() == 145631 and y.tolist() == [2, 2, 3, 0, 6, 9, 6, 8]
    assert x[:, 0, 3, 3].tolist() == pytest.approx(
        [0.2732, 0.0, 0.3683, 0.0332, 0.0, 0.8874, 1.0, 1.0], abs=1e-4
    )


def lopsided():
    labels = torch.tensor([0] * 81 + [1] * 9 + [3] * 6)
    return ImageSet(torch.arange(96, dtype=torch.uint8).view(-1, 1, 1, 1), labels, tuple("abcd"))


def test_balanced_batches_hold_each_class_equally_and_go_round_its_images():
    real = lopsided()
    batches = Batches(real, batch_size=12, seed=0, balance=1)
    draws = [batches.draw(step) for step in range(3 * batches.steps_per_epoch)]
    assert all(draw.labels.bincount().tolist() == [4, 4, 0, 4] for draw in draws)
    rows = torch.cat([draw.images.flatten() for draw in draws]).long()
    assert torch.equal(real.labels[rows], torch.cat([draw.labels for draw in draws]))
    for label in 0, 1, 3:
        times = rows.bincount(minlength=96)[real.labels == label]
        assert times.max() - times.min() <= 1


def test_partly_balanced_batches_resume_and_are_the_same_over_processes():
    def rows(step, seed=0, **options):
        return (
            Batches(lopsided(), batch_size=96, seed=seed, balance=0.5, **options).draw(step).images.flatten()
        )

    assert lopsided().labels[rows(5).long()].bincount().tolist() == [60, 20, 0, 16]  # 9 : 3 : sqrt(6)
    assert all(torch.equal(rows(5, rank=rank, world_size=2), rows(5)[rank::2]) for rank in (0, 1))
    assert not torch.equal(rows(5), rows(4)) and not torch.equal(rows(5), rows(5, seed=1))
    with pytest.raises(InputError, match="balance"):
        Batches(lopsided(), batch_size=4, seed=0, balance=2)
