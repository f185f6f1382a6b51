"""Draw a chart for a paper: one column wide, with its text in real fonts."""

from importlib.util import find_spec
from itertools import cycle
from pathlib import Path

from ...errors import InputError
from ...utils.atomic import atomic_write
from ...utils.requirements import how_to_install
from ...utils.terminal import printable
from .charts import Chart

_SUFFIXES = (".pdf", ".svg", ".png")
_CREATOR = "timm_lipshift report"
_INCHES = (3.4, 2.4)
_DASHES = ("-", "--", "-.", ":")  # so that the lines differ in grey print too
# Publishers refuse Type 3 fonts. A dollar sign in a run's name is no formula.
_SETTINGS = {"font.size": 8, "pdf.fonttype": 42, "text.parse_math": False, "text.usetex": False}


def check_figure(path: Path) -> None:
    """Refuse a file that `save_figure` would not write."""
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise InputError(f"A figure is a file that ends in .pdf, .svg or .png; got {path}")
    if path.exists() and (content := path.read_bytes()) and _CREATOR.encode() not in content:
        raise InputError(f"{path} exists, and this command did not write it. Choose another name")
    if find_spec("matplotlib") is None:
        raise InputError(f"A figure needs matplotlib. {how_to_install('plot')}")


def save_figure(chart: Chart, path: Path) -> None:
    check_figure(path)
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["tableau-colorblind10", _SETTINGS]), atomic_write(path) as draft:
        figure = Figure(_INCHES, layout="constrained")
        axes = figure.subplots()
        for line, dashes in zip(chart.lines, cycle(_DASHES)):
            # Between two radii, only the share at the larger is proven.
            axes.plot(line.x, line.y, dashes, drawstyle="steps-pre", linewidth=1.2)
        axes.legend(list(axes.lines), [printable(line.name) for line in chart.lines], frameon=False)
        if chart.mark is not None:
            axes.axvline(chart.mark, color="grey", linestyle=":", linewidth=0.8)
        axes.margins(x=0)
        axes.set(xlabel=chart.x.label, ylabel=chart.y.label, ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(draft, dpi=300, metadata={"Creator": _CREATOR})
