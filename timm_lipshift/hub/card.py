"""Render a record as a Hub model card."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from ..audit.figures import bound_text, share_text
from ..models.registry import is_users
from ..models.value_range import unit_text
from .licences import licence_metadata
from .markdown import code_block, json_list, table, text
from .records import DATASETS, HIDDEN_PATH, Accuracy, Attack, CardRecord, Stage

_PAPER = "[LipShiFT](https://openreview.net/forum?id=OfxNKIHfUA) (Menon, Franco and Günnemann 2025)"


def render_card(record: CardRecord, repo: str | None = None) -> str:
    """Give the card for the Hub repo `repo` or, without one, for the weights that ship in the package."""
    title = repo.rpartition("/")[2] if repo else record.name
    metadata = yaml.safe_dump(_metadata(record, title), sort_keys=False)
    blocks = [
        f"---\n{metadata}---",
        f"# {text(title)}",
        *_introduction(record),
        *_usage(record, repo),
        *_results(record),
        *_threat_model(record),
        *_training(record),
        *_weights(record),
        "## Classes",
        "In the order of the logits:",
        json_list(record.classes),
    ]
    return "\n\n".join(blocks) + "\n"


def _metadata(record: CardRecord, title: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "timm",
        "pipeline_tag": "image-classification",
        **licence_metadata(record.license),
        "tags": ["timm", "image-classification", "certified-robustness", "lipschitz"],
    }
    dataset = DATASETS.get(record.dataset or "")
    hub_id = dataset.hub_id if dataset else None
    if hub_id:
        metadata["datasets"] = [hub_id]
    if accuracy := record.accuracy:
        metrics = [("accuracy", "Clean accuracy", accuracy.clean)]
        metrics += [("vra", f"Proven VRA at l2 {_radius(at.eps)}", at.vra) for at in accuracy.certified]
        result = {
            "task": {"type": "image-classification", "name": "Image Classification"},
            "dataset": {
                "type": hub_id or "custom",
                "name": dataset.title if dataset else "Custom",
                "split": accuracy.split,
            },
            "metrics": [
                {"type": kind, "name": name, "value": round(value, 6)} for kind, name, value in metrics
            ],
        }
        metadata["model-index"] = [{"name": title, "results": [result]}]
    return metadata


def _introduction(record: CardRecord) -> Iterator[str]:
    architecture = record.name.partition(".")[0]
    family = "a norm-preserving design after" if architecture.startswith("lipshiftv2") else "the network of"
    origin = (
        f"It is `{architecture}`, the uploader's own architecture, proven by timm-lipshift. The proof is "
        "only as true as the `prove` of any layer that the uploader wrote."
        if is_users(architecture)
        else f"It is timm-lipshift's `{architecture}`, {family} {_PAPER}. "
        "**These are not the paper's weights.**"
    )
    yield (
        "An image classifier whose predictions come with a proven radius: no smaller l2 change to the image "
        f"can alter them. {origin}"
    )
    if record.note:
        yield f"**What was trained.** {text(record.note)}"


def _usage(record: CardRecord, repo: str | None) -> Iterator[str]:
    channels, height, width = record.input_size
    takes_pictures = channels in (1, 3) and not record.value_range
    lines = [
        "import timm  # also import the uploader's module, which registers the architecture"
        if is_users(record.name.partition(".")[0])
        else "import timm, timm_lipshift  # the second import registers the architecture",
        "from PIL import Image" if takes_pictures else "import torch",
        "",
        f'model = timm.create_model("{f"hf-hub:{repo}" if repo else record.name}", pretrained=True).eval()',
    ]
    if takes_pictures:
        mode = "RGB" if channels == 3 else "L"
        lines += [
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
            f'image = Image.new("{mode}", ({width}, {height}), "gray")'
            f'  # or Image.open("photo.png").convert("{mode}")',
            "pixels = transform(image)  # resized, and in [0, 1]",
        ]
    elif record.value_range:
        lines += [
            "low, high = model.value_range",
            f"values = torch.full({record.input_size}, low)  # your measured values",
            "pixels = (values.clamp(low, high) - low) / (high - low)",
        ]
    else:
        lines += [f"pixels = torch.rand({channels}, {height}, {width})  # in [0, 1]"]
    lines += [
        "",
        "cert = model.certify(pixels, eps=36 / 255)",
        'name = model.pretrained_cfg["label_names"][cert.label.item()]',
        "print(name, cert.radius.item(), cert.certified.item())",
    ]
    yield "## Use"
    yield "With the `timm-lipshift` package installed:"
    yield code_block("python", "\n".join(lines))
    if repo and takes_pictures and channels == 3:  # the pipeline converts every image to RGB
        yield "transformers gives the same predictions, without radii:"
        yield code_block(
            "python",
            "import timm_lipshift\nfrom transformers import pipeline\n\n"
            f'scores = pipeline("image-classification", model="{repo}")(image)',
        )


def _results(record: CardRecord) -> Iterator[str]:
    yield "## Results"
    if record.accuracy:
        yield from _accuracy(record.accuracy, record.dataset)
    else:
        yield "No accuracy is on record for these weights. `lipshift certify MODEL DATA` measures it."
    yield f"The proven l2 Lipschitz bound, from pixels to logits, is {bound_text(record.lipschitz)}."
    if record.attack:
        yield from _attack(record.attack)


def _accuracy(accuracy: Accuracy, dataset: str | None) -> Iterator[str]:
    source = DATASETS[dataset].title if dataset else "the uploader's own data"
    yield (
        f"Measured on {accuracy.images:,} {text(accuracy.split)} images of {source}, with the weights as "
        "stored and loaded. Verified robust accuracy (VRA) is the share of images that are classified "
        "correctly and certified at that radius."
    )
    yield table(
        ["Clean", *(f"VRA at {_radius(at.eps)}" for at in accuracy.certified)],
        [share_text(accuracy.clean, 2), *(share_text(at.vra, 2) for at in accuracy.certified)],
    )


def _attack(attack: Attack) -> Iterator[str]:
    yield (
        f"Under l2 attack at {_radius(attack.eps)} by AutoAttack ({text(', '.join(attack.attacks))}). "
        "The true robust accuracy on these images lies between the certified and the attacked figure."
        + ("" if attack.certified_attacked else " Certified images were counted as robust, unattacked.")
    )
    shares = map(share_text, (attack.vra, attack.robust, attack.clean))
    yield table(
        ["Images", "Certified", "Attacked", "Clean", "Broken certificates"],
        [f"{attack.images:,}", *shares, str(attack.broken_certificates)],
    )
    if tightness := attack.tightness:
        yield (
            f"Tightness, on {tightness.images:,} images: the proven radius is a median of "
            f"{tightness.median:.2f} times the distance to the nearest adversarial example found (quartiles "
            f"{tightness.quartiles[0]:.2f} and {tightness.quartiles[1]:.2f}). At 1 the proof would be exact."
        )


def _threat_model(record: CardRecord) -> Iterator[str]:
    yield "## Threat model"
    yield (
        "A certificate says that every tensor closer to the image than `radius`, in the l2 norm over [0, 1] "
        "pixels, gets the same label. The figures here are for inputs of "
        f"{'×'.join(map(str, record.input_size))}. The model normalises inside, so pass plain pixels."
    )
    if record.value_range:
        yield f"{unit_text(record.value_range)}."
    yield (
        "It does not say that the label is right. It does not cover other norms, rotations, the decoding and "
        "resizing that come before the tensor, or half-precision and quantised copies of the model. The "
        "bound is proven again from the weights wherever they are loaded. `certify` computes in float64, "
        "with a proven allowance for rounding."
    )


def _training(record: CardRecord) -> Iterator[str]:
    if not (record.stages or record.dataset):
        return
    yield "## Training"
    if record.dataset:
        yield f"Data: {DATASETS[record.dataset].title}, {DATASETS[record.dataset].credit}."
    if record.stages:
        durations = [_duration(stage.seconds) for stage in record.stages]
        split = f" ({' + '.join(durations)})" if len(durations) > 1 else ""
        total = _duration(sum(stage.seconds for stage in record.stages))
        yield f"Time: {total}{split}" + (f", on {text(record.hardware)}." if record.hardware else ".")
    if commands := list(_commands(record.stages)):
        yield code_block("bash", "\n".join(commands))
    for stage in record.stages:
        if stage.settings and not stage.recipe:
            yield "Settings for `accelerate launch train.py --config FILE`. `PATH` stands for a local path."
            yield code_block("yaml", yaml.safe_dump(stage.settings, sort_keys=False))


def _commands(stages: Sequence[Stage]) -> Iterator[str]:
    outputs: list[str] = []
    for stage in stages:
        if not stage.recipe:
            continue
        words, settings = ["accelerate", "launch", "train.py", "--config", stage.recipe], dict(stage.settings)
        if outputs and settings.get("model.name") == HIDDEN_PATH:
            settings["model.name"] = outputs[-1]
        output = f"runs/{stage.recipe}"
        if output in outputs:  # a run refuses a folder that is in use
            output = f"{output}-{len(outputs) + 1}"
            words += ["--output", output]
        outputs.append(output)
        words += [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in settings.items()
        ]
        yield shlex.join(words)


def _weights(record: CardRecord) -> Iterator[str]:
    yield "## Weights"
    yield table(
        ["Property", "Value"],
        ["Parameters", f"{record.parameters:,}"],
        ["SHA-256 of the safetensors file", f"`{record.file_sha256}`"],
        ["SHA-256 as loaded (`timm_lipshift.models.weights_digest`)", f"`{record.weights_sha256}`"],
    )


def _radius(eps: float) -> str:
    return f"{round(eps * 255)}/255" if math.isclose(eps * 255, round(eps * 255)) else f"{eps:.4g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
