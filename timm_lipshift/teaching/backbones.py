"""A pretrained model of timm, of transformers or of this package, as a map from images to features."""

import inspect
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, resolve_model_data_config
from torch import Tensor

from ..data.pixels import Size
from ..errors import InputError
from ..models import open_model
from ..proof import Certifiable
from ..utils.requirements import how_to_install
from .processor import Preparation, measure

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_USUAL_STRIDE = 32


class Backbone(NamedTuple):
    """`run` takes normalised images. Sides other than `input_size`'s must be multiples of `stride`."""

    model: Any
    run: Callable[[Tensor], Tensor]
    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stride: int | None  # None where the model takes only its own size.
    is_bgr: bool = False


def open_backbone(source: str, role: str = "teacher") -> Backbone:
    """`source` is a timm name, a Hub repo with or without `hf-hub:`, or a folder.

    A model of transformers must have safetensors, and its remote code is never run.
    """
    try:
        return _open_backbone(source)
    except InputError:
        raise
    except Exception as error:  # timm, transformers and the Hub client each raise their own kinds
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"Cannot load the {role} {source}: {reason}. Check the name and the network, and run the same "
            "command again, or name a folder that holds the model."
        ) from error


def of_timm_model(model: Any) -> Backbone:
    config = resolve_model_data_config(model)
    is_fixed = model.pretrained_cfg.get("fixed_input_size") and not hasattr(model, "set_input_size")
    stride = None
    if not (is_fixed or isinstance(model, Certifiable)):
        patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
        stride = _stride(patch)
    mean, std = tuple(config["mean"]), tuple(config["std"])
    return Backbone(model, model, tuple(config["input_size"]), mean, std, stride)


def _open_backbone(source: str) -> Backbone:
    if timm.is_model(source):
        return of_timm_model(timm.create_model(source, pretrained=True, num_classes=0))
    place: str | Path = Path(source.removeprefix("local-dir:")).expanduser()
    if source.startswith(_HUB_PREFIXES):
        place = source.partition(":")[2]
    elif (
        not Path(place).exists()
        and source.count("/") == 1
        and not source.startswith((".", "/", "~", "local-dir:"))
    ):
        place = source
    elif not Path(place, "config.json").is_file():
        if Path(place, "model", "config.json").is_file():  # a run's folder
            return of_timm_model(open_model(place, num_classes=0))
        raise InputError(
            f"{source!r} is not a model: give a timm name, a Hub repo such as facebook/dinov2-small, or a "
            "folder with a config.json"
        )
    if "architecture" not in _read_json(place, "config.json"):
        return _of_transformers(place)
    prefix = "local-dir" if isinstance(place, Path) else "hf-hub"
    return of_timm_model(timm.create_model(f"{prefix}:{place}", pretrained=True, num_classes=0))


def _read_json(place: str | Path, name: str) -> dict[str, Any]:
    if isinstance(place, Path):
        return json.loads((place / name).read_bytes())
    from huggingface_hub import hf_hub_download

    repo, _, revision = place.partition("@")
    return json.loads(Path(hf_hub_download(repo, name, revision=revision or None)).read_bytes())


def _of_transformers(place: str | Path) -> Backbone:
    try:
        import transformers
    except ImportError:
        raise InputError(
            f"{place} needs transformers, unlike a timm model such as vit_small_patch14_dinov2.lvd142m. "
            + how_to_install("teacher")
        ) from None
    from accelerate.utils import patch_environment

    name, _, revision = place.partition("@") if isinstance(place, str) else (str(place), "", "")
    source: dict[str, Any] = {"revision": revision or "main", "trust_remote_code": False}
    # Else a repo without safetensors would get a pull request that adds them.
    with _quiet(transformers.logging), patch_environment(disable_safetensors_conversion="1"):
        whole, loading = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **source
        )
    model = getattr(whole, "vision_model", whole)  # CLIP and its kin also hold a text model
    takes = inspect.signature(model.forward).parameters
    if "pixel_values" not in takes:
        raise InputError(f"{place} is a {type(whole).__name__}, which does not take images")
    # Weights that the file lacks are random. A classifier's file often has no pooler, which we can spare.
    missing = sorted(loading["missing_keys"])
    if needed := [key for key in missing if not key.startswith("pooler.") and "mask_token" not in key]:
        raise InputError(f"{place} lacks {len(needed)} of its model's weights, such as {needed[0]}")
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
    config = getattr(whole.config, "vision_config", whole.config)
    if masks := config.model_type == "vit_mae":  # it hides patches at random, in eval mode too
        config.mask_ratio = 0.0

    def run(pixels: Tensor) -> Tensor:
        order = {"noise": _patches_in_order(pixels, config.patch_size)} if masks else {}
        outputs = model(pixel_values=pixels, **options, **order)
        if getattr(outputs, "pooler_output", None) is not None:
            return outputs.pooler_output.flatten(1)
        states = outputs.last_hidden_state
        return states.mean((2, 3)) if states.ndim == 4 else torch.cat([states[:, 0], states.mean(1)], 1)

    size = _sides(getattr(config, "image_size", 224))
    if _has_processor(place):
        with _quiet(transformers.logging):
            prepared = measure(transformers.AutoImageProcessor.from_pretrained(name, **source), size)
    elif config.model_type.startswith("mobilevit"):
        prepared = Preparation(size, (0.0,), (1.0,), is_bgr=True)
    else:
        prepared = Preparation(size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    channels, stride = getattr(config, "num_channels", 3), _stride(getattr(config, "patch_size", None))
    mean, std = prepared.mean[:channels], prepared.std[:channels]
    return Backbone(model, run, (channels, *prepared.size), mean, std, stride, prepared.is_bgr)


def _patches_in_order(pixels: Tensor, patch: Any) -> Tensor:
    count = math.prod(side // step for side, step in zip(pixels.shape[2:], _sides(patch), strict=True))
    return torch.arange(count, dtype=torch.float32, device=pixels.device).expand(len(pixels), -1)


def _has_processor(place: str | Path) -> bool:
    """transformers raises one error for both, but a failed download must not pass for a repo without one."""
    from huggingface_hub.errors import RemoteEntryNotFoundError

    absent = FileNotFoundError if isinstance(place, Path) else RemoteEntryNotFoundError
    with suppress(absent):
        _read_json(place, "preprocessor_config.json")
        return True
    with suppress(absent):
        return "image_processor" in _read_json(place, "processor_config.json")
    return False


def _sides(size: Any) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _stride(patch: Any) -> int:
    """Small patches are followed by merges, as in Swin and ConvNeXt."""
    side = patch[0] if isinstance(patch, list | tuple) else patch
    return side if isinstance(side, int) and side >= 8 else _USUAL_STRIDE


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers reports every weight of a head that we leave out."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
