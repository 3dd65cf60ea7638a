"""What an image's path says: the variable that it holds, the sample that it is of, and labels such as its class."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipeline import ConfigError, DataError, Entry, urls
from stages.sources.files import path_of, stem, variable_of
from stages.sources.reader import SAMPLE

NAME, IMAGE = "name", "image"
_TABLES = (".csv", ".tsv")
_TEXTS = (*_TABLES, ".json", ".txt", ".xml", ".yaml", ".yml")
"""Such files lie beside images, often with the same names."""
_FIELD = re.compile(r"\{([A-Za-z]\w*)\}")


@dataclass(frozen=True)
class Naming:
    variable: str
    sample: str
    labels: Mapping[str, str]


def check(patterns: Mapping[str, str]) -> None:
    for variable, pattern in patterns.items():
        fields, field = _FIELD.findall(pattern), f"patterns.{variable}"
        if NAME not in fields:
            hint = 'write it where the path has the name of the sample, as in "{name}_mask" or "{name}/image"'
            raise ConfigError(f"the pattern '{pattern}' has no {{name}}", hint=hint, field=field)
        if taken := sorted({variable, *fields} & {SAMPLE} | {*fields} & {*patterns}):
            raise ConfigError(f"'{taken[0]}' would name two things", hint="choose another word for one", field=field)


def matching(entries: Sequence[Entry], patterns: Mapping[str, str]) -> list[Entry]:
    """The files that some pattern matches, and CSV tables, which may label them."""
    found = {entry: None if entry.url.endswith(_TEXTS) else naming(entry.url, patterns) for entry in entries}
    variables = {own.variable for own in found.values() if own}
    for variable, pattern in patterns.items():
        if variable not in variables:
            raise DataError(
                f"no file matches '{pattern}'; the first is {urls.redact(entries[0].url)}",
                hint="a pattern is the end of a path, where * and each {field} stand for text without a /",
                field=f"patterns.{variable}",
            )
    return [entry for entry, own in found.items() if own or entry.url.endswith(_TABLES)]


def naming(url: str, patterns: Mapping[str, str]) -> Naming | None:
    """Without patterns, the folder names the variable and the file the sample. Of several, the most exact one wins."""
    folder, _, file = path_of(url).rstrip("/").rpartition("/")
    bare = stem(file).removesuffix(".ome")
    if not patterns:
        variable = variable_of(url, whole_file_is_a_row=True)
        return Naming(IMAGE if variable == SAMPLE else variable, bare, {})
    for variable in sorted(patterns, key=lambda variable: _fixed_characters(patterns[variable]), reverse=True):
        expression = _expression(patterns[variable])
        if match := expression.search(f"{folder}/{bare}") or expression.search(f"{folder}/{file}"):
            return _named_by(match, variable, patterns)
    return None


def _fixed_characters(pattern: str) -> int:
    return len(_FIELD.sub("", pattern).replace("*", ""))


def _named_by(match: re.Match[str], variable: str, patterns: Mapping[str, str]) -> Naming:
    """The fields that all patterns have name the sample, in the order of the first pattern."""
    holders: dict[str, list[str]] = {}
    for holder, pattern in patterns.items():
        for field in dict.fromkeys(_FIELD.findall(pattern)):
            holders.setdefault(field, []).append(holder)
    sample = "/".join(match[field] for field in holders if len(holders[field]) == len(patterns))
    # A label comes from the first pattern that has it, or else two files would give one row's.
    labels = {field: match[field] for field in holders if field != NAME and holders[field][0] == variable}
    return Naming(variable, sample, labels)


@functools.cache
def _expression(pattern: str) -> re.Pattern[str]:
    parts, seen = [], set()
    for number, part in enumerate(_FIELD.split(pattern)):
        if number % 2 == 0:
            parts.append(re.escape(part).replace(r"\*", "[^/]*"))
        else:
            parts.append(f"(?P={part})" if part in seen else f"(?P<{part}>[^/]+)")
            seen.add(part)
    return re.compile(f"(?:^|/){''.join(parts)}$")
