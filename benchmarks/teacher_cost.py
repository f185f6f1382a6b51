"""What the certificate costs, radius for radius: a run beside a teacher with a probe, under one l2 attack.

Both get the same pixels, at the run's size, and the teacher's probe is fitted to the run's training images
at that size. PGD gives an upper bound on robust accuracy, and VRA a lower one.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from timm_lipshift.audit import evaluate, pgd_l2
from timm_lipshift.audit.figures import share_text
from timm_lipshift.audit.results import RunResults
from timm_lipshift.data import ImageSet
from timm_lipshift.hub import load_model
from timm_lipshift.hub.markdown import table
from timm_lipshift.teaching import Teacher, default_teacher
from timm_lipshift.teaching.teacher import first_of_each_class
from timm_lipshift.training import load_config
from timm_lipshift.training.config import parse_number
from timm_lipshift.training.plan import read_splits


class Classifier(nn.Module):
    """The teacher, with its resizing, as an attack sees it."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__()
        self.teacher, self.backbone = teacher, teacher.model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.teacher(pixels)


def accuracies(model: nn.Module, images: ImageSet, args: argparse.Namespace) -> list[float]:
    """Clean, then at each radius. An image that falls at one radius counts as fallen at all larger ones."""
    right = torch.zeros(1 + len(args.radii))
    for start in range(0, len(images), args.batch_size):
        part = slice(start, start + args.batch_size)
        x, labels = images.images[part].to(args.device) / 255, images.labels[part].to(args.device)
        for index, radius in enumerate([0, *args.radii]):
            worst = pgd_l2(model, x, labels, radius, args.steps) if radius else x
            with torch.no_grad():
                holds = model(worst).argmax(1) == labels
            x, labels = x[holds], labels[holds]
            right[index] += len(labels)
            if not len(labels):
                break
    return [int(count) / len(images) for count in right]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("--teacher", help="default: the run's own, else the default teacher")
    parser.add_argument("--side", type=int, help="the teacher's input side (default: as in the run)")
    parser.add_argument("--limit", type=int, default=500, help="test images, drawn with a fixed seed")
    parser.add_argument("--per-class", type=int, default=200, help="training images to fit the probe to")
    parser.add_argument(
        "--radii", type=parse_number, nargs="+", default=[n / 255 for n in (36, 72, 108, 255)]
    )
    parser.add_argument("--steps", type=int, default=20, help="of PGD")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.radii.sort()

    run = RunResults.read(args.run / "results.json")
    data = load_config(args.run / "config.yaml").data.model_copy(
        update={"source": run.source, "labels": run.labels}
    )
    model = load_model(args.run / "model").to(args.device)
    splits = read_splits(data, (model.in_chans, *model.img_size))
    order = torch.randperm(len(splits.test), generator=torch.Generator().manual_seed(0))
    test = splits.test.subset(order[: args.limit])

    taught = run.teacher.model_dump() if run.teacher and not args.teacher else {}
    name = args.teacher or taught.get("name") or default_teacher()
    teacher = Teacher(name, args.device)
    if side := args.side or (
        taught and tuple(taught["input_size"]) != teacher.size and taught["input_size"][0]
    ):
        teacher.set_side(side)
    teacher.fit(splits.train.subset(first_of_each_class(splits.train.labels, args.per_class)))

    proven = [evaluate(model, test, radius) for radius in args.radii]
    rows = {
        f"{name} at {teacher.size[0]} px, attacked": accuracies(Classifier(teacher), test, args),
        "The run, attacked": accuracies(model, test, args),
        "The run, proven VRA": [proven[0]["clean"], *(result["vra"] for result in proven)],
    }
    size = "x".join(map(str, model.img_size))
    print(f"{len(test):,} {splits.test_name} images of {size}, {args.steps} PGD steps\n")
    header = ["Model", "Clean", *(f"{radius * 255:.4g}/255" for radius in args.radii)]
    print(table(header, *([title, *map(share_text, row)] for title, row in rows.items())))


if __name__ == "__main__":
    main()
