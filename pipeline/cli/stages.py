"""`pipeline stages`: the installed components as a list, one by one, or as a reference page."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from pipeline.cli.reply import replying
from pipeline.cli.request import JSON

if TYPE_CHECKING:
    from pipeline.cli.components import Kinds

_OPENING = """# Reference

Every component that `use` can name, with its fields. `pipeline stages NAME` shows the same in a terminal.
This page is made from the classes: `pipeline stages --markdown > docs/reference.md`.
"""


@click.command(params=[click.Argument(["names"], nargs=-1, metavar="[NAME]..."), JSON])
@click.option("--markdown", is_flag=True, help="Print a reference page instead.")
def stages(names: Sequence[str], as_json: bool, markdown: bool) -> None:
    """List the components that `use` can name, or explain their fields."""
    from pipeline.cli.components import described

    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    with replying(as_json, debug=False) as report:
        kinds = described(names)
        report |= {kind.entry_points: components for kind, components in kinds.items()}
    if markdown:
        _print_reference(kinds)
    elif not as_json:
        _print_tables(report, in_full=bool(names))


def _print_tables(groups: Mapping[str, Any], in_full: bool) -> None:
    """Print a table of fields for each component; or, unless `in_full`, a table of components for each group."""
    from pipeline.cli.tables import print_table
    from pipeline.graph.stage import Stage

    for group, components in groups.items():
        summaries = []
        for name, component in components.items():
            fields = component["fields"]
            if in_full:
                print(f"{name} (one of the {group})\n\n{component['doc']}")
                rows = [[key, f["type"], f.get("default", "required"), f["doc"]] for key, f in fields.items()]
                print_table(["field", "type", "default", ""], rows)
            else:
                listed = ", ".join(key for key in fields if key not in Stage.model_fields and "." not in key)
                summaries.append([name, component["doc"].partition("\n")[0], listed])
        print_table([group, "", "fields"], summaries)
    if not in_full:
        print("`pipeline stages NAME` explains a component's fields.")


def _print_reference(kinds: Kinds) -> None:
    seen = Counter[str]()

    def link(heading: str) -> str:
        """A repeated heading gets a number in its anchor: `mae` is a loss and a metric."""
        number = f"-{seen[heading]}" if seen[heading] else ""
        seen[heading] += 1
        return f"[{heading}](#{heading}{number})"

    index = ["| Kind | Names |", "|---|---|"]
    lines = []
    for kind in sorted(kinds, key=lambda kind: (kind.entry_points != "stages", kind.entry_points)):
        index.append(f"| {link(kind.entry_points)} | {', '.join(map(link, kinds[kind]))} |")
        lines += [f"## {kind.entry_points.capitalize()}", "", inspect.cleandoc(kind.__doc__ or "").split("\n\n")[0], ""]
        common = _common(kinds[kind], set(kind.model_fields))
        lines += ["Each also takes:", "", *_table(common)] if common else []
        for name, component in kinds[kind].items():
            fields = {key: field for key, field in component["fields"].items() if key not in common}
            lines += [f"### `{name}`", "", *([component["doc"], ""] if component["doc"] else []), *_table(fields)]
    print("\n".join([_OPENING, *index, "", *lines]).rstrip())


def _common(components: Mapping[str, Any], inherited: set[str]) -> dict[str, Any]:
    """The fields that a kind gives to all its components, and that none of them changes."""
    first, *others = (component["fields"] for component in components.values())
    return {
        key: field
        for key, field in first.items()
        if key.partition(".")[0] in inherited and all(other.get(key) == field for other in others)
    }


def _table(fields: Mapping[str, Any]) -> Iterator[str]:
    if fields:
        yield from ("| Field | Type | Default | Meaning |", "|---|---|---|---|")
        for name, field in fields.items():
            default = "`{}`".format(field["default"] or '""') if "default" in field else "required"
            cells = [f"`{name}`", field["type"].replace(" | ", " or "), default, field["doc"]]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        yield ""
