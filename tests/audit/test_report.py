import csv
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from photos import CLASSES, make_model, make_photos
from reference import small_model

from lipshift_cli import main
from timm_lipshift.audit.figures import share_text
from timm_lipshift.audit.report.subjects import load_subject
from timm_lipshift.hub import export_model

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OLD_RUN = Path(__file__).parent.parent / "formats/1/lipshiftv2"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    torch.manual_seed(0)
    with chdir(home := tmp_path_factory.mktemp("home")):
        make_photos(home / "photos", make_model("model"))
        assert main(["certify", "model", "photos", "--output", "<i>.json"]) == 0
    return home


@pytest.fixture(autouse=True)
def certificate(home, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path, dirs_exist_ok=True))
    return json.loads((tmp_path / "<i>.json").read_text())


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_in_a_browser(tmp_path, certificate):
    from playwright.sync_api import sync_playwright

    assert main(["report", "<i>.json", str(OLD_RUN)]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(
            viewport={"width": 400, "height": 800}
        )
        requests, messages = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto((tmp_path / "report.html").as_uri())
        first = page.locator("section").first
        assert first.locator(".classes td:first-child").all_inner_texts() == CLASSES
        assert first.locator("h2").inner_text() == "<i>" and page.locator("b").count() == 0
        assert (
            share_text(certificate["summary"]["vra"]) in page.locator("#summary tbody tr").first.inner_text()
        )
        assert [chart.locator("polyline").count() for chart in page.locator(".chart").all()] == [2, 2, 1]
        assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {8}
        assert first.locator("img").count() == 4 + 1 + 8 + 8
        assert sum(map(int, first.locator(".confusion td + td").all_inner_texts())) == 12
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert not messages and [url for url in requests if not url.startswith("data:")] == [page.url]


def test_names_stay_text_and_missing_images_are_said_to_be_missing(tmp_path):
    shutil.move("photos", "moved")
    assert main(["report", "<i>.json"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;&amp;&#34;" in page and "<b>" not in page and "Image not found" in page
    assert main(["report", "<i>.json", "--data", "moved"]) == 0
    assert "Image not found" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_runs_figures_are_those_of_its_results(tmp_path):
    assert main(["report", str(OLD_RUN)]) == 0
    clean = json.loads((OLD_RUN / "results.json").read_text())["clean"]
    assert share_text(clean) in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["photos"], "no finished run"),
        (["model/config.json"], "not a certificate"),
        (["<i>.json", "--output", "mine.html"], "did not write"),
        (["<i>.json", "--output", "mine.csv"], "mine-curve.csv exists"),
        (["<i>.json", "--figure", "mine.pdf"], "did not write"),
        (["<i>.json", "--output", "x.tex"], ".html for the page, or in .csv"),
        (["<i>.json", "--figure", "x.tex"], ".pdf, .svg or .png"),
        (["<i>.json", "--groups", "part"], "groups that it states"),
    ],
)
def test_bad_input_is_one_message(capsys, arguments, message):
    for name in ("mine.html", "mine-curve.csv", "mine.pdf"):
        Path(name).write_text("mine")
    before = set(Path().iterdir())
    assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err
    assert set(Path().iterdir()) == before


def test_the_tables_hold_the_certificates_figures_and_names_stay_text(certificate):
    def read(name):
        with Path(name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    assert main(["report", "<i>.json", "--output", "t.csv"]) == 0
    assert main(["report", "<i>.json", "<i>.json", "--output", "t.csv"]) == 0
    (row, _), summary = read("t.csv"), certificate["summary"]
    found = [float(row[key]) for key in ("clean", "vra", "vra_low", "vra_high", "mean_certified_recall")]
    assert found == [summary["clean"], summary["vra"], *summary["vra_interval"], summary["recall"]["vra"]]
    assert [row["class"] for row in read("t-classes.csv")[:3]] == ['<b>&"', "'=1+1", "naïve 猫"]
    assert sum(int(row["images"]) for row in read("t-confusions.csv")) == 2 * 12
    right = [image["radius"] for image in certificate["results"] if image["label"] == image["true_label"]]
    for row in read("t-curve.csv"):
        assert float(row["vra"]) == sum(radius > float(row["radius"]) for radius in right) / 12


@pytest.mark.parametrize(
    ("name", "opening"), [("f.pdf", b"%PDF"), ("f.svg", b"<?xml"), ("f.png", b"\x89PNG")]
)
def test_a_figure_is_of_its_kind_and_replaces_an_earlier_one(name, opening):
    shutil.copy("<i>.json", "$^_$.json")  # as a formula, this would not parse
    for _ in range(2):
        assert main(["report", "$^_$.json", "--output", "t.csv", "--figure", name]) == 0
    assert Path(name).read_bytes().startswith(opening) and b"/Type3" not in Path(name).read_bytes()


def test_a_figure_names_the_extra_that_it_needs(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert (
        main(["report", "<i>.json", "--figure", "f.pdf"]) == 2 and "`plot` extra" in capsys.readouterr().err
    )


@pytest.mark.parametrize("is_same", [True, False])
def test_training_curves_are_only_those_of_the_certified_weights(tmp_path, certificate, is_same):
    results = json.loads((OLD_RUN / "results.json").read_text())
    results["weights_sha256"] = certificate["model"]["sha256"] if is_same else "0" * 64
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert main(["report", "<i>.json"]) == 0
    assert ("Training: loss" in (tmp_path / "report.html").read_text(encoding="utf-8")) == is_same


def test_the_page_shows_what_a_decision_needs(tmp_path, certificate):
    subject = load_subject(tmp_path / "<i>.json", None)
    (wrong,) = subject.wrong
    assert wrong.name.endswith("/0.png") and subject.confusion()[wrong.true_label, wrong.label] == 1
    assert subject.thresholds()[0] == (0, 12, 12, 11) and not subject.telling_layers
    shown = subject.illustration()
    same, changed, attacked = shown.panels
    assert same.label == changed.label == shown.image.label != attacked.label
    assert changed.distance == shown.image.radius < attacked.distance

    assert main(["calibrate", "model", "photos", "--threshold", "0.25"]) == 0
    assert main(["report", "<i>.json"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "above a radius of 0.25" in page and "Confusion matrix" in page and "layer by layer" not in page
    shutil.rmtree("model")
    assert main(["report", "<i>.json"]) == 0
    assert "No example is drawn" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_many_classes_get_a_list_and_the_papers_family_its_layers(tmp_path):
    export_model(small_model("lipshift", num_classes=40), "many")
    np.savez("set.npz", image=torch.randint(256, (40, 8, 8, 3)).byte().numpy(), label=np.arange(40))
    assert main(["certify", "many", "set.npz", "--output", "many.json"]) == 0
    assert main(["report", "many.json"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Commonest confusions" in page and "layer by layer" in page and "Where the bound is spent" in page
