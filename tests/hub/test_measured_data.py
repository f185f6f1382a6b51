"""A range that is stated once reaches every command, and a sample decodes only itself."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import timm
import torch
from PIL import Image
from tiny_runs import before_step, tiny

from lipshift_cli import main
from timm_lipshift.audit import Certification, Inputs, write_certificate
from timm_lipshift.data import load_splits, open_samples, stored
from timm_lipshift.errors import InputError
from timm_lipshift.hub.card import render_card
from timm_lipshift.hub.push import stage
from timm_lipshift.models import open_model
from timm_lipshift.training.loop import Trainer

RANGE = (-1000.0, 3000.0)
VALUES = np.random.default_rng(0).integers(-1000, 1000, (24, 8, 8)) + np.arange(24)[:, None, None] % 2 * 2000
UNIT = "stand for the values -1000 to 3000: a radius of 1 is 4000 in those values"


def write(root, images, suffix="tif"):
    for index, values in enumerate(images):
        path = root / "ab"[index % 2] / f"{index:02}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, values) if suffix == "tif" else Image.fromarray(values).save(path)
    return root


def train(output, data, *more):
    return main([*tiny(output), "--data", str(data), "epochs=1", "batch_size=8", *more])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("measured")
    assert (
        train(root / "run", write(root / "scans", VALUES.astype(np.int16)), "data.value_range=[-1e3,3000]")
        == 0
    )
    return root


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "i4", "i8", "f4", "f8"])
def test_files_and_arrays_of_any_type_give_the_same_pixels(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "a.tif", VALUES[0].astype(dtype), compression="lzw")
    np.savez(tmp_path / "a.npz", image=VALUES[:1].astype(dtype))
    for name in "a.tif", "a.npz":
        (sample,) = open_samples(tmp_path / name, value_range=RANGE)
        np.testing.assert_array_equal(sample.pixels.numpy(), (VALUES[:1] + 1000) / 4000, strict=True)


@pytest.mark.parametrize("budget", ["0", "100"])
def test_twelve_bits_in_sixteen_warn_until_their_range_is_stated(tmp_path, monkeypatch, budget):
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", budget)
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))
    root = write(tmp_path / "set", (VALUES + 1000).astype(np.uint16), "png")
    for value_range, brightest, words in (
        (None, 16, ["data.value_range"]),
        ((0, 4095), 249, []),
        ((0, 2000), 255, ["clipped"]),
        (None, 16, ["data.value_range"]),
    ):
        splits = load_splits(root, value_range=value_range)
        said = [word for word in ("data.value_range", "clipped") if word in str(splits.warnings)]
        assert (splits.train.images.max(), said) == (brightest, words)


def test_values_beyond_the_range_are_clipped_with_a_warning(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.int8([[-128, -10, 0, 10, 127]]))
    samples = open_samples(tmp_path, value_range=(-10, 10))
    assert [sample.pixels.tolist() for sample in samples] == [[[[0, 0, 0.5, 1, 1]]]]
    assert (
        "clipped" in samples.warnings[0] and "a.tif holds int8 values from -128 to 127" in samples.warnings[0]
    )


def test_what_is_not_in_the_ranges_units_is_refused(tmp_path):
    Image.new("L", (2, 2), 8).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", np.ones((2, 2, 4), np.uint16))
    for name, message in ("a.png", "With 8 bits"), ("a.tif", "transparency"):
        with pytest.raises(InputError, match=message):
            list(open_samples(tmp_path / name, value_range=RANGE))
    assert next(iter(open_samples(tmp_path / "a.png", value_range=(0, 16)))).pixels.unique() == 0.5


@pytest.mark.parametrize("bad", [(1, 1), (2, 1), (0, np.inf), (0, np.nan), (-1e308, 1e308), (1,), 7, "01"])
def test_a_bad_range_is_refused(bad):
    with pytest.raises(InputError, match="value_range must be two finite numbers"):
        timm.create_model("lipshiftv2_pico", value_range=bad, device="meta")


def test_training_names_the_setting(folder, tmp_path, capsys):
    for more in [], ["--skip-corrupt"], ["data.value_range=[5,1]"]:
        assert train(tmp_path / "run", folder / "scans", *more) == 2
        assert "data.value_range" in capsys.readouterr().err


def test_a_certificate_states_its_unit_and_is_checked_in_it(folder, tmp_path, capsys):
    file, page = tmp_path / "c.json", tmp_path / "report.html"
    certify = ["certify", str(folder / "run"), str(folder / "scans"), "--split", "all", "--output"]
    for command in [*certify, str(file)], ["verify", str(file)], [*certify, str(tmp_path / "c.csv")]:
        assert main(command) == 0 and UNIT in capsys.readouterr().out
    assert (tmp_path / "c.csv").read_text("utf-8").splitlines()[1].split(",")[-3:-1] == ["-1000.0", "3000.0"]
    content = json.loads(file.read_text())
    assert content["threat_model"]["value_range"] == list(RANGE)
    proven = open_model(folder / "run").certify(torch.from_numpy((VALUES[:1] + 1000) / 4000), exact=True)
    assert content["results"][0]["radius"] == pytest.approx(proven.radius.item(), rel=1e-6)

    assert main(["report", str(file), "--output", str(page)]) == 0
    assert UNIT in page.read_text("utf-8") and "data:image/png" in page.read_text("utf-8")
    for claim in [-1000.0, 30000.0], None:
        content["threat_model"]["value_range"] = claim
        file.write_text(json.dumps(content))
        assert main(["verify", str(file)]) == 1 and "value range" in capsys.readouterr().err


def test_an_attack_states_its_unit(folder, tmp_path, capsys):
    options = ["--limit", "1", "--eps", "0", "--skip-certified", "--output", str(tmp_path)]
    assert main(["attack", str(folder / "run"), str(folder / "scans"), *options]) == 0
    assert UNIT in capsys.readouterr().out


def test_a_push_keeps_the_range_and_its_card_uses_it(folder, tmp_path):
    card = render_card(stage(folder / "run", tmp_path), "lab/scans")
    assert open_model(tmp_path).value_range == RANGE and UNIT in card
    snippet = card.partition("```python\n")[2].partition("```")[0]
    exec(snippet.replace('"hf-hub:lab/scans"', repr(f"local-dir:{tmp_path}")), names := {})
    assert names["pixels"].shape == (1, 8, 8) and not names["pixels"].any()


@pytest.mark.parametrize(("more", "kept"), [([], RANGE), (["data.value_range=[0,2000]"], (0, 2000))])
def test_fine_tuning_keeps_the_range_unless_given_another(folder, tmp_path, more, kept):
    command = ["train", "--model", str(folder / "run"), "--data", str(folder / "scans"), "epochs=1"]
    assert main([*command, "--output", str(tmp_path), *more]) == 0
    assert open_model(tmp_path).value_range == kept


def test_a_resumed_run_keeps_its_range(folder, tmp_path, monkeypatch, capsys):
    def interrupt():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(1, interrupt))
        assert train(tmp_path, folder / "scans", "data.value_range=[-1000,3000]") == 130
    assert train(tmp_path, folder / "scans", "--resume", "data.value_range=[0,1]") == 2
    assert "data.value_range was" in capsys.readouterr().err
    assert train(tmp_path, folder / "scans", "--resume") == 0
    assert open_model(tmp_path).value_range == RANGE


def test_a_sample_decodes_no_other_image(folder, monkeypatch):
    decode, decoded = stored.decode, []
    monkeypatch.setattr(stored, "decode", lambda *given: decoded.append(given) or decode(*given))
    names = [item.name for item in Inputs(open_model(folder / "run"), folder / "scans", "all", limit=3)]
    assert len(decoded) == 3 and names == ["a/06.tif", "a/22.tif", "b/17.tif"]


@pytest.mark.parametrize("as_first_release", [False, True])
def test_a_sample_with_skipped_files_verifies(folder, tmp_path, capsys, as_first_release):
    scans, file = shutil.copytree(folder / "scans", tmp_path / "scans"), tmp_path / "c.json"
    for name in (torn := ["a/00.tif", "a/06.tif"]):
        (scans / name).write_bytes(b"torn")
    certification = Certification(folder / "run", scans, split="all", limit=3, skip_corrupt=True)
    if as_first_release:
        certification.inputs.sample_after_skipping(torn)
    write_certificate(certification, file)
    content = json.loads(file.read_text())
    assert (len(content["results"]), content["data"]["skipped"]) == (
        (3, []) if as_first_release else (2, torn[1:])
    )
    if as_first_release:  # it listed every unreadable file
        content["data"]["skipped"] = torn
        file.write_text(json.dumps(content))
    assert main(["verify", str(file)]) == 0
    shutil.copy(folder / "scans/a/06.tif", scans / "a")
    assert main(["verify", str(file)]) == 0 and "not certified: a/06.tif" in capsys.readouterr().out
