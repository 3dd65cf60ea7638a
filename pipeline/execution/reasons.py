"""Why a stage will run: the difference between its key's ingredients and those of its last run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline import secrets
from pipeline.arrays import serial
from pipeline.cache.cache import Record, pointer_name
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.graph.component import overrides
from pipeline.graph.data import DataStage
from pipeline.units import format_setting, plural

_MOST_NAMED = 10


def ingredients(node: Node) -> Record:
    """What a node's key is made of, in a form that can be compared part by part."""
    inputs = {name: serial.digest(digest) for name, digest in node.input_digests(node.rows_used(), False).items()}
    record = {**secrets.mask(node.unmasked_recipe), "recipe": node.row_recipe, "files": node.files, "inputs": inputs}
    if isinstance(node, DataNode):
        record["rows"] = node.index.size
        record["fit"] = node.fit_fingerprint(exact=False)
        record["sources"] = _source_versions(node)
    return record


def remember(node: Node) -> None:
    """Record the node as the last that ran under its name."""
    last = {"key": node.key, "folder": node.folder if node.settled else None}
    if node.cache.get(_pointer(node)) != last:
        node.cache.create(f"recipes/{node.key}.json", ingredients(node))
        node.cache.put(_pointer(node), last)


def explain(node: Node, forced: Collection[Node]) -> str:
    if node in forced:
        return "forced"
    if isinstance(node, JobNode) and node.lost and node.lost.item:
        return f"its {node.lost.item.name.partition('/')[2]} {node.lost.problem}"
    if isinstance(node, JobNode) and node.lost:
        return node.lost.problem
    last, before = _last_run(node)
    if not before:
        return "not in the cache"
    if last["key"] == node.key:
        renewed = [
            source.name for source in node.inputs.values() if source.salted or source in node.job_inputs.values()
        ]
        if node.settled and last.get("folder") == node.folder:
            return "its result was removed from the cache, or is being repaired"
        return f"'{renewed[0]}' has a new result" if renewed else "forced by an earlier run"
    now = serial.loads(serial.dumps(ingredients(node)))
    changes = list(_changes(node, before, now))
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    hidden = "its rows changed" if before.get("recipe") == now["recipe"] else "a field that holds a secret changed"
    return "; ".join(changes[:3]) + more or hidden


def advise(node: Node) -> str | None:
    """What the stage itself has to say about the change since its last run."""
    if isinstance(node, JobNode) and node.stage.prediction_fields:
        last, before = _last_run(node)
        is_new_code = before and users_code(before) != users_code(node.recipe)
        if is_new_code and since(node, before)[1] and last["folder"] and node.cache.manifest(last["folder"]):
            return f"if the edit changes only how it predicts, keep the model with: pipeline keep CATALOG '{node.name}'"
    if not isinstance(node, DataNode) or not overrides(node.stage, DataStage, "advise"):
        return None
    last, before = _last_run(node)
    if "rows" not in before or last["key"] == node.key:
        return None
    with node.blame():
        return node.stage.advise(node.context, before["rows"])


def since(node: JobNode, before: Record) -> tuple[list[str], bool]:
    """What has changed since some ingredients, and whether that is only code and the job's `prediction_fields`."""

    def training(record: Record) -> Any:
        fields = {name: own for name, own in record["fields"].items() if name not in node.stage.prediction_fields}
        return [record["use"], plain(fields), record["inputs"], record.get("files", {})]

    now = serial.loads(serial.dumps(ingredients(node)))
    return list(_changes(node, before, now)), bool(node.stage.prediction_fields) and training(before) == training(now)


def changed_sources(node: Node) -> Record:
    """The first few source files that are new, changed or gone, as an entry for the stage's JSON."""
    if not isinstance(node, DataNode) or node.data_inputs or not (before := _last_run(node)[1]):
        return {}
    found = _source_changes(before.get("sources", {}), _source_versions(node))
    named = {kind: list(map(node.storage.url_named, names[:_MOST_NAMED])) for kind, names in found.items() if names}
    return {"sources": named} if named else {}


def _source_versions(node: DataNode) -> dict[str, str]:
    versions = node.stage.source_versions(node.context)
    return dict(zip(secrets.mask(list(versions)), versions.values(), strict=True))


def _source_changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, list[str]]:
    return {
        "new": [url for url in new if url not in old],
        "changed": [url for url in new if old.get(url, new[url]) != new[url]],
        "gone": [url for url in old if url not in new],
    }


def _last_run(node: Node) -> tuple[Record, Record]:
    """What last ran under the node's name, and its ingredients; both empty if nothing did."""
    last = node.cache.get(_pointer(node)) or {}
    return last, (last and node.cache.get(f"recipes/{last['key']}.json")) or {}


def _pointer(node: Node) -> str:
    return pointer_name(node.stage._origin.settings.name if node.stage._origin else "", node.name)


def _changes(node: Node, before: Record, now: Record) -> Iterator[str]:
    yield from _component_changes("", before, now)
    for url in _source_changes(before.get("files", {}), now["files"])["changed"]:
        yield f"{url.rpartition('/')[2]} changed"
    sources = _source_changes(before.get("sources", {}), now.get("sources", {}))
    if added := sources["new"]:
        yield plural(len(added), "new source file")
    if changed := sources["changed"]:
        example = changed[0].rpartition("/")[2] + (", ..." if changed[1:] else "")
        yield f"{plural(len(changed), 'changed source file')} ({example})"
    if gone := sources["gone"]:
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


def users_code(part: Any) -> dict[str, str]:
    """The digests of the user's files in a recipe, by file and by what it defines: `net.py:Net`."""
    found = {}
    if _is_component(part):
        found = {f"{file}:{part['use']}": own for file, own in part["code"].items() if file.endswith(".py")}
    for inner in part.values() if isinstance(part, Mapping) else part if isinstance(part, list) else []:
        found |= users_code(inner)
    return found


def plain(item: Any) -> Any:
    """Part of a recipe, as a catalog would spell it."""
    if _is_component(item):
        return {"use": item["use"], **plain(item.get("fields", {}))}
    if isinstance(item, Mapping):
        return {str(key): plain(part) for key, part in item.get("pairs", item.items())}
    return [plain(part) for part in item] if isinstance(item, list) else item


def _show(value: Any) -> str:
    text = "default" if value is ... else format_setting(plain(value))
    return text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}"
