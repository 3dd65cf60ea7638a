"""A JSON schema of catalogs, for editors.

pydantic's own would describe the Python objects. A catalog differs: inputs are names, a name alone is a component,
one value is a list of one, a scalar is read by its field's type, and `${...}` may stand anywhere.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any, Literal

from pydantic import BaseModel, BeforeValidator

from pipeline.catalog.catalog import Sections
from pipeline.catalog.convert import members, schema_for
from pipeline.cli.components import field_docs, fields_of, installed
from pipeline.graph.component import Component
from pipeline.graph.stage import Stage
from pipeline.models.parts import Optimizer, Scheduler

Json = dict[str, Any]

_TEMPLATE = {"type": "string", "pattern": r"\$\{"}
_OWN = {"type": "string", "pattern": r":|\$\{", "description": "file.py:Name or package.module:Name"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_NUMERAL = {"type": "string", "pattern": r"^[-+]?[0-9._]+([eE][-+]?[0-9]+)?$"}  # YAML 1.1 takes 1e-3 for text
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def catalog_schema() -> Json:
    root = _object(Sections)
    root["properties"] |= {
        "vars": {"type": ["object", "null"], "description": "Values for ${name}."},
        "stages": {"type": "object", "minProperties": 1, "additionalProperties": {"$ref": "#/definitions/stages"}},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A chunkline catalog",
        **root,
        "required": ["stages"],
        "patternProperties": {"^x-": {}},
        "definitions": {kind.entry_points: _kind(kind, targets) for kind, targets in installed().items()},
    }


def _kind(kind: type[Component], targets: Mapping[str, Any]) -> Json:
    docs = {name: inspect.cleandoc(target.__doc__ or "") for name, target in targets.items()}
    use = {"anyOf": [*({"const": name, "description": doc} for name, doc in docs.items()), _OWN]}
    if kind in (Optimizer, Scheduler):
        use["anyOf"].append({"type": "string", "description": "One of torch's, by name."})
    cases = []
    for name, target in targets.items():
        model = schema_for(kind, target)
        case = _object(model)
        case["properties"]["use"] = {"description": docs[name]}
        if kind is Stage:
            case["properties"]["sweep"] = {"type": "object", "description": "Lists of values, by field."}
            required = [field for field, info in model.model_fields.items() if info.is_required()]
            case["anyOf"] = [{"required": required}, {"required": ["sweep"]}]  # a sweep may supply a field
        cases.append({"if": {"properties": {"use": {"const": name}}, "required": ["use"]}, "then": case})
    entry = {"type": "object", "required": ["use"], "properties": {"use": use}, "allOf": cases or [{}]}
    return entry if kind is Stage else {"if": {"type": "string"}, "then": use, "else": entry}


def _object(model: type[BaseModel]) -> Json:
    properties = {}
    for name, info in fields_of(model).items():
        bounds = {
            key: getattr(mark, word) for mark in info.metadata for word, key in _BOUNDS.items() if hasattr(mark, word)
        }
        converts = any(isinstance(mark, BeforeValidator) for mark in info.metadata)
        properties[name] = {} if converts else {**_value(info.annotation), **bounds}
        if isinstance(info.default, Component) and not converts:  # without `use`, these are the default's fields
            properties[name]["anyOf"].append(_object(type(info.default)))
        if doc := field_docs(model).get(name):
            properties[name]["description"] = doc
        if isinstance(info.default, str | int | float):
            properties[name]["default"] = info.default
    closed = model.model_config.get("extra") == "forbid"
    return {"type": "object", "properties": properties, "additionalProperties": not closed}


def _value(annotation: Any) -> Json:
    return {"anyOf": [*(form for member in members(annotation) for form in _forms(*member)), _TEMPLATE]}


def _forms(kind: Any, arguments: tuple[Any, ...]) -> list[Json]:
    simple: dict[Any, list[Json]] = {
        type(None): [{"type": "null"}],
        bool: [{"type": "boolean"}],
        int: [{"type": "integer"}, _NUMERAL],
        float: [{"type": "number"}, _NUMERAL],
        str: [_SCALAR],
    }
    if kind is Literal:
        return [{"enum": list(arguments)}]
    if kind in simple or not isinstance(kind, type):
        return simple.get(kind, [{}])
    if issubclass(kind, Component):
        return [_SCALAR if issubclass(kind, Stage) else {"$ref": f"#/definitions/{kind.entry_points}"}]
    if issubclass(kind, BaseModel):
        validators = kind.__pydantic_decorators__.model_validators.values()
        has_short_form = any(validator.info.mode != "after" for validator in validators)
        return [_object(kind), *([{"not": {"type": "object"}}] if has_short_form else [])]
    if issubclass(kind, Mapping):
        return [{"type": "object", "additionalProperties": _value(arguments[-1]) if arguments else {}}]
    if issubclass(kind, Collection) and arguments:
        item = {"anyOf": [_value(argument) for argument in arguments if argument is not ...]}
        return [{"type": "array", "items": item}, item]
    return [{}]
