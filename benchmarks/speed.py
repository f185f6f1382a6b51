"""Speed and memory, as ratios from one run. Run it on an idle machine, one measurement to a process."""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from timm_lipshift.audit import Certification, Predictor, evaluate, verify, write_certificate
from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.models import LipShiFT, open_model
from timm_lipshift.models.compact import CompactLipShiFT
from timm_lipshift.models.placement import compact_inside, placed
from timm_lipshift.training import load_config
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.run import prepare
from timm_lipshift.training.runtime import forward_flops, keep_freed_memory


def alternating(
    *calls: Callable[[], object], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Give each call's median seconds. Taking turns lets a machine's drift touch all alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, record in zip(calls, seconds, strict=True):
            started = clock()
            call()
            record.append(clock() - started)
    return [statistics.median(record[1:]) for record in seconds]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def trainer_for(args: argparse.Namespace, *settings: str) -> Trainer:
    config = load_config(args.name, [f"data.source={args.data}", *settings, *args.overrides])
    with tempfile.TemporaryDirectory() as output:
        return prepare(config, Path(output))


def training(args: argparse.Namespace) -> None:
    trainer = trainer_for(args)
    config, estimate, steps = trainer.config, trainer.objective.estimate, count()
    matrix = torch.randn(2048, 2048)
    if trainer.progress.choices["precision"] == "bf16":
        matrix = matrix.bfloat16()

    def estimate_alone() -> None:
        estimate(config.estimate.iterations)[1].sum().backward()

    def step_alone() -> None:
        trainer.step(next(steps))

    # A step clears the gradients. The first estimate fills them, so that the second is timed adding to them.
    step, _, alone, matmul = alternating(
        step_alone, estimate_alone, estimate_alone, lambda: matrix @ matrix, rounds=args.rounds
    )
    rate, useful = 2 * len(matrix) ** 3 / matmul, 3 * forward_flops(trainer.model) * config.batch_size / step
    print(f"{args.name}, {trainer.progress.choices}: {config.batch_size / step:.0f} images/s")
    print(f"the estimate takes {alone / step:.1%} of a step")
    print(f"3 x forward arithmetic is {useful / rate:.1%} of the matmul rate, {rate / 1e9:.0f} GFLOP/s")
    print(f"peak memory {peak_gigabytes():.2f} GB")


def compare_steps(args: argparse.Namespace, first: Trainer, second: Trainer) -> None:
    def stepper(trainer: Trainer) -> Callable[[], object]:
        steps = count()
        return lambda: trainer.step(next(steps))

    one, other = alternating(stepper(first), stepper(second), rounds=args.rounds)
    images = first.config.batch_size
    print(f"{args.name}: {images / one:.0f} against {images / other:.0f} images/s, {other / one:.2f} x")


def kernel(args: argparse.Namespace) -> None:
    """A recipe's steps with the C kernel, against the eager ones that every other machine takes."""
    fast, eager = (trainer_for(args, f"runtime.kernel={value}") for value in (True, False))
    if not fast.progress.choices.get("kernel") or eager.progress.choices.get("kernel"):
        raise SystemExit("The kernel does not apply to this recipe on this machine")
    compare_steps(args, fast, eager)


def input_filter(args: argparse.Namespace) -> None:
    """A recipe's steps with the fitted input filter, against those without one."""
    compare_steps(args, *(trainer_for(args, f"model.input_filter={value}") for value in (True, False)))


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operation.is_view
        return operation(*args, **(kwargs or {}))


def operations(args: argparse.Namespace) -> None:
    """What an eager step dispatches, less views."""
    trainer = trainer_for(args, "runtime.kernel=false", "runtime.compile=false", "runtime.graph=false")
    trainer.step(0)
    with Operations() as step:
        trainer.step(1)
    with Operations() as estimate:
        trainer.objective.estimate(trainer.config.estimate.iterations)[1].sum().backward()
    print(f"{args.name}: {step.count:,} operations a step, {estimate.count:,} for the estimate alone")


def gpu(args: argparse.Namespace) -> None:
    """A recipe's steps on CUDA: eager, as a graph, and compiled as well."""

    def stepper(graph: bool, compiled: bool) -> Callable[[], object]:
        trainer, steps = trainer_for(args, f"runtime.graph={graph}", f"runtime.compile={compiled}"), count()
        return lambda: float(sum(trainer.step(next(steps)) for _ in range(burst)))

    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA device")
    burst, ways = 10, {"eager": (False, False), "graph": (True, False), "compiled graph": (True, True)}
    seconds = alternating(*(stepper(*way) for way in ways.values()), rounds=args.rounds)
    images = burst * load_config(args.name, args.overrides).batch_size
    for way, took in zip(ways, seconds, strict=True):
        print(f"{args.name}, {way}: {images / took:,.0f} images/s, {seconds[0] / took:.1f} x")


def models_to_prove(args: argparse.Namespace) -> tuple[Any, CompactLipShiFT | None]:
    """Shipped weights if the name has a tag. Else random ones, with nothing at its tidy starting value.

    A placed model comes with its compact network.
    """
    if "." in args.name:
        shipped = open_model(args.name)
        return shipped, compact_inside(shipped) if isinstance(shipped, LipShiFT) else None
    model = timm.create_model(args.name, num_classes=args.classes)
    source = CompactLipShiFT((48, 128, 256, 448), (2, 2, 6, 2), 3, args.classes) if args.placed else model
    for weight in source.parameters():
        weight.data += 0.1 * weight.data.abs().mean() * torch.randn_like(weight)
    if not isinstance(source, CompactLipShiFT):
        return model.eval(), None
    model.load_state_dict(placed(source, model))
    return model.eval(), source


@torch.no_grad()
def proof(args: argparse.Namespace) -> None:
    """In CPU time, which other work on the machine disturbs least."""
    model, compact = models_to_prove(args)
    x = torch.rand(500, model.in_chans, *model.img_size)
    started = time.process_time()
    model.certify(x[:1])
    print(f"{args.name}: first proof {time.process_time() - started:.2f} s, peak {peak_gigabytes():.2f} GB")
    runners = {"a forward pass": model} | ({"the compact network's": compact.eval()} if compact else {})
    for images, rounds in ((x, args.rounds), (x[:1], 10 * args.rounds)):
        certifiers = model.certify, partial(model.certify, exact=False)
        calls = (partial(call, images) for call in (*certifiers, *runners.values()))
        proven, fast, *passes = alternating(*calls, rounds=rounds, clock=time.process_time)
        for name, seconds in zip(runners, passes, strict=True):
            ratios = f"{proven / seconds:.2f} x, and in float32 {fast / seconds:.2f} x"
            print(f"later certify of {len(images)}: {ratios}, {name} of {seconds:.4f} s")


@torch.no_grad()
def predictor(args: argparse.Namespace) -> None:
    """Decoded images at the model's size and larger, against the forward pass on ready pixels."""
    model, predictors = open_model(args.name), [Predictor(args.name, exact=exact) for exact in (True, False)]
    for images, factor in ((1, 1), (1, 8), (1, 32), (200, 1)):
        x = torch.rand(images, model.in_chans, *model.img_size)
        shape = (images, *(factor * side for side in model.img_size), model.in_chans)
        originals = list(torch.randint(256, shape, dtype=torch.uint8).numpy())
        calls = [partial(model, x), *(partial(predict, originals) for predict in predictors)]
        forward, exact, fast = alternating(*calls, rounds=args.rounds * (10 if images == 1 else 1))
        ratios = f"{exact / forward:.2f} x, and in float32 {fast / forward:.2f} x"
        print(f"{images} of {shape[1]}x{shape[2]}: {ratios}, a forward pass of {forward:.4f} s")


def scaling(args: argparse.Namespace) -> None:
    model: Any = timm.create_model(args.name).eval()
    pixels, labels = torch.randint(256, (50_000, 3, 32, 32), dtype=torch.uint8), torch.zeros(50_000).long()
    for size in (1_000, 5_000, 50_000):  # the first warms up, and proves
        started = time.perf_counter()
        evaluate(model, ImageSet(pixels[:size], labels[:size], ("a", "b")))
        print(f"{size} images: {time.perf_counter() - started:.2f} s, peak {peak_gigabytes():.3f} GB")


def certificate(args: argparse.Namespace) -> None:
    """Each call loads the model anew, so each proves anew. Only the plain pass has its images in memory."""
    images = load_splits(args.data, validation_fraction=0).test.images

    @torch.no_grad()
    def plain() -> None:
        model = open_model(args.name)
        model.lipschitz_constant()
        for chunk in images.split(128):
            model(chunk / 255)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "certificate.json"
        base, certify, check = alternating(
            plain,
            lambda: write_certificate(Certification(args.name, args.data), path),
            lambda: verify(path),
            rounds=args.rounds,
        )
    print(f"{len(images)} images: certify {certify / base:.2f} x, verify {check / base:.2f} x")
    print(f"against a float32 pass and one proof, {base:.1f} s")


def main() -> None:
    measurements = {
        "training": training,
        "kernel": kernel,
        "filter": input_filter,
        "operations": operations,
        "gpu": gpu,
        "proof": proof,
        "predictor": predictor,
        "scaling": scaling,
        "certificate": certificate,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("name", help="a model, or for `training` a recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--classes", type=int, default=10, help="for `proof` with random weights")
    parser.add_argument("--placed", action="store_true", help="for `proof`: place a random compact network")
    args = parser.parse_intermixed_args()
    if args.measurement in ("training", "kernel", "filter"):
        keep_freed_memory()  # as `lipshift train` does
    measurements[args.measurement](args)


if __name__ == "__main__":
    main()
