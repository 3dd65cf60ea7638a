"""Why a stage will run: the difference between its key's ingredients and those of its last run."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline.arrays import serial
from pipeline.cache.cache import Record
from pipeline.execution.node import DataNode, Node
from pipeline.units import plural


def ingredients(node: Node) -> Record:
    """What a node's key is made of, in a form that can be compared part by part."""
    inputs = {name: serial.digest(digest) for name, digest in node.input_digests(node.rows_used(), False).items()}
    record = {**node.recipe, "inputs": inputs}
    if isinstance(node, DataNode):
        record["rows"] = node.index.size
        record["fit"] = node.fit_fingerprint(exact=False)
        record["sources"] = dict(node.stage.source_versions(node.context))
    return record


def remember(node: Node) -> None:
    """Record the node as the last that ran under its name."""
    if node.cache.get(_pointer(node)) != {"key": node.key}:
        node.cache.create(f"recipes/{node.key}.json", ingredients(node))
        node.cache.put(_pointer(node), {"key": node.key})


def explain(node: Node, forced: Collection[Node]) -> str:
    if node in forced:
        return "forced"
    last = node.cache.get(_pointer(node))
    before = last and node.cache.get(f"recipes/{last['key']}.json")
    if not before:
        return "not in the cache"
    if last["key"] == node.key:
        renewed = [
            source.name for source in node.inputs.values() if source.salted or source in node.job_inputs.values()
        ]
        return f"'{renewed[0]}' has a new result" if renewed else "not in the cache"
    changes = list(_changes(node, before, serial.loads(serial.dumps(ingredients(node)))))
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    return "; ".join(changes[:3]) + more or "its rows changed"


def _pointer(node: Node) -> str:
    catalog = node.stage._origin.settings.name if node.stage._origin else ""
    return f"names/{serial.digest([catalog, node.name])}.json"


def _changes(node: Node, before: Record, now: Record) -> Iterator[str]:
    yield from _component_changes("", before, now)
    old, new = before.get("sources", {}), now.get("sources", {})
    if added := new.keys() - old.keys():
        yield plural(len(added), "new source file")
    if changed := sorted(url for url in new.keys() & old.keys() if new[url] != old[url]):
        example = changed[0].rpartition("/")[2] + (", ..." if changed[1:] else "")
        yield f"{plural(len(changed), 'changed source file')} ({example})"
    if gone := old.keys() - new.keys():
        yield f"{plural(len(gone), 'source file')} gone"
    if now.get("fit") != before.get("fit") and now["fields"] == before["fields"] and now["code"] == before["code"]:
        yield "the rows it is fitted on changed"
    names = [
        node.inputs[field].name for field, digest in now["inputs"].items() if before["inputs"].get(field) != digest
    ]
    yield from (f"input '{name}' changed" for name in dict.fromkeys(names))


def _component_changes(path: str, before: Record, now: Record) -> Iterator[str]:
    if before["use"] != now["use"]:
        yield f"{path}use: {before['use']} -> {now['use']}"
        return
    if files := [
        name for name in {**before["code"], **now["code"]} if before["code"].get(name) != now["code"].get(name)
    ]:
        yield (f"{now['use']} has a new version" if files == ["version"] else f"code changed: {', '.join(files)}")
    old, new = before.get("fields", {}), now.get("fields", {})
    for name in sorted(old.keys() | new.keys()):
        a, b = old.get(name, ...), new.get(name, ...)
        if _is_component(a) and _is_component(b):
            yield from _component_changes(f"{path}{name}.", a, b)
        elif a != b:
            yield f"{path}{name}: {_show(a)} -> {_show(b)}"


def _is_component(value: Any) -> bool:
    return isinstance(value, Mapping) and "use" in value and "code" in value


def _show(value: Any) -> str:
    def plain(item: Any) -> Any:
        if _is_component(item):
            return {"use": item["use"], **plain(item.get("fields", {}))}
        if isinstance(item, Mapping):
            return {str(key): plain(part) for key, part in item.get("pairs", item.items())}
        return [plain(part) for part in item] if isinstance(item, list) else item

    text = "default" if value is ... else json.dumps(plain(value), ensure_ascii=False).replace('"', "")
    return text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}"
