"""The layout of docs/architecture.md, read from the source."""

import ast
import graphlib
import re
from pathlib import Path

import lightning_noisy

ROOT = Path(lightning_noisy.__file__).parent
LIBRARY = [
    *("_checks", "_files", "_memory", "_spelling", "_tags", "_networks", "augment"),
    *("noise", "theory", "losses", "selection", "estimation", "metrics", "posterior", "audit", "_migrations"),
    *("core", "tasks", "parts", "_lightning", "_loop", "callbacks", "modules", "testing"),
]
APP = [
    f"app.{job}" for job in ("process", "recipes", "formats", "columns", "exports", "models", "datasets", "run", "cli")
]
LAYERS = [*LIBRARY, "app", *APP, "networks", "data", "workflow", "__main__"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(ROOT.rglob("*.py"))
    if path != ROOT / "__init__.py"
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in FILES.items()}


def nodes(module, kind):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, kind)]


def imported_names(module):
    """Dotted, wherever in the file they are imported, and also if only for type checkers."""
    yield from (alias.name for node in nodes(module, ast.Import) for alias in node.names)
    for node in nodes(module, ast.ImportFrom):
        assert not node.level, f"{module} has a relative import"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    """The package's own. A top-level name counts as an import of its home."""
    for name in imported_names(module):
        package, _, rest = name.partition(".")
        if package == "lightning_noisy" and rest not in ("", "__version__"):
            yield rest if rest in FILES else lightning_noisy._HOMES.get(rest) or rest.rpartition(".")[0]


def depth(module):
    return max(index for index, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_a_layer_imports_only_from_those_above_it_so_the_library_never_imports_the_application():
    assert not [
        (module, other) for module in FILES for other in imported_modules(module) if depth(other) > depth(module)
    ]


def test_no_layer_above_the_adapter_imports_lightning():
    users = {module for module in FILES if any(name.split(".")[0] == "lightning" for name in imported_names(module))}
    assert min(map(depth, users)) == depth("_lightning")


def test_no_files_import_each_other_in_a_circle():
    graph = {module: set(imported_modules(module)) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_another_folder_is_imported_through_its_init():
    private = [
        (module, other)
        for module, path in FILES.items()
        for other in imported_modules(module)
        if re.fullmatch(r"_[a-z]\w*", FILES[other].stem) and FILES[other].parent not in path.parents
    ]
    assert not private


def test_objects_seldom_use_each_others_private_names():
    uses = [
        f"{module}: {ast.unparse(node)}"
        for module in FILES
        for node in nodes(module, ast.Attribute)
        if re.match("_[a-z]", node.attr) and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    assert len(uses) <= 80, "\n".join(uses)
