"""Imports point one way. docs/architecture.md explains the layers.

1. A part of `pipeline` imports only the layers below its own, and never `stages`.
2. No modules import each other in a circle. Imports inside functions count, and so do those for annotations alone.
3. `stages` uses only the names that `pipeline` exports, and no field imports another.
"""

import ast
import graphlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pipeline

ROOT = Path(__file__).resolve().parents[1]
LAYERS = [  # from the top
    {"__main__"},
    {"cli"},
    {"report"},
    {"hooks", "inference"},
    {"training"},
    {"models"},
    {"loader"},
    {"execution"},
    {"cache", "catalog", "pictures", "ranks"},
    {"graph"},
    {"usercode"},
    {"zarr"},
    {"arrays"},
    {"conventions"},
    {"storage"},
    {"core"},
    {"batch_sizes"},
    {"limits"},
    {"devices", "events", "units"},
    {"errors"},
    {"exports", "secrets"},
]
FIELDS = {"atoms", "pde", "vision", "weather"}


@dataclass(frozen=True)
class Import:
    place: str
    importer: str
    module: str
    name: str | None
    """What is taken from the module, unless that is all of it."""


def imports(package: str) -> Iterator[Import]:
    for path in sorted((ROOT / package).rglob("*.py")):
        file, tree = path.relative_to(ROOT), ast.parse(path.read_bytes())
        importer = ".".join(file.with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(tree):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            for alias in node.names:
                module, name = (alias.name, None) if isinstance(node, ast.Import) else (node.module or "", alias.name)
                if name and is_module(f"{module}.{name}"):
                    module, name = f"{module}.{name}", None
                yield Import(f"{file}:{node.lineno}", importer, module, name)


def is_module(dotted: str) -> bool:
    # By name, since a Mac's disk would take `Catalog` for the folder `catalog`.
    stem = ROOT.joinpath(*dotted.split("."))
    return stem.parent.is_dir() and any(path.stem == stem.name for path in stem.parent.iterdir())


def part(module: str) -> str:
    """`graph` for `pipeline.graph.stage`."""
    return [*module.split("."), ""][1]


def engine_faults() -> Iterator[str]:
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for found in imports("pipeline"):
        package, own, other = found.module.partition(".")[0], part(found.importer), part(found.module)
        if package == "stages":
            yield f"{found.place}: the engine imports {found.module}"
        if package != "pipeline" or not own or found.name == "__version__":
            continue
        if not other:
            yield f"{found.place}: inside the engine, import a name from the module that defines it"
        elif missing := {own, other} - depth.keys():
            yield f"{found.place}: give pipeline.{missing.pop()} a place in LAYERS"
        elif own != other and depth[other] <= depth[own]:
            yield f"{found.place}: {own} imports {other}, which is not in a layer below it"


def circles() -> Iterator[str]:
    needs: dict[str, set[str]] = {}
    for found in (*imports("pipeline"), *imports("stages")):
        if found.module not in ("pipeline", "stages"):  # these two only list names, and import none until asked
            needs.setdefault(found.importer, set()).add(found.module)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        yield f"these import each other in a circle: {' -> '.join(reversed(error.args[1]))}"


def library_faults() -> Iterator[str]:
    for found in imports("stages"):
        package, own, other = found.module.partition(".")[0], part(found.importer), part(found.module)
        taken = ".".join(filter(None, [found.module, found.name]))
        if package == "pipeline" and taken.removeprefix("pipeline.") not in (*pipeline.__all__, "__version__", package):
            yield f"{found.place}: {taken} is not among the names that `pipeline` exports"
        if package == "stages" and other in FIELDS - {own}:
            yield f"{found.place}: only the field {other} itself may import {found.module}"


if __name__ == "__main__":
    sys.exit("\n".join([*engine_faults(), *library_faults(), *circles()]) or 0)
