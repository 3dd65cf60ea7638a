"""Prints results as the manual's Markdown tables, so that publishing them is a paste."""

from collections.abc import Iterable, Sequence

Target = tuple[str, str, bool]
"""What is asked, what was measured, and whether that meets it."""


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns hold text, and the others hold figures. Each row is printed as it comes."""
    print(f"\n{_line(heads)}\n{'|---' * labels}{'|--:' * (len(heads) - labels)}|")
    for row in rows:
        print(_line(row), flush=True)
    print()


def print_targets(targets: Iterable[Target]) -> None:
    rows = ([asked, measured, "yes" if met else "NO"] for asked, measured, met in targets)
    print_table(["Target", "Measured", "Met"], rows, labels=3)


def _line(cells: Sequence[str]) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)
