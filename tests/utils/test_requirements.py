"""Messages name an install command that works, wherever the package lies."""

from importlib import metadata

import pytest

from timm_lipshift.utils import requirements


@pytest.fixture
def outside_a_checkout(tmp_path, monkeypatch):
    (path := tmp_path / "pyproject.toml").write_text('[project]\nname = "another"')
    monkeypatch.setattr(requirements, "_PROJECT_FILE", path)


def test_a_checkout_reads_its_own_file():
    assert requirements.how_to_install("onnx").endswith(": pip install onnx onnxruntime onnxscript")
    assert {"torch", "timm"} <= {one.name for one in requirements.requirements()}


def test_an_installed_wheel_reads_its_record(outside_a_checkout, monkeypatch):
    record = ["torch>=2.9", "pyarrow>=16; extra == 'dev'", "pyarrow>=16; extra == 'parquet'"]
    monkeypatch.setattr(metadata, "requires", lambda name: record)
    monkeypatch.setattr(requirements, "installed_version", lambda name: "1")
    assert list(map(str, requirements.requirements())) == ["torch>=2.9"]
    assert requirements.how_to_install("parquet").endswith(": pip install 'pyarrow>=16'")


def test_a_bare_copy_names_the_clones_path(outside_a_checkout, monkeypatch):
    monkeypatch.setattr(requirements, "_NAME", "a-name-that-nothing-has")
    assert requirements.how_to_install("heic").endswith(": pip install '.[heic]'")
