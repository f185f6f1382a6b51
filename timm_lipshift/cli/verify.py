"""Compute a certificate again, trusting nothing in it."""

from argparse import Namespace

from ..audit import verify
from ..audit.tally import count_weaker_in_their_files, resize_caveat
from ..audit.verification import model_source
from ..networks.sources import named_by_user
from ..terminal import printable
from .options import summary_lines


def run(args: Namespace) -> int:
    certificate = verify(args.file, args.model and named_by_user(args.model), args.data, args.labels)
    data = certificate.data
    scope = f"a sample of split '{data.split}'" if data.limit else f"the whole of split '{data.split}'"
    if data.skipped:
        scope += f", without {len(data.skipped)} unreadable file(s)"
    lines = summary_lines(certificate.summary, certificate.lipschitz, certificate.threat_model)
    print(f"Verified {scope}:", "\n  ".join(lines))
    if unit := certificate.threat_model.unit:
        print(f"  {unit}")
    if weaker := count_weaker_in_their_files(certificate):
        print(f"  {resize_caveat(weaker)}")
    model = certificate.model
    for line in (
        f"model {args.model or model_source(certificate)}: {model.architecture} with {model.arguments}",
        f"weights' SHA-256 {model.sha256}",
        f"data {args.data or data.source}, SHA-256 {data.sha256}",
        *([f"labels from {labels}"] if (labels := args.labels or data.labels) else []),
    ):
        print(f"  {printable(line)}")
    return 0
