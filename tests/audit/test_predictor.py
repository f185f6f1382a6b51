"""`Predictor`, and radii in words and in a file's own pixels."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model
from PIL import Image

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import Certification, Predictor
from timm_lipshift.audit.figures import allowance_text


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_model(tmp_path / "model")


@pytest.fixture
def paths(model):
    """Blocky pictures of several sizes, one of them grey."""
    Path("new").mkdir()
    for index, size in enumerate([(8, 8), (32, 24), (5, 6), (64, 64), (16, 40), (24, 24)]):
        picture = Image.fromarray(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()).resize(size, 0)
        picture.convert("L" if index == 5 else "RGB").save(f"new/{index}.png")
    return sorted(Path("new").iterdir())


def figures(answer):
    return [answer.label, answer.radius, answer.original_radius, answer.certified, *answer.size]


def test_it_answers_as_certify_does(paths):
    records = list(Certification("model", "new", [0.05]))
    answers = Predictor("model", 0.05)(paths)
    for answer, record in zip(answers, records, strict=True):
        assert figures(answer) == pytest.approx(figures(record), rel=1e-12)
        assert answer.name == CLASSES[record.label] and answer.abstained != answer.certified
    for fast, answer in zip(Predictor("model", exact=False)(paths), answers, strict=True):
        assert fast.name == answer.name and answer.radius - 1e-3 < fast.radius < answer.radius


@pytest.mark.parametrize("index", [1, 5])
def test_every_form_of_an_image_gives_one_answer(paths, index):
    predictor, path = Predictor("model"), paths[index]
    array = np.asarray(Image.open(path))
    tensor = torch.tensor(np.atleast_3d(array)).permute(2, 0, 1)
    forms = [str(path), path.read_bytes(), Image.open(path), array, array / 255, array.astype("u2") * 257]
    forms += [tensor, tensor / 255, tensor.numpy(), tensor.permute(1, 2, 0), np.flip(np.flip(array).copy())]
    expected = pytest.approx(figures(predictor(path)), rel=1e-4)
    for answer in [*map(predictor, forms), *predictor(iter(forms)), *predictor(torch.stack([tensor] * 2))]:
        assert figures(answer) == expected
    assert predictor([]) == [] and len(predictor([path])) == 1


def test_a_pillow_image_is_turned_and_laid_over_white_as_its_file_is():
    pixels, exif = torch.randint(256, (9, 14, 4), dtype=torch.uint8).numpy(), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save("turned.png", exif=exif)
    predictor = Predictor("model")
    assert predictor(Image.open("turned.png")) == predictor("turned.png")
    assert predictor("turned.png").size == (3, 14, 9)


def test_arrays_of_measured_values_are_scaled_as_files_are(model):
    model.value_range = (0.0, 4095.0)
    values = torch.randint(4096, (12, 12)).numpy().astype(np.uint16)
    Image.fromarray(values).save("scan.png")
    predictor = Predictor(model)
    assert predictor(values) == predictor(values.astype(np.int32)) == predictor("scan.png")
    with pytest.warns(UserWarning, match="clipped"):
        predictor(values * 2)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("absent.png", "is not a file"),
        (b"text", "not a readable image"),
        (None, "is a NoneType"),
        (np.zeros((8, 8, 7), np.uint8), r"shape \(8, 8, 7\)"),
        (np.zeros((8, 8, 4), np.uint8), "without alpha"),
        (torch.rand(4, 8, 8), "several images as a list"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.full((8, 8, 3), 200.0), "floats from 200 to 200"),
        (np.ones((8, 8, 3), np.int64), "int64"),
        ([torch.rand(3, 8, 8), torch.randn(3, 8, 8)], "Image 1 holds floats from -"),
        (torch.full((3, 8, 8), math.nan), "nan"),
    ],
)
def test_what_is_no_image_is_named(image, message):
    with pytest.raises(InputError, match=message):
        Predictor("model")(image)


def test_threads_share_it_and_later_training_does_not_reach_it(model, paths):
    predictor = Predictor(model)
    expected = [predictor(path) for path in paths] * 8
    model.train().head.fc.weight.data.neg_()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predictor, paths * 8)) == expected


def test_a_tie_has_no_name_and_abstains(model):
    for tensor in (model.head.fc.weight, model.head.fc.bias):
        tensor.data[:] = tensor.data[0].clone()
    answer = Predictor(model, 0)(torch.rand(3, 8, 8))
    assert (answer.name, answer.radius, answer.abstained, answer.allows) == (None, 0, True, "no change")


@pytest.mark.parametrize(
    ("radius", "size", "words"),
    [
        (36 / 255, (3, 32, 32), "any one pixel by 20 grey levels, or of every pixel by 0.64 grey levels"),
        (2.0, (1, 10, 10), "any 3 pixel(s) from black to white, or of every pixel by 50 grey levels"),
        (2.01, (1, 10, 10), "any 4 pixel(s) from black to white, or of every pixel by 51 grey levels"),
        (3.5, (3, 2, 2), "any change"),
    ],
)
def test_words_never_reach_the_radius(radius, size, words):
    assert allowance_text(radius, size).endswith(words)


def test_words_for_measured_data_are_in_its_values(model):
    model.value_range = (0.0, 20.0)
    answer = Predictor(model)(torch.randint(21, (3, 8, 8), dtype=torch.uint8))
    step = float(answer.allows.removesuffix(" in measured values").rpartition(" ")[2])
    assert 0.9 < step / 20 * math.sqrt(3 * 8 * 8) / answer.original_radius < 1


def test_eps_in_the_files_own_pixels(paths, capsys):
    answers = Predictor("model")(paths)
    eps = sorted(answer.original_radius for answer in answers)[2]
    expected = [answer.original_radius > eps for answer in answers]
    assert expected != [answer.radius > eps for answer in answers]
    assert [answer.certified for answer in Predictor("model", eps, original_pixels=True)(paths)] == expected

    eps *= 1 + 1e-9
    assert (
        main(["certify", "model", "new", "--eps", repr(eps), "--original-pixels", "--output", "c.json"]) == 0
    )
    content = json.loads(Path("c.json").read_text())
    assert [image["certified"] for image in content["results"]] == expected
    assert content["summary"]["certified"] == 0.5 and main(["report", "c.json"]) == 0
    capsys.readouterr()
    assert main(["verify", "c.json"]) == 0 and "own pixels: certified 50.0%" in capsys.readouterr().out
    del content["threat_model"]["eps_in"]
    Path("c.json").write_text(json.dumps(content))
    assert main(["verify", "c.json"]) == 1
