"""Names from files never steer the terminal."""

import io
import shlex
from contextlib import redirect_stdout

import pytest
from PIL import Image
from tiny_runs import tiny

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.utils import terminal
from timm_lipshift.utils.terminal import printable, table

NAME = "a\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"a\x1b]0;title\x07\x9b2J\u202e"


def test_no_command_prints_a_control_from_a_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    data, run = f"data{NAME}", f"run{NAME}"
    for index in range(10):
        folder = tmp_path / data / f"{NAME}{index % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), index).save(folder / f"{NAME}{index}.png")
    (folder / f"{NAME}.png").write_bytes(b"torn")
    for command, status in [
        (tiny(run, "--data", data), 2),
        (tiny(run, "--data", data, "--skip-corrupt", "max_steps=1", "batch_size=4"), 0),
        (["certify", run, data, "--split", "all", "--skip-corrupt", "--output", f"{NAME}.json"], 0),
        (["verify", f"{NAME}.json"], 0),
        (["report", f"{NAME}.json", "--output", f"{NAME}.html"], 0),
        (["certify", run, data, "--split", "all"], 2),
    ]:
        assert main(command) == status
        shown = "".join(capsys.readouterr())
        assert SHOWN in shown and not set(shown) & set("\x1b\x07\x9b\u202e")
    with pytest.raises(SystemExit):
        main(["verify", "a", NAME])
    assert SHOWN in capsys.readouterr().err


def test_errors_and_tables_are_escaped():
    assert str(InputError(f"{NAME}\r\nnext")) == f"{SHOWN}\\r\nnext"
    assert table(["Class"], [[NAME], ["007"]]).split() == ["Class", SHOWN, "007"]


def test_ordinary_names_are_shown_as_they_are_where_the_terminal_can():
    name = "naïve 猫 9.41\u202fAM a\u200cb"
    assert printable(name) == name and printable("a\nb\udce9") == r"a\nb\udce9"
    with redirect_stdout(stream := io.TextIOWrapper(io.BytesIO(), "ascii")):
        assert main(["push"]) == 2
        print("猫", end="", flush=True)
    assert stream.buffer.getvalue() == rb"\u732b"


@pytest.mark.parametrize(
    ("word", "on_windows"),
    [
        (r"C:\runs\photos", r"C:\runs\photos"),
        ("--skip-corrupt", "--skip-corrupt"),
        ("my photos", '"my photos"'),
        ("my photos\\", r'"my photos\\"'),
        ("R&D", '"R&D"'),
        ("it's", '"it\'s"'),
        ("pyarrow>=16", '"pyarrow>=16"'),
        ("--labels=a.csv", '"--labels=a.csv"'),
        ("a.csv:x,y", '"a.csv:x,y"'),
        ('say "a"', '''"say ""a"""'''),
        ("", '""'),
    ],
)
def test_printed_commands_are_quoted_for_the_systems_shell(monkeypatch, word, on_windows):
    assert shlex.split(terminal.command_line(["lipshift", word])) == ["lipshift", word]
    monkeypatch.setattr(terminal, "_IS_WINDOWS", True)
    assert terminal.command_line(["lipshift", word]) == f"lipshift {on_windows}"
