"""Put measured figures into words, alike for every command."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..utils.terminal import printable, table
from .figures import allowance_text, bound_text, interval_text, radius_text, share_text
from .records import CertificateFile, Header, Recall, Summary

_MOST_CLASSES = 30


def summary_lines(summary: Summary, header: Header) -> list[str]:
    """Give what `certify` and `verify` print."""
    threat = header.threat_model
    lines = [
        f"{images_text(summary.images, summary.group_count)}, "
        f"proven Lipschitz bound {bound_text(header.lipschitz)}",
        *recall_lines(summary.recall, summary.eps),
    ]
    where = " in the files' own pixels" if threat.original_pixels else ""
    if summary.clean is not None:
        lines.append(f"clean accuracy {_share(summary.clean, summary.clean_interval)}")
    if summary.top_k_clean is not None:
        share = _share(summary.top_k_clean, summary.top_k_clean_interval)
        lines.append(f"clean top-{summary.top_k} accuracy {share}")
    for row in summary.all_radii():
        vra = "" if row.vra is None else f", and also correct (VRA) {_share(row.vra, row.vra_interval)}"
        lines.append(
            f"at l2 radius {radius_text(row.eps)}{where}: certified {share_text(row.certified)}{vra}"
        )
        if row.top_k_vra is not None:
            lines.append(
                f"  certified top-{summary.top_k} accuracy {_share(row.top_k_vra, row.top_k_vra_interval)}"
            )
        if not threat.original_pixels:
            size = threat.input_size
            lines.append(
                f"  at {size[1]}x{size[2]}, that allows {allowance_text(row.eps, size, threat.value_range)}"
            )
    return [*lines, *filter(None, [threat.unit, printable(trust_text(header.trusted_rules))])]


def run_lines(results: Mapping[str, Any]) -> list[str]:
    """Give the lines that open a run's summary. `results` holds `split`, and what `measure` gave."""
    recall = Recall.model_validate(results["recall"]) if results.get("recall") else None
    lines = [
        *recall_lines(recall, results["eps"]),
        f"On {results['images']:,} {results['split']} images: clean {share_text(results['clean'])}, "
        f"proven VRA {share_text(results['vra'])} at l2 radius {radius_text(results['eps'])}, "
        f"proven bound {bound_text(results['lipschitz'])}",
    ]
    if results.get("clean_interval"):
        groups = f", counting {results['group_count']:,} groups" if results.get("group_count") else ""
        clean, vra = (interval_text(results[f"{key}_interval"]) for key in ("clean", "vra"))
        lines.append(f"95% intervals{groups}: clean {clean}, VRA {vra}")
    return lines


def recall_lines(recall: Recall | None, eps: float) -> list[str]:
    """Give a table of each class's recall and their mean, if some classes are far rarer than others."""
    if not (recall and recall.is_lopsided):
        return []
    shown = recall.classes
    if len(shown) > _MOST_CLASSES:
        shown = sorted(shown, key=lambda row: (row.clean, row.vra))[:_MOST_CLASSES]
    rows = [
        (
            row.name,
            f"{row.images:,}" + (f" in {row.group_count:,} group(s)" if row.group_count else ""),
            f"{share_text(row.clean)} ({interval_text(row.clean_interval)})",
            f"{share_text(row.vra)} ({interval_text(row.vra_interval)})",
        )
        for row in shown
    ]
    rows.append((f"Mean of {len(recall.classes):,}", "", share_text(recall.clean), share_text(recall.vra)))
    which = "each class" if shown is recall.classes else f"the {len(shown)} weakest classes"
    header = ("Class", "Images", "Recall", f"Certified recall at {radius_text(eps)}")
    return [f"Recall of {which}, with 95% intervals:", *table(header, rows).split("\n")]


def images_text(images: int, group_count: int | None) -> str:
    return f"{images:,} image(s)" + (f" in {group_count:,} group(s)" if group_count else "")


def trust_text(trusted_rules: Sequence[str] | None) -> str:
    if not trusted_rules:
        return ""
    return f"The proof rests on a user's own rule, which it takes on trust: {', '.join(trusted_rules)}"


def resize_caveat(certificate: CertificateFile) -> str:
    """Say what a stored certificate that compares only the resized radius with `eps` overstates."""
    radii = [row.eps for row in certificate.summary.all_radii() if not certificate.threat_model.eps_in]
    results = certificate.results
    if count := sum(any(image.original_radius <= eps < image.radius for eps in radii) for image in results):
        return (
            f"{count:,} image(s) are certified only as the model sees them, enlarged or in colour. "
            "In their files' own pixels the radius (original_radius) is not above eps"
        )
    return ""


def _share(value: float, interval: list[float] | None) -> str:
    return share_text(value) + (f" (95% interval {interval_text(interval)})" if interval else "")
