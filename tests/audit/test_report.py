import json
import shutil
from pathlib import Path

import pytest
from photos import CLASSES, make_model, make_photos

from timm_lipshift.audit.figures import share_text
from timm_lipshift.cli import main

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OLD_RUN = Path(__file__).parent.parent / "formats/1/lipshiftv2"


@pytest.fixture(autouse=True)
def certificate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(tmp_path / "photos", make_model(tmp_path / "model"))
    assert main(["certify", "model", "photos", "--output", "<i>.json"]) == 0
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
        assert [chart.locator("polyline").count() for chart in page.locator(".chart").all()] == [2, 2, 2, 1]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [8] * 32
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
        (["<i>.json", "--output", "<i>.json"], "did not write"),
    ],
)
def test_bad_input_is_one_message(capsys, arguments, message):
    assert main(["report", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("is_same", [True, False])
def test_training_curves_are_only_those_of_the_certified_weights(tmp_path, certificate, is_same):
    results = json.loads((OLD_RUN / "results.json").read_text())
    results["weights_sha256"] = certificate["model"]["sha256"] if is_same else "0" * 64
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert main(["report", "<i>.json"]) == 0
    assert ("Training: loss" in (tmp_path / "report.html").read_text(encoding="utf-8")) == is_same
