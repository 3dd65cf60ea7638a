"""Why a stage will run: the difference between its key's ingredients and those of its last run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pipeline import secrets
from pipeline.arrays import serial
from pipeline.cache.cache import Record, pointer_name, recipe_name
from pipeline.execution.node import DataNode, JobNode, Node
from pipeline.graph.component import overrides
from pipeline.graph.data import DataStage
from pipeline.graph.recipe import is_recipe, users_code, written, written_fields
from pipeline.graph.stage import settings_of
from pipeline.units import format_setting, plural

_MOST_NAMED = 10


def _ingredients(node: Node) -> Record:
    """What a node's key is made of, in a form that can be compared part by part."""
    inputs = {name: serial.digest(digest) for name, digest in node.input_digests(node.rows_used(), False).items()}
    record = {**secrets.mask(node.unmasked_recipe), "recipe": node.row_recipe, "files": node.files, "inputs": inputs}
    if isinstance(node, DataNode):
        record["rows"] = node.index.size
        record["fit"] = node.fit_fingerprint(exact=False)
        record["sources"] = _source_versions(node)
    as_stored: Record = serial.loads(serial.dumps(record))
    return as_stored


def remember(node: Node) -> None:
    """Record the node as the last that ran under its name."""
    last = {"key": node.key, "folder": node.folder if node.settled else None}
    if node.cache.get(_pointer(node)) != last:
        node.cache.create(recipe_name(node.key), _ingredients(node))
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
    now = _ingredients(node)
    changes = list(_changes(node, before, now))
    if not changes:
        return "its rows changed" if before.get("recipe") == now["recipe"] else "a field that holds a secret changed"
    more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
    return "; ".join(changes[:3]) + more


def advise(node: Node) -> Record:
    """How the change since its last run could cost less, as an entry for the stage's JSON."""
    advice = None
    if isinstance(node, JobNode) and node.stage.prediction_fields and _may_be_kept(node):
        advice = f"if the edit changes only how it predicts, keep the model with: pipeline keep CATALOG '{node.name}'"
    elif isinstance(node, DataNode) and overrides(node.stage, DataStage, "advise"):
        last, before = _last_run(node)
        if "rows" in before and last["key"] != node.key:
            with node.blame():
                advice = node.stage.advise(node.context, before["rows"])
    return {"advice": advice} if advice else {}


def _may_be_kept(node: JobNode) -> bool:
    """Whether the user's code was edited, and `pipeline keep` would accept the job's last model."""
    last, before = _last_run(node)
    if not before or users_code(before) == users_code(node.recipe):
        return False
    return bool(since(node, before)[1] and last["folder"] and node.cache.manifest(last["folder"]))


def since(node: JobNode, before: Record) -> tuple[list[str], bool]:
    """What has changed since some ingredients, and whether that is only code and the job's `prediction_fields`."""

    def training(record: Record) -> Any:
        fields = {name: own for name, own in written_fields(record).items() if name not in node.stage.prediction_fields}
        return [record["use"], fields, record["inputs"], record.get("files", {})]

    now = _ingredients(node)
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
    last = node.cache.get(_pointer(node))
    if not last:
        return {}, {}
    return last, node.cache.get(recipe_name(last["key"])) or {}


def _pointer(node: Node) -> str:
    return pointer_name(settings_of(node.stage).name, node.name)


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
    old_code, new_code = before["code"], now["code"]
    if files := [name for name in {**old_code, **new_code} if old_code.get(name) != new_code.get(name)]:
        yield (f"{now['use']} has a new version" if files == ["version"] else f"code changed: {', '.join(files)}")
    old, new = before.get("fields", {}), now.get("fields", {})
    for name in sorted(old.keys() | new.keys()):
        a, b = old.get(name, ...), new.get(name, ...)
        if is_recipe(a) and is_recipe(b):
            yield from _component_changes(f"{path}{name}.", a, b)
        elif a != b:
            yield f"{path}{name}: {_show(a)} -> {_show(b)}"


def _show(value: Any) -> str:
    text = "default" if value is ... else format_setting(written(value))
    return text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}"
