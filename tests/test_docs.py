import re
from pathlib import Path

from timm_lipshift.cli import main
from timm_lipshift.training import TrainConfig, shipped_configs
from timm_lipshift.training.config_files import flatten

ROOT = Path(__file__).parent.parent


def test_the_demo_and_the_python_snippets_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "epochs=1"]) == 0
    names = {}
    for page in [ROOT / "README.md", ROOT / "docs/models.md", ROOT / "docs/certificates.md"]:
        for snippet in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
            exec(snippet, names)
    assert names["cert"].radius.shape == (1,) and (tmp_path / "my-model/config.json").exists()


def test_every_key_and_recipe_is_in_the_manual():
    manual = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("docs/*.md"))
    keys = [key.removeprefix("model.") for key in flatten(TrainConfig().model_dump()) if key != "model.name"]
    assert [name for name in [*keys, *shipped_configs()] if not re.search(f"`{name}[`=]", manual)] == []
