import re
from pathlib import Path

import lightning_noisy
from lightning_noisy.app.recipes._recipes import METHODS, PLAIN

DOCS = Path(__file__).parents[1] / "docs"


def test_the_api_reference_has_exactly_the_public_names():
    pages = "".join(page.read_text(encoding="utf-8") for page in (DOCS / "api").glob("*.md"))
    parts = {path.stem for path in Path(lightning_noisy.__file__).parent.iterdir() if path.stem.isalpha()}
    # The first two export their names through the package, and the next two have no public ones.
    expected = {*lightning_noisy.__all__, *parts} - {"audit", "callbacks", "app", "posterior", "py"}
    assert set(re.findall(r"^::: lightning_noisy\.(\w+)$", pages, re.MULTILINE)) == expected


def test_the_table_of_methods_is_complete():
    table = (DOCS / "methods/index.md").read_text(encoding="utf-8")
    classes = {name for name in lightning_noisy.__all__ if name.endswith(("Callback", "Module", "Classifier"))}
    for name in {*METHODS, *classes} - {*PLAIN, "NoisyClassifier", "ObjectiveCallback", "LabelAuditCallback"}:
        assert f"`{name}`" in table
    for card in (DOCS / "methods").glob("*.md"):
        assert card.stem == "index" or f"]({card.name})" in table
