import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from reference import dense, in_float64, norm, small_model

from timm_lipshift.audit import ImageMap, minimum_norm_l2

sizes = st.tuples(st.sampled_from([1, 3]), st.integers(1, 11), st.integers(2, 11))


@given(sizes, sizes)
def test_the_norm_against_the_dense_matrix(original, target):
    image_map = ImageMap(original, target)
    truth = norm(dense(torch.vmap(image_map), original))
    assert truth * (1 - 1e-14) <= image_map.norm <= truth * (1 + 1e-8)


@given(sizes, sizes)
def test_it_is_the_filter_that_training_resizes_with(original, target):
    x = torch.rand(original, dtype=torch.float64)
    expected = F.interpolate(x[None], target[1:], mode="bilinear", antialias=True)[0]
    torch.testing.assert_close(ImageMap(original, (original[0], *target[1:]))(x), expected)


def test_grey_to_colour_costs_root_three():
    assert ImageMap((1, 8, 8), (3, 8, 8)).original_radius(1) == pytest.approx(1 / math.sqrt(3))


@pytest.mark.parametrize("original", [(1, 2, 2), (3, 9, 14), (1, 20, 20), (3, 2, 5)])
def test_attacking_the_original_comes_near_its_radius_and_never_inside(original):
    model = small_model("lipshiftv2", 0, widths=(12,), depths=(0,), img_size=2, num_classes=2)
    x, image_map = 0.4 + 0.2 * torch.rand(30, *original, dtype=torch.float64), ImageMap(original, (3, 2, 2))
    label, radius, _ = model.certify(torch.vmap(image_map)(x), exact=True)

    class Whole(torch.nn.Module):
        def forward(self, x, wide=in_float64(model)):  # noqa: B008
            return wide(torch.vmap(image_map)(x))

    found = minimum_norm_l2(Whole(), x, label)
    lost = Whole()(found).argmax(1) != label
    proven = torch.tensor(
        [image_map.original_radius(value) for value in radius.tolist()], dtype=torch.float64
    )
    ratios = (proven / (found - x).flatten(1).norm(dim=1))[lost]
    assert lost.sum() >= 25 and 0.2 < ratios.max() <= 1
