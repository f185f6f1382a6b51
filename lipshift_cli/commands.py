"""The arguments of each command. `timm_lipshift.cli` runs it, as `<name>_command`."""

from argparse import ArgumentParser
from pathlib import Path

from . import values
from .package import shipped_names


def train(parser: ArgumentParser) -> None:
    """Train a certified classifier, export it, and measure the export."""
    recipes = ", ".join(shipped_names())
    parser.add_argument(
        "--config",
        metavar="NAME|FILE",
        help=f"a YAML file or one of: {recipes}. Without it, settings are chosen to suit the data",
    )
    parser.add_argument(
        "--data", metavar="NAME|PATH", help="cifar10, cifar100, tiny-imagenet, digits, or a path"
    )
    _add_labels(parser)
    parser.add_argument(
        "--output", metavar="DIR", type=Path, help="the run's folder (default: runs/<config>)"
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a model to train from scratch, or one to fine-tune: NAME.TAG, hf-hub:REPO or a folder",
    )
    parser.add_argument("--epochs", metavar="N", type=int)
    parser.add_argument("--seed", metavar="N", type=int)
    parser.add_argument("--generated", metavar="PATH", help="generated images to mix into every batch")
    parser.add_argument("--unlabelled", metavar="PATH", help="more images, for a teacher to label")
    parser.add_argument(
        "--teacher",
        metavar="MODEL",
        help="a timm or Hub vision model that labels them (default: DINOv2 small)",
    )
    parser.add_argument(
        "--skip-corrupt", action="store_true", default=None, help="leave out unreadable image files"
    )
    parser.add_argument("--resume", action="store_true", help="continue the run in --output")
    parser.add_argument("--push-to-hub", metavar="REPO", help="upload the result to the Hugging Face Hub")
    _add_visibility(parser)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for example optimizer.lr=1e-3")


def certify(parser: ArgumentParser) -> None:
    """Certify a data set, a folder or one image, and write a certificate that anyone can verify."""
    _add_model_and_data(parser)
    parser.add_argument(
        "--eps",
        type=values.radii,
        action="extend",
        help="the radius (default: a run's own, else 36/255), or several: 36/255,72/255",
    )
    _add_original_pixels(parser)
    parser.add_argument("--output", metavar="FILE", type=Path, help="a .json certificate, or a .csv table")
    parser.add_argument("--overwrite", action="store_true", help="replace another model's results in FILE")


def verify(parser: ArgumentParser) -> None:
    """Compute a certificate again, trusting nothing in it."""
    parser.add_argument("file", metavar="FILE", type=Path, help="written by `lipshift certify --output`")
    parser.add_argument("--model", help="where the model is, if not where the certificate says")
    parser.add_argument("--data", help="where the images are, if not where the certificate says")
    _add_labels(parser)


def attack(parser: ArgumentParser) -> None:
    """Run AutoAttack and a minimum-norm attack, and fail if either breaks a certificate."""
    _add_model_and_data(parser)
    parser.add_argument("--eps", type=values.radius, help="the radius (default: a run's own, else 36/255)")
    parser.add_argument(
        "--skip-certified", action="store_true", help="spare certified images from AutoAttack"
    )
    parser.add_argument(
        "--baseline", metavar="MODEL", help="also attack an ordinary timm model, fitted to the same classes"
    )
    parser.add_argument(
        "--output",
        metavar="DIR",
        type=Path,
        default=Path("runs/attack"),
        help="for broken certificates, and finished chunks to resume from (default: runs/attack)",
    )


def report(parser: ArgumentParser) -> None:
    """Write one self-contained HTML page about runs or certificates."""
    parser.add_argument(
        "sources", metavar="RUN|CERTIFICATE", nargs="+", type=Path, help="several are overlaid"
    )
    parser.add_argument(
        "--output", metavar="FILE", type=Path, default=Path("report.html"), help="default: report.html"
    )
    parser.add_argument("--data", help="where the images are, if they have moved")
    _add_labels(parser)


def calibrate(parser: ArgumentParser) -> None:
    """Show what abstaining buys on held-out images, and store a rule for it with the model."""
    _add_model_and_data(parser, own_networks=False)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--target", type=values.share, help="store a rule for this accuracy of answers: 99%% or 0.99"
    )
    choice.add_argument(
        "--threshold", type=values.radius, help="store this radius instead, with no guarantee"
    )
    parser.add_argument("--like", metavar="DATA", help="familiar images (default: the training images)")
    parser.add_argument("--unlike", metavar="DATA", help="unfamiliar images, to measure the check on")
    parser.add_argument("--output", metavar="DIR", type=Path, help="store the rule with a copy of the model")


def push(parser: ArgumentParser) -> None:
    """Prove a model, and publish it with its card on the Hugging Face Hub."""
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help="a run's folder, an export, a timm name or hf-hub:REPO"
    )
    parser.add_argument(
        "repo", metavar="REPO", nargs="?", help="such as my-name/my-model; created if missing"
    )
    parser.add_argument(
        "--all", metavar="NAMESPACE", help="push every shipped checkpoint, each to NAMESPACE/<name>.<tag>"
    )
    _add_visibility(parser)


def export(parser: ArgumentParser) -> None:
    """Write a model as ONNX that gives labels and radii, and check it in onnxruntime."""
    parser.add_argument(
        "model", metavar="MODEL", help="a timm name, hf-hub:REPO, an export or a run's folder"
    )
    parser.add_argument("file", metavar="FILE.onnx", type=Path)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE.onnx if it exists")
    parser.add_argument(
        "--size",
        metavar="HxW[xC]",
        type=values.size,
        help="take uint8 images of this size, resize them and abstain",
    )
    parser.add_argument(
        "--eps", type=values.radius, help="abstain up to this radius, if the model has no stored rule"
    )
    _add_original_pixels(parser)


def generate(parser: ArgumentParser) -> None:
    """Sample a diffusion model, label the images, and write a set for `train --generated`."""
    parser.add_argument("--count", metavar="N", type=int, required=True, help="images to keep")
    parser.add_argument("--output", metavar="FILE.npz", type=Path, required=True)
    parser.add_argument(
        "--data", metavar="NAME|PATH", help="real images to fit a new head on the labeller to"
    )
    _add_labels(parser, "data_labels")
    for name, (default, meaning) in {
        "diffusion": ("google/ddpm-cifar10-32", "an unconditional diffusers model: a Hub repo or a folder"),
        "steps": (12, "DPM-Solver steps"),
        "labeller": (
            "lipshiftv2_nano.cifar10",
            "a certified model or, with --data, any pretrained timm or Hub vision model",
        ),
        "keep": (0.5, "the share of sampled images to keep"),
        "batch_size": (64, "images sampled, and saved, at a time"),
        "seed": (0, "of the noise"),
    }.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"{meaning} (default: {default})")
    parser.add_argument(
        "--timesteps",
        metavar="T,T,...",
        type=values.timesteps,
        help="in place of --steps. With few steps, 650,400,200,60 is far better than even spacing",
    )
    parser.add_argument("--bfloat16", action="store_true", help="faster on hardware that has the type")
    parser.add_argument("--compile", action="store_true", help="faster on a GPU, after a minute or two")


def sweep(parser: ArgumentParser) -> None:
    """Train a run for each value of some settings, and write their table and plots. Call again to resume."""
    parser.add_argument(
        "sweep", metavar="NAME|FILE", help=f"a YAML file or one of: {', '.join(shipped_names('sweeps'))}"
    )
    parser.add_argument("--data", metavar="NAME|PATH")
    parser.add_argument("--output", metavar="DIR", type=Path, help="default: runs/<sweep>")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for every run, such as epochs=2")


def demo(parser: ArgumentParser) -> None:
    """Train on handwritten digits, certify the test images, and attack the certificates."""
    parser.add_argument("--output", metavar="DIR", type=Path, help="default: a new folder under runs/")
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="as for `lipshift train`")


def doctor(parser: ArgumentParser) -> None:
    """Check in about a minute that this machine trains, resumes, certifies and attacks as it should."""
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", help="for its short runs, such as runtime.precision=fp32"
    )


COMMANDS = {
    command.__name__: command
    for command in (
        train,
        certify,
        verify,
        attack,
        report,
        calibrate,
        push,
        export,
        generate,
        sweep,
        demo,
        doctor,
    )
}


def _add_model_and_data(parser: ArgumentParser, own_networks: bool = True) -> None:
    own = "; or any network, as a torch.export FILE.pt2 or as module:function" if own_networks else ""
    parser.add_argument(
        "model", metavar="MODEL", help=f"a timm name, hf-hub:REPO, an export or a run's folder{own}"
    )
    parser.add_argument(
        "data", metavar="DATA", help="a data set's name or path, a folder of images, or one image"
    )
    _add_labels(parser)
    parser.add_argument(
        "--split", help="train, val, test, held-out or all (default: a run's held-out, else test, val or all)"
    )
    parser.add_argument("--limit", metavar="N", type=int, help="take a seeded sample of N images")
    parser.add_argument("--skip-corrupt", action="store_true", help="leave out files that cannot be read")
    parser.add_argument("--json", action="store_true", help="print the summary, and nothing else, as JSON")


def _add_labels(parser: ArgumentParser, dest: str = "labels") -> None:
    parser.add_argument(
        "--labels",
        dest=dest,
        metavar="WHERE",
        help="where the labels are, if that is unclear: folders, a table, a column, or TABLE:COLUMN",
    )


def _add_visibility(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--public", action="store_true", help="create a public repo (default: a private one)")
    choice.add_argument("--private", action="store_true", help="refuse a repo that exists and is public")


def _add_original_pixels(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--original-pixels",
        action="store_true",
        help="compare --eps only with the radius in each file's own pixels",
    )
