"""`pipeline stages --markdown`: a reference page, made from the components' classes."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.cli.describing import described
from pipeline.cli.reply import replying
from pipeline.graph.stage import Stage

_OPENING = """# Reference

Every component that `use` can name, with its fields. `pipeline stages NAME` shows the same in a terminal.
This page is made from the classes: `pipeline stages --markdown > docs/reference.md`.
"""


def print_reference(names: Sequence[str]) -> None:
    with replying(as_json=False, debug=False):
        kinds = described(names)
    order = sorted(kinds, key=lambda kind: (kind is not Stage, kind.entry_points))
    # A repeated heading gets a number in its anchor: `mae` is a loss and a metric.
    seen, index, lines = Counter[str](), ["| Kind | Names |", "|---|---|"], list[str]()

    def link(heading: str) -> str:
        seen[heading] += 1
        return f"[{heading}](#{heading}{f'-{seen[heading] - 1}' if seen[heading] > 1 else ''})"

    for kind in order:
        index.append(f"| {link(kind.entry_points)} | {', '.join(map(link, kinds[kind]))} |")
        lines += [f"## {kind.entry_points.capitalize()}", "", inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0], ""]
        common = _common(kinds[kind], set(kind.model_fields))
        lines += ["Each also takes:", "", *_table(common)] if common else []
        for name, found in kinds[kind].items():
            own = {key: field for key, field in found["fields"].items() if key not in common}
            lines += [f"### `{name}`", "", *([found["doc"], ""] if found["doc"] else []), *_table(own)]
    print("\n".join([_OPENING, *index, "", *lines]).rstrip())


def _common(components: Mapping[str, Any], inherited: set[str]) -> dict[str, Any]:
    """The fields that a kind gives to all its components, and that none of them changes."""
    first, *others = (found["fields"] for found in components.values())
    return {
        key: field
        for key, field in first.items()
        if key.partition(".")[0] in inherited and all(other.get(key) == field for other in others)
    }


def _table(fields: Mapping[str, Any]) -> Iterator[str]:
    if fields:
        yield from ("| Field | Type | Default | Meaning |", "|---|---|---|---|")
        for name, field in fields.items():
            default = f"`{field['default'] or chr(34) * 2}`" if "default" in field else "required"
            cells = [f"`{name}`", field["type"].replace(" | ", " or "), default, field["doc"]]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        yield ""
