import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import timm_lipshift

PACKAGE = Path(timm_lipshift.__file__).parent
ORDER = [
    "errors",
    "utils",
    "bounds",
    "proof",
    "layers",
    "shortcuts",
    "models",
    "networks",
    "data",
    "audit",
    "hub",
    "teaching",
    "training",
    "generate",
    "doctor",
]


@pytest.mark.parametrize("part", ORDER[2:])
def test_imports_point_one_way_so_no_certificate_can_reach_an_estimate(part):
    imported = set()
    for path in (*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")):
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                imported |= {f"{module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    parts = {name.split(".")[1] for name in imported if name.startswith("timm_lipshift.")}
    assert parts and parts <= {*ORDER[: ORDER.index(part) + 1], "__version__"}
