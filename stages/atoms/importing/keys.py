"""An input whose keys are ticked off as they are used, so that none can be dropped unnoticed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml

from pipeline import ConfigError

T = TypeVar("T")
_NOUNS = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping"}


@dataclass
class Findings:
    """What there is to say of an input, by the dotted path of each key."""

    not_honoured: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """Keys without which the catalog would be of another model."""
    notes: list[str] = field(default_factory=list)


class Keys:
    """One mapping of an input. Keys that start with `_` are comments, and null is the same as no key."""

    def __init__(self, entries: Mapping[str, Any], path: str, findings: Findings) -> None:
        self._left = {str(k): v for k, v in entries.items() if not str(k).startswith("_") and v is not None}
        self._path = path
        self.findings = findings
        self._sections: list[Keys] = []

    def take(self, *names: str) -> Any:
        """The value of a key, which may have several names; or None."""
        given = [name for name in names if name in self._left]
        values = [self._left.pop(name) for name in given]
        for name, value in zip(given[1:], values[1:], strict=True):
            if value != values[0]:
                self.drop(name, f"it is another name for `{given[0]}`, which is followed instead")
        return values[0] if values else None

    def typed(self, default: T, *names: str) -> T:
        """A value of the default's type."""
        value, kind = self.take(*names), type(default)
        if kind in (int, float) and type(value) in (int, float) and (kind is float or float(value).is_integer()):
            value = kind(value)  # type: ignore[call-arg]
        if value is not None and type(value) is not kind:
            self.refuse(names[0], f"it must be {_NOUNS[kind]}, not {json.dumps(value, default=str)}")
        return value if type(value) is kind else default

    def items(self, name: str) -> list[Any]:
        """A list; empty if the key is absent."""
        return self.typed(list[Any](), name)

    def pick(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of some keys that are there, in the input's order."""
        wanted = set(names)
        return {name: self._left.pop(name) for name in list(self._left) if name in wanted}

    def section(self, name: str) -> Keys:
        return self.within(name, self.typed({}, name))

    def within(self, name: str, entries: Mapping[str, Any]) -> Keys:
        self._sections.append(Keys(entries, f"{self._path}{name}.", self.findings))
        return self._sections[-1]

    def expect(self, name: str, usual: Any, reason: str) -> None:
        """A key that has no field here, and needs none as long as it has its usual value."""
        if (value := self.take(name)) is not None and value != usual:
            self.drop(name, reason)

    def drop(self, name: str, reason: str) -> None:
        self.findings.not_honoured[f"{self._path}{name}"] = reason

    def refuse(self, name: str, reason: str) -> None:
        self.findings.refused.setdefault(f"{self._path}{name}", reason)

    def close(self, reason: str = "nothing here stands for it, so it has no effect") -> None:
        """Name all that nobody has taken."""
        for name in self._left:
            self.drop(name, reason)
        self._left = {}
        for section in self._sections:
            section.close(reason)

    def __bool__(self) -> bool:
        return bool(self._left)


class _Loader(yaml.SafeLoader):
    """YAML as JSON would have it: `1e-3` is a number, `No` is nobelium, and a key that comes twice is a mistake."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key.value, str) and key.value != "<<"])
        return super().construct_mapping(node, deep)

    def construct_flag(self, node: Any) -> Any:
        return node.value if node.value == "No" else self.construct_yaml_bool(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_flag)


def read_input(file: Path) -> dict[str, Any]:
    try:
        data = file.read_bytes()
        is_yaml = file.suffix.lower() in (".yaml", ".yml")
        entries = yaml.load(data, _Loader) if is_yaml else json.loads(data, object_pairs_hook=_unique)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}", hint="check the path") from error
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        hint = "correct it; a name that ends in .yaml or .yml is read as YAML, any other as JSON"
        raise ConfigError(f"cannot read {file}: {' '.join(str(error).split())}", hint=hint) from error
    if not isinstance(entries, dict) or not entries.keys() & {"model", "systems"}:
        raise ConfigError(f"{file} is not a DeePMD input: it has neither `model` nor, as version 0 has, `systems`")
    return entries


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and not key.startswith("_"):
            raise ValueError(f"the key '{key}' comes twice in one mapping")
        entries[key] = value
    return entries
