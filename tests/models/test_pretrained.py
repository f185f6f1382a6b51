"""The shipped weights, and the core that `lipshift_t` is stored as."""

import json

import numpy as np
import pytest
import timm
import torch
from reference import dense, norm, perturbed, small_model

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.bounds import Enclosure, convolution_bound
from timm_lipshift.models import class_names, open_model
from timm_lipshift.models.shipped import SHIPPED, nearest
from timm_lipshift.models.widening import expand_core, with_unit_gain


@pytest.fixture
def core_and_full():
    common = {"img_size": 8, "num_classes": 4, "drop_rate": 0, "drop_path_rate": 0}
    common |= {"skip_gains": False, "input_filter": False}  # as `lipshift_t.cifar10_v1` is built
    core = perturbed(
        timm.create_model("lipshift_t", embed_dim=8, depths=(0, 1, 1), shift_divisions=99, **common), 0.05
    )
    full = timm.create_model("lipshift_t", embed_dim=24, depths=(3, 2, 2), **common)
    full.load_state_dict(expand_core(core.state_dict(), full))
    return core.eval(), full.eval()


def test_an_expanded_core_computes_the_same_under_nearly_the_same_bound(core_and_full):
    (core, full), x = core_and_full, torch.rand(6, 3, 8, 8)
    torch.testing.assert_close(full(x), core(x))
    bounds = [
        [bound.lipschitz for bound in model.layer_bounds() if bound.method != "at rest"]
        for model in (core, full)
    ]
    assert bounds[1] == pytest.approx(bounds[0], rel=0.03)


def test_unit_gain_only_scales_the_logits():
    core, x = small_model("lipshift", branch_scale=100), torch.rand(6, 3, 8, 8)
    logits = core(x)
    core.load_state_dict(with_unit_gain(core.state_dict()))
    assert torch.equal(core(x) * 128**2, logits)


def test_inactive_blocks_are_skipped_without_changing_a_bit(core_and_full):
    full, x = core_and_full[1], torch.rand(6, 3, 8, 8)
    with torch.no_grad():
        skipped = full(x)
    assert torch.equal(skipped, full(x))


def test_every_weight_of_an_expanded_core_can_learn(core_and_full):
    full, x, labels = core_and_full[1].train(), torch.rand(16, 3, 16, 16), torch.arange(16) % 4
    before = [weight.clone() for weight in full.parameters()]
    optimizer = torch.optim.Adam(full.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(full(x), labels).backward()
        optimizer.step()
    for (name, weight), start in zip(full.named_parameters(), before, strict=True):
        assert (weight != start).float().mean() > 0.5, name
    assert all(bound.method != "at rest" for bound in full.layer_bounds())


def test_a_core_with_more_blocks_than_the_model_is_refused(core_and_full):
    with pytest.raises(InputError, match=r"no stages\.1\.1"):
        expand_core(
            core_and_full[0].state_dict(), timm.create_model("lipshift_t", embed_dim=24, depths=(1, 0, 1))
        )


@pytest.mark.parametrize(("rows", "columns"), [([1, 4], [0, 1, 2, 3, 5]), ([0, 1, 2, 5], [3]), ([2], [2])])
@pytest.mark.parametrize("sides", [(3, 4), (1, 5)])
def test_kernels_with_unused_channels_against_their_dense_matrix(rows, columns, sides):
    kernel = torch.zeros(6, 6, 3, 3, dtype=torch.float64)
    kernel[torch.tensor(rows)[:, None], torch.tensor(columns)] = torch.randn(
        len(rows), len(columns), 3, 3
    ).double()
    truth = norm(dense(lambda x: torch.nn.functional.conv2d(x, kernel, padding=1), (6, *sides)))
    assert truth <= convolution_bound(Enclosure.exact(kernel), *sides)[0] <= truth * 1.001


def test_an_inactive_block_with_broken_weights_is_still_refused(core_and_full):
    full = core_and_full[1]
    full.stages[0][3].conv.weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        full.lipschitz_constant()


@pytest.mark.parametrize(
    ("kept", "named", "status"),
    [
        ("lipshiftv2_nano.cifar10_v1", "lipshiftv2_nano.cifar10", 0),
        ("lipshiftv2_nano.cifar10_v1", "lipshiftv2_nano", 0),
        ("lipshiftv2_nano.cifar10_v2", "lipshiftv2_nano.cifar10", 0),
        ("lipshiftv2_nano.cifar10_v1", "lipshiftv2_nano.cifar100", 1),
        ("lipshift_t.cifar10_v1", "lipshift_t", 0),
        ("lipshift_t.cifar10_v2", "lipshift_t.cifar10", 0),
        ("lipshift_t_light.cifar10_v2", "lipshift_t_light", 0),
        ("lipshift_t.cifar10_v3", "lipshift_t", 0),
        ("lipshift_t.cifar100_v1", "lipshift_t.cifar100", 0),
        ("lipshift_t.cifar100_v2", "lipshift_t.cifar100", 0),
        ("lipshift_t.tiny_imagenet_v1", "lipshift_t.tiny_imagenet", 0),
        ("lipshift_t.tiny_imagenet_v2", "lipshift_t.tiny_imagenet", 0),
        ("lipshiftv2_photo.imagenet_subsets_v1", "lipshiftv2_photo", 0),
    ],
)
def test_a_certificate_outlives_the_replacement_of_its_weights(tmp_path, capsys, kept, named, status):
    images, path = tmp_path / "images.npz", tmp_path / "certificate.json"
    np.savez(images, image=np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8))
    assert main(["certify", kept, str(images), "--output", str(path)]) == 0
    certificate = json.loads(path.read_text())
    certificate["model"]["source"] = named
    path.write_text(json.dumps(certificate))
    capsys.readouterr()
    assert main(["verify", str(path)]) == status
    assert (f"model {kept}" in capsys.readouterr().out) == (status == 0)
    assert main(["verify", str(path), "--model", named]) == 1


def test_the_shipped_files_fit_their_budget():
    sizes = [path.stat().st_size for path in {shipped.path for shipped in SHIPPED.values()}]
    assert (
        sum(sizes) < 56e6
        and max(sizes) < 12e6
        and sorted(timm.list_pretrained("lipshift*")) == sorted(SHIPPED)
    )


@pytest.mark.parametrize("family", ["lipshift", "lipshiftv2"])
@pytest.mark.parametrize("has_options", [True, False])
def test_own_weights_load_through_an_overlay_whatever_the_default_tag_holds(family, has_options):
    off = {"input_filter": False} | ({"skip_gains": False} if family == "lipshift" else {})
    source, x = small_model(family, 0.01, **({} if has_options else off)), torch.rand(2, 3, 8, 8)
    overlay = {"state_dict": source.state_dict(), "num_classes": 4}
    loaded = small_model(family, 0, pretrained=True, pretrained_cfg_overlay=overlay)
    torch.testing.assert_close(loaded(x), source(x))


def test_a_new_head_warns():
    model = timm.create_model("lipshiftv2_nano", pretrained=True, num_classes=3)
    assert class_names(model) == ("0", "1", "2")
    with pytest.warns(UserWarning, match="head is untrained"):
        model.certify(torch.rand(3, 32, 32))
    trained = small_model("lipshiftv2")
    assert not trained.head.is_fresh()
    trained.reset_classifier(100)
    assert trained.head.is_fresh()


def test_random_weights_carry_no_class_names():
    assert class_names(timm.create_model("lipshiftv2_nano", device="meta"))[0] == "0"


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("lipshift_b.untrained", "lipshift_b.cifar10"),
        ("lipshiftv2_pico", "lipshiftv2_nano.cifar10"),
        ("lipshiftv2_nano.untrained", "lipshiftv2_nano.cifar10"),
    ],
)
def test_a_variant_without_weights_names_those_that_have_some(name, named):
    with pytest.raises(InputError, match=rf"is {named}\. All.*nano\.cifar100.*lipshift train --config"):
        timm.create_model(name, pretrained=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lipshift_s.cifar100", "lipshift_t.cifar100"),
        ("lipshift_s.tiny_imagenet", "lipshift_t.tiny_imagenet"),
        ("lipshiftv2_base.cifar100", "lipshiftv2_nano.cifar100"),
        ("lipshiftv2_tiny.cifar10", "lipshiftv2_nano.cifar10"),
        ("lipshiftv2_tiny.typo", "lipshiftv2_tiny.cifar10_extra"),
        ("lipshiftv2_nano.cifar10_extra", "lipshiftv2_tiny.cifar10_extra"),
        ("lipshift_t.cifar10_extra", "lipshift_t.cifar10"),
    ],
)
def test_the_nearest_weights_keep_the_data_set_and_the_family(name, expected):
    assert nearest(name) == expected


@torch.no_grad()
def test_every_block_of_t_light_works_and_t_computes_the_same():
    light, full, x = open_model("lipshift_t_light"), open_model("lipshift_t"), torch.rand(4, 3, 32, 32)
    assert all(bound.method != "at rest" for bound in light.layer_bounds())
    torch.testing.assert_close(light(x), full(x), atol=1e-3, rtol=0)
