"""The manual's snippets run, its links lead somewhere, and it names every command."""

import re
import shlex
import shutil
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from lipshift_cli import main, parse
from lipshift_cli.commands import COMMANDS
from timm_lipshift.training.sweep import load_sweep

ROOT = Path(__file__).parent.parent
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
MANUAL = "".join(PAGES.values())
# These need the Hub or a downloaded data set. Such commands are only parsed.
ONLINE = re.compile(r"hf-hub:|\b(push|generate|sweep)\b|(?<![\w.])cifar10\b")


def commands(block):
    for line in block.replace("\\\n", "").splitlines():
        line = re.sub(r"^accelerate launch train\.py", "lipshift train", line.partition(" > ")[0])
        if line.startswith("lipshift "):
            yield line


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The files that the pages take their reader to have."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for index in range(24):
        folder = tmp_path / "photos" / ("ship", "truck")[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(random.integers(128, size=(8, 8, 3), dtype=np.uint8) + 99 * (index % 2))
        picture.save(folder / f"{index}.png")
    shutil.copytree("photos", "tiles")
    rows = [
        f"{path.relative_to('tiles')},{path.parent.name},p{index // 2},{'train' if index % 6 > 1 else 'test'}"
        for index, path in enumerate(sorted(Path("tiles").glob("*/*")))
    ]
    Path("tiles.csv").write_text("\n".join(["file,label,part_id,split", *rows]))
    picture.resize((64, 64)).save("new-photo.jpg")
    (tmp_path / "edm").mkdir()
    np.savez("edm/part0.npz", image=np.zeros((1000, 8, 8, 1), np.uint8), label=np.arange(1000) % 10)


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if re.search("```(python|bash)", text)]
)
def test_snippets_run(workspace, page):
    names = {"timm": timm, "torch": torch, "model": timm.create_model("lipshiftv2_pico")}
    for language, block in re.findall(r"```(python|bash)\n(.*?)```", PAGES[page], re.DOTALL):
        if language == "python":
            code = compile(block, page, "exec")
            if "hf-hub:" not in block:
                exec(code, {} if page == "README.md" else names)
        for line in commands(block):
            words = shlex.split(line, comments=True)[1:]
            assert parse(words) if ONLINE.search(line) else main(words) == 0, line


@pytest.mark.parametrize("page", PAGES)
def test_untagged_commands_and_yaml_are_accepted(page, tmp_path):
    """These need a launcher, a download or the reader's own files, so they cannot run."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE):
        assert language in ("python", "bash", "text", "csv", "yaml", "")
        if language == "yaml":
            (tmp_path / "sweep.yaml").write_text(block)
            assert load_sweep(str(tmp_path / "sweep.yaml"), [])
        elif "[--" in block:  # a synopsis
            COMMANDS[block.split()[1]].add_arguments(parser := ArgumentParser())
            assert set(re.findall(r"--[\w-]+", block)) <= set(re.findall(r"--[\w-]+", parser.format_usage()))
        elif not language:
            for line in commands(re.sub(r"(?m)^.* train\.py", "lipshift train", block)):
                assert parse(shlex.split(line, comments=True)[1:]), line


def test_the_demo_runs(workspace, capsys):
    Path("photos/truck/torn.png").write_bytes(b"torn")
    assert main(["demo", "epochs=1"]) == 0 and "changed 0 of 355" in capsys.readouterr().out
    assert main(["demo", "epochs=1", "data.source=photos", "data.skip_corrupt=true", "batch_size=8"]) == 0


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line.lower()).replace(" ", "-") for line in headings]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_flag_is_in_the_manual(name):
    COMMANDS[name].add_arguments(parser := ArgumentParser())
    assert f"`lipshift {name} " in PAGES["docs/reference.md"]
    assert [flag for flag in re.findall(r"--[\w-]+", parser.format_usage()) if flag not in MANUAL] == []
