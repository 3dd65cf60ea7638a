"""`pipeline graph`."""

from __future__ import annotations

import html.entities
import json
import re
from collections.abc import Iterator
from typing import Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import CATALOG, DEBUG, SET, Request
from pipeline.cli.terminal import printable

_WIDEST_INDENT = 60
_FORMAT = click.Option(["--format", "form"], type=click.Choice(["text", "dot", "mermaid"]), default="text")
_MARKUP = re.compile(r"[^\w ,.=\[\]-]|(?<![^\W_])_|_(?![^\W_])")
"""What may mean something in HTML, Markdown or Mermaid. An underscore within a word does not."""


@click.command(params=[CATALOG, _FORMAT, SET, DEBUG])
def graph(form: str, **options: Any) -> None:
    """Draw a catalog's stages. No data is read."""
    from pipeline.graph.stage import named_inputs

    with replying(False, options["debug"]):
        catalog = Request(**options).loaded
        names = {id(stage): name for name, stage in catalog.items()}
        uses = {name: stage.definition()[0].__name__ for name, stage in catalog.items()}
        edges = {name: [names[id(source)] for source in named_inputs(stage)] for name, stage in catalog.items()}
    numbers = {name: f"n{i}" for i, name in enumerate(edges)}
    arrows = [(numbers[source], numbers[name]) for name, sources in edges.items() for source in dict.fromkeys(sources)]
    if form == "dot":
        labels = {name: _for_dot(f"{name}\n{uses[name]}") for name in edges}
        lines = [f"{numbers[name]} [label={labels[name]}];" for name in edges] + [f"{a} -> {b};" for a, b in arrows]
        print("digraph {\n  node [shape=box];\n  " + "\n  ".join(lines) + "\n}")
    elif form == "mermaid":
        lines = [f'{numbers[name]}["{_for_mermaid(name)}<br>{_for_mermaid(uses[name])}"]' for name in edges]
        print("flowchart TD\n  " + "\n  ".join(lines + [f"{a} --> {b}" for a, b in arrows]))
    else:
        for root in (name for name, sources in edges.items() if not sources):
            print("\n".join(_tree(root, edges, uses)))


def _for_dot(text: str) -> str:
    """A quoted label. Graphviz reads backslashes as JSON writes them, and also HTML's entities."""
    return json.dumps(printable(text).replace("&", "&amp;"), ensure_ascii=False)


def _for_mermaid(text: str) -> str:
    """Text with entity codes, such as `#lt;`, in place of all markup."""

    def entity(found: re.Match[str]) -> str:
        number = ord(found[0])
        return f"#{html.entities.codepoint2name.get(number, number)};"

    return _MARKUP.sub(entity, printable(text))


def _tree(name: str, edges: dict[str, list[str]], uses: dict[str, str]) -> Iterator[str]:
    """Each stage hangs below its first input, and names its others. Far down a chain, the indent stops growing."""
    children: dict[str, list[str]] = {}
    for child, sources in edges.items():
        if sources:
            children.setdefault(sources[0], []).append(child)
    pending = [(name, "", "")]  # each with what stands before its own line, and before the lines below it
    while pending:
        name, lead, indent = pending.pop()
        others = f"  <- also {', '.join(edges[name][1:])}" if edges[name][1:] else ""
        yield f"{lead}{name} ({uses[name]}){others}"
        below = children.get(name, [])
        for child in reversed(below):
            first, rest = ("`- ", "   ") if child == below[-1] else ("|- ", "|  ")
            stays = len(indent) >= _WIDEST_INDENT and len(below) == 1 and len(children.get(child, ())) == 1
            pending.append((child, indent + first, indent if stays else indent + rest))
