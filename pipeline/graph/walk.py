"""Walking a graph without recursion, so that a chain of stages may be longer than Python's stack."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def inputs_first(
    last: Item, inputs_of: Callable[[Item], Iterable[Item]], key: Callable[[Item], Hashable] = id
) -> Iterator[Item]:
    """`last` and all that it rests on, each once and after its inputs, in the order in which a recursion would end."""
    seen = {key(last): last}  # the items are kept, or their ids could be used again
    path = [(last, iter(inputs_of(last)))]
    while path:
        item, inputs = path[-1]
        source = next((source for source in inputs if key(source) not in seen), None)
        if source is None:
            path.pop()
            yield item
        else:
            seen[key(source)] = source
            path.append((source, iter(inputs_of(source))))
