"""What is exported must be kept for ever, so the manual lists it, and nothing becomes public by accident."""

import ast
import re

from helpers import ROOT

import pipeline

PAGES = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/extending.md").read_text()
NAMES = re.findall(r"`(\w+)`", " ".join(re.findall(r"^- (`.*?`):", PAGES, re.M)))
MODULES = {
    module: set(re.findall(r"`(\w+)`", members))
    for module, members in re.findall(r"^- `(\w+)`: (.*)$", PAGES.partition("## Modules")[2], re.M)
}


def test_the_pages_list_every_export_and_nothing_else():
    assert sorted(NAMES) == pipeline.__all__
    for module, members in MODULES.items():
        assert members <= vars(getattr(pipeline, module)).keys()


def test_stages_use_only_the_listed_members_of_exported_modules():
    unlisted = set()
    for path in (ROOT / "stages").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "pipeline"]
        taken = {alias.name for node in imports for alias in node.names} & MODULES.keys()
        for node in (node for node in nodes if isinstance(node, ast.Attribute)):
            module = getattr(node.value, "id", None)  # a local variable may have the same name
            if module in taken and hasattr(getattr(pipeline, module), node.attr) and node.attr not in MODULES[module]:
                unlisted.add(f"{module}.{node.attr}")
    assert not unlisted, "use another, or list these in docs/extending.md"
