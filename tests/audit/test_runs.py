"""A run is measured as it measured itself, and never on its training images in silence."""

import json
import shutil
from contextlib import chdir

import numpy as np
import pytest
from tiny_runs import results, tiny

from lipshift_cli import main


def save(path, count):
    images = np.random.default_rng(0).integers(256, size=(count, 8, 8, 1), dtype=np.uint8)
    np.savez(path, image=images, label=np.arange(count) % 2)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The run names its data by a relative path, and the tests start in another folder."""
    home = tmp_path_factory.mktemp("home")
    with chdir(home):
        save("set.npz", 40)
        assert main(tiny("run", "--data", "set.npz", "eps=0.05", "epochs=1", "batch_size=16")) == 0
    return home


def certify(capsys, *arguments):
    capsys.readouterr()
    assert main(["certify", *map(str, arguments), "--json"]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), err


@pytest.mark.parametrize("model", ["run", "run/model"])
def test_the_defaults_give_the_runs_own_results(home, capsys, model):
    found, said = certify(capsys, home / model, home / "set.npz")
    keys = ("eps", "split", "images", "clean", "vra")
    assert [found[key] for key in keys] == [results(home / "run")[key] for key in keys]
    assert "training images" not in said
    assert certify(capsys, home / model, home / "set.npz", "--eps", 0)[0]["eps"] == 0


@pytest.mark.parametrize("split", ["all", "train"])
def test_training_images_are_pointed_out_by_the_command_and_the_report(home, tmp_path, capsys, split):
    file, page = tmp_path / "c.json", tmp_path / "report.html"
    said = certify(capsys, home / "run", home / "set.npz", "--split", split, "--output", file)[1]
    assert main(["report", str(file), "--output", str(page)]) == 0
    assert all("training images, which flatter" in text for text in (said, page.read_text(encoding="utf-8")))
    assert main(["report", str(home / "run"), "--output", str(page)]) == 0
    assert "training images" not in page.read_text(encoding="utf-8")


def test_without_fingerprints_the_runs_records_are_the_only_guide(home, tmp_path, capsys):
    run, data = shutil.copytree(home / "run", tmp_path / "run"), tmp_path / "set.npz"
    (run / "model/seen-images.npz").unlink()
    save(data, 60)
    found, said = certify(capsys, run, data)
    assert found["images"] == 60 and "If these include training images" in said
    (run / "results.json").write_text(json.dumps(results(run) | {"data_path": str(data)}))
    said = certify(capsys, run, data)[1]
    assert "12 images are held out now, and 8 were" in said and "could not be checked" in said
    assert main(["calibrate", str(run), str(data), "--target", "0.1"]) == 2
    (run / "results.json").write_text(json.dumps(results(run) | {"weights_sha256": "0" * 64}))
    assert certify(capsys, run, data)[0]["eps"] == 36 / 255
