"""Keeping secrets out of whatever is stored or shown.

A secret is the value of a storage option, an environment variable or a field whose name says that it is one,
or the credentials in a URL. Masking only ever changes text; it never decides a key.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
REFERENCE = re.compile(r"\$\{env:([^}]+)\}")
"""What stands for the value of an environment variable."""

_VARIABLE = re.compile(r"SECRET|PASSW(OR)?D|CREDENTIAL|(^|_)TOKEN$|(API|ACCESS|ACCOUNT|PRIVATE)_?KEY", re.IGNORECASE)
_FIELD = re.compile(r"(.*_)?(secret|password|(api|access|secret)_?key)|((api|auth|access)_)?token", re.IGNORECASE)
_OPTION = re.compile(rf"{_VARIABLE.pattern}|^key$|authorization|connection_string", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/?\s]*@")
_QUERY = re.compile(r"(https?://[^?\s'\"]*)\?[^\s'\"]*=[^\s'\"]*")
_SHORTEST = 8  # a shorter value turns up in innocent text

_options: set[str] = set()


def register(options: Mapping[str, Any]) -> None:
    """Note the secrets among some storage options."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            register(value)
        elif isinstance(value, str) and _OPTION.search(name) and len(value) >= _SHORTEST:
            _options.add(value)


def is_secret(variable: str) -> bool:
    """Whether the name of an environment variable says that it holds one."""
    return bool(_VARIABLE.search(variable))


def mask(value: Any, by_value: bool = True) -> Any:
    """Text, or plain data, without its secrets.

    Without `by_value`, text is left as it is where it merely holds a secret's value, as a variable's name may. So is
    every `use`, which names code.
    """
    known = dict.fromkeys(_options, MASK)
    for name, text in os.environ.items():
        if len(text) >= _SHORTEST and is_secret(name) and not os.path.isabs(text):
            known[text] = f"${{env:{name}}}"
    longest_first = sorted(known, key=len, reverse=True)

    def clean(item: Any, name: Any = "") -> Any:
        if isinstance(item, str):
            if isinstance(name, str) and _FIELD.fullmatch(name):
                return known.get(item, MASK)
            if by_value and name != "use":
                for secret in longest_first:
                    item = item.replace(secret, known[secret])
            return _QUERY.sub(r"\1", _USER.sub("", item))
        if isinstance(item, Mapping):
            return {key: clean(part, key) for key, part in item.items()}
        if isinstance(item, list) and name == "pairs":  # a recipe's spelling of a mapping
            return [[pair[0], clean(pair[1], pair[0])] if _is_pair(pair) else clean(pair) for pair in item]
        return [clean(part) for part in item] if isinstance(item, list) else item

    return clean(value)


def restore(value: Any) -> Any:
    """Masked data with the values of the environment variables that it names, as far as they are set."""
    if isinstance(value, str):
        return REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), value)
    if isinstance(value, Mapping):
        return {key: restore(part) for key, part in value.items()}
    return [restore(part) for part in value] if isinstance(value, list) else value


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
