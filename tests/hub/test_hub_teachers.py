"""Teachers of transformers, from a Hub repo."""

import json

import pytest
from loopback_hub import Repo
from teachers import save_transformers

from timm_lipshift.errors import InputError
from timm_lipshift.teaching import Teacher


def publish(hub, folder):
    hub.repos["lab/teacher"] = Repo()
    hub.repos["lab/teacher"].commit({path.name: path.read_bytes() for path in folder.iterdir()})
    return "lab/teacher"


def test_a_repo_without_safetensors_is_refused_and_never_asked_to_convert(hub, tmp_path, monkeypatch):
    save_transformers(folder := tmp_path / "teacher")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", lambda *repo, **_: asked.append(repo))
    with pytest.raises(InputError) as refusal:
        Teacher(publish(hub, folder))
    assert not asked and "model.safetensors" in str(refusal.value)


def test_a_repos_processor_config_is_read(hub, tmp_path):
    save_transformers(folder := tmp_path / "teacher", "vit")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"size": 16}}))
    assert Teacher(publish(hub, folder)).size == (16, 16)
