"""Compute a certificate again, trusting nothing in it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..flags import add_groups, add_labels


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="written by `lipshift certify --output`")
    parser.add_argument("--model", help="where the model is, if not where the certificate says")
    parser.add_argument("--data", help="where the images are, if not where the certificate says")
    add_labels(parser)
    add_groups(parser)


def run(args: Namespace) -> int:
    from timm_lipshift.audit.summary import resize_caveat, summary_lines
    from timm_lipshift.audit.verification import model_source, verify_with_notes
    from timm_lipshift.networks.sources import named_by_user
    from timm_lipshift.utils.terminal import printable

    certificate, notes = verify_with_notes(
        args.file, args.model and named_by_user(args.model), args.data, args.labels, args.groups
    )
    data = certificate.data
    scope = f"a sample of split '{data.split}'" if data.limit else f"the whole of split '{data.split}'"
    if data.seen:
        scope += f", without {data.seen:,} training image(s)"
    if data.skipped:
        scope += f", without {len(data.skipped)} unreadable file(s)"
    lines = summary_lines(certificate.summary, certificate)
    print(f"Verified {scope}:", "\n  ".join(lines))
    model, groups = certificate.model, args.groups or data.groups
    for line in (
        *filter(None, [resize_caveat(certificate), *notes]),
        f"model {args.model or model_source(certificate)}: {model.architecture} with {model.arguments}",
        f"weights' SHA-256 {model.sha256}",
        f"data {args.data or data.source}, SHA-256 {data.sha256}",
        *([f"labels from {labels}"] if (labels := args.labels or data.labels) else []),
        *([f"groups from --groups {groups}"] if groups not in (None, "auto") else []),
    ):
        print(f"  {printable(line)}")
    return 0
