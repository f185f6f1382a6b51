"""Make a generated set: sample a diffusion model, label the images, and keep the most confident.

The work is done in chunks that survive interruption, which are then gathered into one `.npz`.
"""

import json
import math
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..data import load_splits
from ..errors import InputError
from ..models import class_names, open_model, weights_digest
from ..models.registry import is_architecture
from ..utils.atomic import atomic_write
from ..utils.distributed import World
from ..utils.requirements import how_to_install
from .backbones import of_timm_model, open_backbone
from .teacher import Teacher, first_of_each_class

FORMAT = 1

# A cosine schedule ends in almost no signal. A step from there would magnify the model's error into noise.
_LEAST_LOG_SNR = -5.1

_FITTED_PER_CLASS = 200


@dataclass(frozen=True)
class Generation:
    """`count` images are kept, which are the share `keep` of those sampled."""

    count: int
    diffusion: str = "google/ddpm-cifar10-32"
    steps: int = 12
    labeller: str = "lipshiftv2_nano.cifar10"
    data: str | None = None
    keep: float = 0.5
    batch_size: int = 64
    seed: int = 0
    timesteps: Sequence[int] | None = None
    """Where to evaluate the model, in place of `steps` evenly spaced times."""
    bfloat16: bool = False
    data_labels: str | None = None
    """Where the labels of `data` are, as for `load_splits`."""
    compile: bool = False

    def __post_init__(self) -> None:
        for name, least in (("count", 1), ("steps", 1), ("batch_size", 1), ("seed", 0)):
            if getattr(self, name) < least:
                raise InputError(f"{name} must be at least {least}; got {getattr(self, name)}")
        if not 0 < self.keep <= 1:
            raise InputError(f"keep must be above 0 and at most 1; got {self.keep}")
        times = self.timesteps
        if times is not None and not (times and all(now > later for now, later in pairwise([*times, -1]))):
            raise InputError(f"timesteps must fall, and not below 0, as 650,400,200,60 do; got {times}")

    @property
    def chunk_sizes(self) -> list[int]:
        whole, remainder = divmod(math.ceil(self.count / self.keep), self.batch_size)
        return [self.batch_size] * whole + [remainder] * bool(remainder)


def generate(settings: Generation, output: str | Path) -> dict[str, int] | None:
    """Write a generated set, and give each class's count (None on all but the main process).

    Call it again to resume. Launched processes share the chunks, through the output's folder.
    """
    output = Path(output)
    if output.suffix != ".npz" or output.exists():
        raise InputError(f"The output must be a new file that ends in .npz; got {output}")
    world = World()
    sampler = Sampler(
        settings.diffusion,
        settings.timesteps or settings.steps,
        world.device,
        settings.bfloat16,
        settings.compile,
    )
    labeller = Labeller(settings.labeller, settings.data, world.device, settings.data_labels)
    provenance = {
        "format_version": FORMAT,
        "labels": "model-labelled",
        **json.loads(json.dumps(asdict(settings))),  # as a resumed run will read them
        "diffusion_sha256": weights_digest(sampler.unet),
        "labeller_sha256": weights_digest(labeller.model),
    }
    folder = output.with_name(f".{output.name}.chunks")
    sizes = settings.chunk_sizes
    paths = [folder / f"{index}.npz" for index in range(len(sizes))]
    mine = range(world.rank, len(sizes), world.size)
    missing = [index for index in mine if not paths[index].exists()]
    world.decided(lambda: _claim(folder, provenance))
    done = len(mine) - len(missing)
    for index in tqdm(missing, "Sampling", len(mine), initial=done, unit="batch", disable=not world.is_main):
        images = sampler(
            sizes[index], int(np.random.SeedSequence([settings.seed, index]).generate_state(1)[0])
        )
        labels, leads = labeller(images)
        with atomic_write(paths[index]) as draft:
            np.savez(draft, image=images.permute(0, 2, 3, 1), label=labels, lead=leads)
    if not world.is_main:
        return None
    while not all(path.exists() for path in paths):  # a barrier would time out after an uneven resume
        time.sleep(1)
    kept = _gather(paths, settings.count, output, sampler.shape, labeller.classes, provenance)
    shutil.rmtree(folder)
    counts = dict(
        zip(labeller.classes, np.bincount(kept, minlength=len(labeller.classes)).tolist(), strict=True)
    )
    if min(counts.values()) < settings.count // len(counts):
        print(
            "Some classes were sampled too rarely for an even set. A lower --keep gives more", file=sys.stderr
        )
    return counts


class Sampler:
    """A diffusers `DDPMPipeline`, from the Hub or a folder, run with DPM-Solver++ (Lu et al. 2022).

    `steps` is a count of evenly spaced timesteps, or the timesteps themselves. With `bfloat16` the network
    runs in that type, and the solver still in float32.
    """

    def __init__(
        self,
        source: str,
        steps: int | Sequence[int],
        device: torch.device,
        bfloat16: bool = False,
        compile: bool = False,
    ) -> None:
        try:
            from diffusers import DDPMPipeline, DPMSolverMultistepScheduler
        except ImportError:
            raise InputError(f"diffusers is not installed. {how_to_install('generate')}") from None
        try:
            pipeline = DDPMPipeline.from_pretrained(Path(source) if Path(source).is_dir() else source)
            config = dict(pipeline.scheduler.config)
            if config.get("beta_schedule") == "squaredcos_cap_v2":
                config["lambda_min_clipped"] = _LEAST_LOG_SNR
            # DDPM's own spacing, "leading", would start a short schedule well after pure noise.
            self.scheduler = DPMSolverMultistepScheduler.from_config(config, timestep_spacing="linspace")
        except Exception as error:  # diffusers and the Hub client each raise their own kinds
            raise InputError(f"Cannot load the diffusion model {source}: {error}") from error
        self.unet, self.steps, self.device = pipeline.unet.to(device).eval(), steps, device
        self.bfloat16 = bfloat16
        self._network = torch.compile(self.unet, dynamic=False) if compile else self.unet
        trained_on = self.scheduler.config.num_train_timesteps
        if not isinstance(steps, int) and max(steps) >= trained_on:
            raise InputError(f"The timesteps of {source} end at {trained_on - 1}; got {max(steps)}")
        side = self.unet.config.sample_size
        self.shape = (self.unet.config.in_channels, *((side, side) if isinstance(side, int) else side))
        if self.shape[0] not in (1, 3):
            raise InputError(f"{source} samples {self.shape[0]} channels; only grey or colour pixels will do")

    @torch.no_grad()
    def __call__(self, count: int, seed: int) -> Tensor:
        """Give uint8 NCHW images, on the CPU."""
        x = torch.randn(count, *self.shape, generator=torch.Generator().manual_seed(seed)).to(self.device)
        if isinstance(self.steps, int):
            self.scheduler.set_timesteps(self.steps)
        else:
            self.scheduler.set_timesteps(timesteps=list(self.steps))
        times = self.scheduler.timesteps
        for timestep, timestep_there in zip(times, times.to(self.device), strict=True):
            x = x.contiguous(memory_format=torch.channels_last)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
                noise = self._network(x, timestep_there.clone()).sample
            x = self.scheduler.step(noise.to(x.dtype), timestep, x).prev_sample
        if not x.isfinite().all():
            raise InputError("The diffusion model gave values that are not finite; try more --steps")
        return ((x.clamp(-1, 1) + 1) * 127.5).round().cpu().byte()


class Labeller:
    """With `data`, any teacher gives features, and a head is fitted to those real images."""

    def __init__(
        self, source: str, data: str | None, device: torch.device, labels: str | None = None
    ) -> None:
        backbone = open_backbone(source, "labeller") if data else of_timm_model(_classifier(source))
        self.teacher, self.device = Teacher(backbone, device), device
        self.model: Any = self.teacher.model
        if not data:
            self.classes = class_names(self.model)
            return
        real = load_splits(data, max_side=max(self.teacher.size), labels=labels).train
        real = real.subset(first_of_each_class(real.labels, _FITTED_PER_CLASS))
        # Sampling an image costs more than labelling it, so only the fit is worth making cheaper.
        self.teacher.afford(len(real))
        accuracy, self.classes = self.teacher.fit(real), real.classes
        print(
            f"The labeller, at {'x'.join(map(str, self.teacher.size))}, is right for {accuracy:.1%} of "
            f"{len(real):,} real images that it was not fitted to (cross-validation)",
            file=sys.stderr,
        )

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give each uint8 image's label, and its lead over the next class."""
        verdicts = self.teacher.label(images)
        return verdicts.labels, verdicts.lead


def _classifier(source: str) -> Any:
    if timm.is_model(source) and not is_architecture(source.partition(".")[0]):
        raise InputError(
            f"{source} does not know your classes. Give --data, to fit a head to your real images"
        )
    try:
        return open_model(source)
    except InputError as error:
        raise InputError(f"{error}. Any other pretrained model needs --data, to fit a head to") from error


def most_confident(labels: np.ndarray, leads: np.ndarray, count: int) -> np.ndarray:
    """Choose each class's best, then each one's second best, and so on. Give their indices, by class."""
    by_class = np.lexsort((-leads, labels))
    ranks = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return by_class[np.sort(np.argsort(ranks, kind="stable")[:count])]


def _claim(folder: Path, provenance: dict[str, Any]) -> None:
    record = folder / "settings.json"
    if not record.exists():
        with atomic_write(record) as draft:
            draft.write_text(json.dumps(provenance))
    earlier = asdict(Generation(count=1)) | json.loads(record.read_text())  # an older record lacks some
    # The labeller's hash decides, since weights can be renamed.
    compared = [key for key in provenance if key not in ("labeller", "compile")]
    if changed := [
        f"{key} was {earlier.get(key)!r}" for key in compared if earlier.get(key) != provenance[key]
    ]:
        raise InputError(f"Cannot resume with other settings: {'; '.join(changed)}. Or delete {folder}")


def _gather(
    paths: list[Path],
    count: int,
    output: Path,
    shape: tuple[int, ...],
    classes: tuple[str, ...],
    provenance: dict[str, Any],
) -> np.ndarray:
    labels, leads = (np.concatenate([np.load(path)[key] for path in paths]) for key in ("label", "lead"))
    chosen = most_confident(labels, leads, count)
    places = np.full(len(labels), -1)
    places[chosen] = np.arange(count)
    # Millions of images do not fit in memory.
    images = np.memmap(paths[0].with_name("images"), np.uint8, "w+", shape=(count, *shape[1:], shape[0]))
    start = 0
    for path in paths:
        chunk = np.load(path)["image"]
        here, start = places[start : start + len(chunk)], start + len(chunk)
        images[here[here >= 0]] = chunk[here >= 0]
    with atomic_write(output, paths[0].with_name("draft")) as draft:
        write_generated(draft, images, labels[chosen], classes, provenance)
    return labels[chosen]


def write_generated(
    path: Path, images: np.ndarray, labels: np.ndarray, classes: Sequence[str], provenance: dict[str, Any]
) -> None:
    """Write NHWC images in the layout that `GeneratedSet` reads."""
    np.savez(path, image=images, label=labels, classes=np.array(classes), provenance=json.dumps(provenance))
