import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_noisy

ROOT = Path(lightning_noisy.__file__).parent
OUR_OWN_METHODS = {"_audit", "_auditing", "_crowd", "_robust_training", "_fine_tuning"}
METHOD_FILES = [
    path
    for folder in ("callbacks", "modules")
    for path in sorted((ROOT / folder).glob("_[a-z]*.py"))
    if path.stem not in OUR_OWN_METHODS
]


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kind)]


def imported_names(path):
    return {alias.name for node in nodes(path, ast.ImportFrom) for alias in node.names}


def loaded_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.parametrize("path", METHOD_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_published_method_shares_only_public_names(path):
    """What no other method imports is the maths of its own paper, which an outsider would write too."""
    shared = set().union(*(imported_names(other) for other in METHOD_FILES if other != path))
    for node in nodes(path, ast.ImportFrom):
        if node.module.startswith("lightning_noisy") and node.module != "lightning_noisy._checks":
            # Within a folder, files import each other by name.
            folder = f"lightning_noisy.{path.parent.name}"
            home = folder if node.module.startswith(folder) else node.module
            public = {*lightning_noisy.__all__, *getattr(importlib.import_module(home), "__all__", ())}
            assert "._" not in home
            assert {alias.name for alias in node.names} & shared <= public
    attributes = nodes(path, ast.Attribute)
    own = {node.name for node in nodes(path, ast.FunctionDef)}
    own |= {node.id for node in nodes(path, ast.Name) if isinstance(node.ctx, ast.Store)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    private = {node.attr for node in attributes if re.match("_[a-z]", node.attr) and ast.unparse(node.value) != "torch"}
    assert private <= own
    inherited = {*dir(lightning_noisy.ObjectiveCallback), *dir(lightning_noisy.NoisyClassifier)}
    assert not {name for name in own & inherited if re.match("_[a-z]", name)}


def test_the_names_that_type_checkers_see_are_those_that_load():
    declared = {alias.name: node.module for node in nodes(ROOT / "__init__.py", ast.ImportFrom) for alias in node.names}
    ours = {name: home for name, home in declared.items() if home.startswith("lightning_noisy")}
    assert sorted(ours) == lightning_noisy.__all__
    assert all(getattr(lightning_noisy, name) is vars(importlib.import_module(ours[name]))[name] for name in ours)


@pytest.mark.slow
def test_nothing_is_loaded_before_it_is_needed():
    assert "torch" not in loaded_by("import lightning_noisy")
    assert "lightning" not in loaded_by("import lightning_noisy.core, lightning_noisy.tasks, lightning_noisy.parts")
    extra = loaded_by("from lightning_noisy import *") - loaded_by("import lightning.pytorch")
    assert not {"pandas", "matplotlib", "sklearn", "jinja2", "PIL", "scipy"} & extra


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/extending.md",
        "docs/audit.md",
        "docs/own-loop.md",
    ],
)
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(encoding="utf-8"), re.S)
    assert blocks
    exec("\n".join(blocks), {"__name__": "example"})
