"""Imports point one way: `pipeline` never imports `stages`, and `stages` uses only what `pipeline` exports."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

import pipeline

ROOT = Path(__file__).resolve().parents[1]


def imports(package: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each import in a package: its place, its module, and the names that it takes."""
    for path in sorted((ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            place = f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}"
            if isinstance(node, ast.Import):
                yield from ((place, alias.name, []) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield place, node.module or "", [alias.name for alias in node.names]


def faults() -> Iterator[str]:
    for place, module, _ in imports("pipeline"):
        if module.partition(".")[0] == "stages":
            yield f"{place}: the engine imports {module}"
    exported = {*pipeline.__all__, "lazy_exports", "__version__"}
    for place, module, names in imports("stages"):
        if module.startswith("pipeline.") or (module == "pipeline" and not exported.issuperset(names)):
            yield f"{place}: this is not among the names that `pipeline` exports"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or 0)
