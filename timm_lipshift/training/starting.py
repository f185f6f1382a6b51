"""The model that a run starts from: a trained one to fine-tune, or random weights; dense, or compact."""

import inspect
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NotRequired, TypedDict, cast

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import ImageSet
from ..errors import InputError
from ..hub import export_model
from ..layers import BatchCenter, InputFilter
from ..layers.blocks import NO_FLOAT16
from ..layers.input_filter import default_limit
from ..models import CertifiedModel, LipShiFT, class_names, open_model, weights_digest
from ..models.builder import FILTER_KEY, OPTIONS
from ..models.compact import CompactLipShiFT
from ..models.placement import (
    check_fits,
    compact_inside,
    placed,
    room_in,
    wake_spare_channels,
)
from ..models.registry import (
    IMPORT_HINT,
    architectures,
    create_users,
    empty_model,
    is_architecture,
    is_ours,
    is_users,
)
from ..proof import DEFAULT_EPS
from . import runtime
from .backbone import for_channels, is_backbone
from .config import ModelConfig, TrainConfig
from .optimizer import is_orthogonal, weight_scales

_SET_BY_THE_RUN = ("in_chans", "num_classes", "img_size", "global_pool", "drop_rate", "drop_path_rate")
_IMAGES_FOR_HEAD, _LEAST_PER_CLASS, _HEAD_BATCH = 256, 8, 64
_PIXELS_FOR_MEANS = 1024 * 32 * 32

_COMPACT_WIDTHS, _COMPACT_DEPTHS = (48, 128, 256, 448), (2, 2, 6, 2)
_DENSE_ONLY = ("drop_rate", "drop_path_rate", "branch_scale", "conv_scale")


class Origin(TypedDict):
    """What a fine-tuning run began with. It is enough to resume without the starting model."""

    source: str
    weights_sha256: str
    architecture: str
    arguments: dict[str, Any]
    input_size: list[int]
    head: Literal["kept", "new"]
    compact: NotRequired[dict[str, list[int]]]
    """The widths and depths of the compact network that was placed in the starting model."""
    scales: NotRequired[dict[str, float]]
    """The starting model's `weight_scales`, for a run in the dense form."""


@dataclass(frozen=True)
class Pretrained:
    """A trained model, opened to be fine-tuned."""

    name: str
    model: CertifiedModel

    @property
    def input_size(self) -> tuple[int, int, int]:
        return self.model.in_chans, *self.model.img_size

    @property
    def required_size(self) -> tuple[int, int, int] | None:
        """Any other model's images are fitted to it. The backbone is fitted to the images."""
        return None if is_backbone(self.model) else self.input_size

    @cached_property
    def digest(self) -> str:
        return weights_digest(self.model)

    @cached_property
    def compact(self) -> CompactLipShiFT | None:
        return compact_inside(self.model) if isinstance(self.model, LipShiFT) else None

    def in_form(self, config: ModelConfig) -> CertifiedModel:
        if config.form == "dense":
            return self.model
        if self.compact is None:
            raise InputError(f"The weights of {self.name} have no compact form; set model.form=dense")
        return self.compact

    def is_orthogonal(self, config: ModelConfig) -> bool:
        return is_orthogonal(self.in_form(config))

    def arguments(self) -> dict[str, Any]:
        accepted = inspect.signature(type(self.model)).parameters.keys() - _SET_BY_THE_RUN
        recorded = cast(dict[str, Any], self.model._model_args)
        if recorded.get("global_pool") == "max":
            accepted.add("global_pool")
        return json.loads(json.dumps({key: recorded[key] for key in sorted(accepted & recorded.keys())}))


def open_pretrained(config: ModelConfig) -> Pretrained | None:
    """Check the model's name and arguments, and open its weights if it names any."""
    name = config.name
    if is_architecture(name):
        _check_arguments_apply(config, type(empty_model(name)))
        empty_model(name, **config.arguments())
        return None
    if not any(mark in name for mark in ".:/\\") and not Path(name).exists():
        names = architectures()
        nearest = get_close_matches(name, names, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(names)}. {IMPORT_HINT}"
        raise InputError(f"{name!r} is not a model that can be trained here. {hint}")
    pretrained = Pretrained(name, open_model(name))
    _check_arguments_apply(config, type(pretrained.model))
    trained = pretrained.arguments()
    for key, value in config.arguments().items():
        if key in pretrained.model.shape_arguments and value != trained.get(key):
            raise InputError(
                f"model.{key} is {value!r}, but {name} was trained with {trained.get(key)!r}; "
                f"set model.{key}=null"
            )
    return pretrained


def _check_arguments_apply(config: ModelConfig, family: type) -> None:
    for key in config.arguments().keys() - inspect.signature(family).parameters.keys():
        raise InputError(f"model.{key} does not apply to {config.name}; set model.{key}=null")
    if config.global_pool == "max" and issubclass(family, LipShiFT):
        raise InputError(f"The head of {config.name} cannot take the maximum; choose a lipshiftv2 model")


def origin_of(pretrained: Pretrained, images: ImageSet, config: ModelConfig) -> Origin:
    origin = Origin(
        source=pretrained.name,
        weights_sha256=pretrained.digest,
        architecture=cast(dict[str, Any], pretrained.model.pretrained_cfg)["architecture"],
        arguments=pretrained.arguments(),
        input_size=list(images.images.shape[1:]),
        head="kept" if sorted(class_names(pretrained.model)) == sorted(images.classes) else "new",
    )
    if isinstance(trained := pretrained.in_form(config), CompactLipShiFT):
        origin["compact"] = {"widths": list(trained.widths), "depths": list(trained.depths)}
    elif scales := weight_scales(trained):
        origin["scales"] = scales
    return origin


def create(
    config: ModelConfig, images: ImageSet, origin: Origin | None, device: str | None = None
) -> CertifiedModel:
    """Build the model that is trained on these images, with random weights."""
    if config.form == "dense":
        return _architecture(config, images, origin, device)
    with torch.device(device or "cpu"):
        dense = _architecture(config, images, origin, "meta")
        return compact_for(dense, config, origin.get("compact", {}) if origin else {})


def _architecture(
    config: ModelConfig, images: ImageSet, origin: Origin | None, device: str | None
) -> CertifiedModel:
    channels, *sides = images.images.shape[1:]
    name, trained = (origin["architecture"], origin["arguments"]) if origin else (config.name, {})
    arguments = trained | config.arguments()
    if is_ours(name):  # a trained model keeps the options that it has
        arguments = dict.fromkeys(_options_of(name), False) | arguments
        if _fits_filter(config, origin):
            arguments["input_filter"] = True
        if config.form == "compact" and "skip_gains" in arguments:
            arguments["skip_gains"] = True
    arguments |= {"in_chans": channels, "img_size": sides, "num_classes": len(images.classes)}
    if device == "meta":
        return empty_model(name, **arguments)
    if is_users(name):
        return create_users(name, **arguments)
    return cast(CertifiedModel, timm.create_model(name, **arguments, device=device))


def _options_of(name: str) -> list[str]:
    return [option for option in OPTIONS if option in empty_model(name).shape_arguments]


def _fits_filter(config: ModelConfig, origin: Origin | None) -> bool:
    """A trained model is used to its filter, or to having none, so only a stated limit changes that."""
    return config.filter_limit is not None or (config.input_filter and not origin)


def initialize(
    model: CertifiedModel,
    pretrained: Pretrained | None,
    origin: Origin | None,
    images: ImageSet,
    config: TrainConfig,
) -> None:
    """Give a new run's model the weights that it starts from, and its filter."""
    if pretrained and origin:
        _take_weights(model, pretrained, origin, images, config)
    if _fits_filter(config.model, origin):
        # A damped frequency must still be able to part two classes by the radius.
        limit = default_limit(*model.img_size) * max(config.eps / DEFAULT_EPS, 1)
        for layer in model.stem.children():
            if isinstance(layer, InputFilter):
                layer.fit(images.images, config.model.filter_limit or limit)
    if origin and origin["head"] == "new":
        _aim_head_at_class_means(model, images)


def compact_for(dense: CertifiedModel, config: ModelConfig, trained: dict[str, Any]) -> CompactLipShiFT:
    """Build a compact network that fits `dense`. A `trained` shape comes before the config's."""
    if not isinstance(dense, LipShiFT):
        raise InputError(
            f"Only the paper's family has a compact form, not {config.name}; set model.form=dense"
        )
    for key in (key for key in _DENSE_ONLY if getattr(config, key)):
        raise InputError(
            f"model.{key} does not apply to the compact form; set it to null, or model.form=dense"
        )
    shape = {}
    for key, default, most in zip(
        ("widths", "depths"), (_COMPACT_WIDTHS, _COMPACT_DEPTHS), room_in(dense), strict=True
    ):
        given = getattr(config, f"compact_{key}")
        if given and trained and given != trained[key]:
            raise InputError(
                f"model.compact_{key} is {given}, but {config.name} was trained with {trained[key]}; "
                f"set model.compact_{key}=null"
            )
        shape[key] = trained.get(key) or given or _at_most(default, most)
    compact = CompactLipShiFT(
        **shape,
        in_chans=dense.in_chans,
        num_classes=dense.num_classes,
        img_size=dense.img_size,
        input_filter=FILTER_KEY in dense.state_dict(),
    )
    check_fits(compact, dense)
    return compact


def _at_most(default: Sequence[int], most: Sequence[int]) -> list[int]:
    return [min(default[min(index, len(default) - 1)], limit) for index, limit in enumerate(most)]


def _take_weights(
    model: CertifiedModel, pretrained: Pretrained, origin: Origin, images: ImageSet, config: TrainConfig
) -> None:
    if config.optimizer.name == "orthogonal" and not pretrained.is_orthogonal(config.model):
        raise InputError(
            f"The weights of {pretrained.name} are not orthogonal, and orthogonal steps would destroy them. "
            "Leave out --config, or set optimizer.name=adamw"
        )
    if "scales" in origin and runtime.precision_of(config) == "fp16":
        raise InputError(NO_FLOAT16)
    weights, names = pretrained.in_form(config.model).state_dict(), class_names(pretrained.model)
    if pretrained.model.in_chans != model.in_chans:
        weights = for_channels(weights, model.in_chans)
    for key, fresh in model.get_classifier().state_dict(prefix="head.fc.").items():
        kept = origin["head"] == "kept"
        weights[key] = weights[key][[names.index(name) for name in images.classes]] if kept else fresh
    model.load_state_dict(weights)
    if isinstance(model, CompactLipShiFT):
        sample = images.images[
            torch.randperm(len(images))[: _PIXELS_FOR_MEANS // math.prod(model.img_size) + 1]
        ]
        separate_means_from_biases(model, sample / 255)
    elif pretrained.compact:
        wake_spare_channels(model)


@torch.no_grad()
def separate_means_from_biases(compact: CertifiedModel, pixels: Tensor) -> None:
    """Placing added each running mean into its bias. Take these images' out again, keeping the function."""

    def separate(layer: Any, inputs: tuple[Tensor]) -> None:
        mean = inputs[0].mean((0, 2, 3))
        layer.bias += mean - layer.running_mean
        layer.running_mean.copy_(mean)

    layers = [layer for layer in compact.modules() if isinstance(layer, BatchCenter)]
    hooks = [layer.register_forward_pre_hook(separate) for layer in layers]
    compact.eval()(pixels)
    compact.train()
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def _aim_head_at_class_means(model: CertifiedModel, images: ImageSet) -> None:
    """Trained features fill few directions, and a random head's first gradients would scramble them."""
    each = max(_IMAGES_FOR_HEAD // len(images.classes), _LEAST_PER_CLASS)
    order = torch.randperm(len(images))
    members = [order[images.labels[order] == label][:each] for label in images.labels.unique()]
    chosen = torch.cat(members)
    chosen = chosen[torch.randperm(len(chosen))]
    # In training mode, so that batch centring moves to the new images as it will in the first step.
    parts = chosen.tensor_split(-(-len(chosen) // _HEAD_BATCH))
    features = torch.cat(
        [model.forward_head(model.forward_features(images.images[part] / 255), True) for part in parts]
    )
    centre, sums = features.mean(0), features.new_zeros(len(images.classes), features.shape[1])
    rows = F.normalize(sums.index_add_(0, images.labels[chosen], features - centre), dim=1)
    weight, bias = model.get_parameter("head.fc.weight"), model.get_parameter("head.fc.bias")
    known = rows.norm(dim=1) > 0.5  # a class without images, or just like the rest, keeps its random row
    weight[known] = rows[known]
    bias.copy_(-F.normalize(weight, dim=1) @ centre)


def check_exportable(model: CertifiedModel, config: ModelConfig, origin: Origin | None) -> None:
    """Try a user's architecture now: a run must not learn only at its end that it cannot be saved."""
    if config.form == "dense" and is_users(origin["architecture"] if origin else config.name):
        with TemporaryDirectory() as folder:
            export_model(model, folder)


def exportable(
    model: CertifiedModel, config: ModelConfig, images: ImageSet, origin: Origin | None
) -> CertifiedModel:
    """Give the architecture that the config names: a compact form is placed in it."""
    if not isinstance(model, CompactLipShiFT):
        return model
    dense = _architecture(config, images, origin, "meta")
    dense.load_state_dict(placed(model, dense), assign=True)
    return dense
