"""What `torch.save` writes, if it holds only tensors, plain values and containers of them.

The file is a zip of raw storages and a pickle that says how tensors view them. The pickle is parsed
as data: no name in it is imported or called, and torch is not needed.
"""

from __future__ import annotations

import contextlib
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage
from stages.sources import ranges
from stages.sources.ranges import Strided
from stages.sources.reader import UNNAMED, Box, Contents, Reader, damaged
from stages.sources.sizes import check_text

_BFLOAT = "torch.BFloat16Storage"
_STORAGES = {
    f"torch.{name}Storage": code
    for name, code in {
        "BFloat16": "u2", "Bool": "?", "Byte": "u1", "Char": "i1", "ComplexDouble": "c16", "ComplexFloat": "c8",
        "Double": "f8", "Float": "f4", "Half": "f2", "Int": "i4", "Long": "i8", "Short": "i2",
    }.items()
}  # fmt: skip
_TENSOR, _PARAMETER = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"
_MAPPING = "collections.OrderedDict"
_LEGACY = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_LITERALS = {"BINFLOAT", "BININT", "BININT1", "BININT2", "BINUNICODE", "LONG1", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MOST_VALUES = 1_000_000
_RESAVE = "where you trust the file, load it and save a dict of plain tensors with torch.save"


@dataclass(frozen=True)
class _Name:
    text: str


@dataclass(frozen=True)
class _Tensor:
    kind: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Torch(Reader):
    """A tensor, or dicts, lists and tuples of them. Nested names are joined by `/`.

    It reads what `torch.save` has written since version 1.6. The pickle is parsed as data, and never run. Checksums
    are tested as for `npz`.
    """

    samples_first = True

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith(_LEGACY) or (head.startswith(b"PK\x03\x04") and b"/data.pkl" in head[:512])

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        if storage.read(entry.url, 0, len(_LEGACY)) == _LEGACY:
            raise DataError("it has the format of torch before 1.6, which is one long pickle", hint=_RESAVE)
        with ranges.archive(storage, entry) as (zipped, member):
            sizes = {info.filename: info.file_size for info in zipped.infolist()}
            root = next((name[:-9] for name in sizes if name.endswith("/data.pkl")), "")
            if not root:
                raise DataError("it is a zip file, but torch.save did not write it")
            order = ">" if f"{root}/byteorder" in sizes and member(f"{root}/byteorder")(0, 4) == b"big" else "<"
            check_text(entry.size, length := sizes[f"{root}/data.pkl"])
            with zipped.open(f"{root}/data.pkl") as pickled:
                values = dict(_flatten(parse(pickled.read(length))))
            tensors = {name: value for name, value in values.items() if isinstance(value, _Tensor)}
            arrays, places = {}, {}
            for name, tensor in tensors.items():
                dtype = np.dtype(order + _STORAGES[tensor.kind])
                strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
                places[name] = place = Strided(tensor.offset * dtype.itemsize, dtype, strides)
                if place.start + place.span(tensor.shape) > sizes.get(f"{root}/data/{tensor.key}", -1):
                    raise damaged(f"the storage of '{name}' is truncated")
                shown = np.dtype(np.float32) if tensor.kind == _BFLOAT or dtype.char == "e" else dtype
                arrays[name] = ArrayInfo((UNNAMED,) * len(tensor.shape), tensor.shape, shown, {})

            def read(name: str, box: Box) -> NDArray[Any]:
                raw = places[name].read(member(f"{root}/data/{tensors[name].key}"), box)
                if tensors[name].kind == _BFLOAT:  # the upper half of a float32
                    return (raw.astype(np.uint32) << 16).view(np.float32)
                return raw.astype(arrays[name].dtype, copy=False)

            yield Contents(arrays, read, {name: value for name, value in values.items() if name not in tensors})


def parse(pickled: bytes) -> Any:
    """The containers, plain values and tensor descriptions in a pickle. Anything else is refused."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        first = marks.pop() if count is None else len(stack) - count
        if first < 0:
            raise IndexError("the stack is empty")
        items, stack[first:] = stack[first:], []
        return items

    try:
        for opcode, argument, _ in pickletools.genops(pickled):
            match op := opcode.name:
                case _ if op in _LITERALS:
                    stack.append(argument)
                case _ if op in _CONSTANTS:
                    stack.append(_CONSTANTS[op])
                case "EMPTY_DICT" | "EMPTY_LIST":
                    stack.append({} if op == "EMPTY_DICT" else [])
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(pop(int(op[5:]) if op[5:] else None)))
                case "APPEND" | "APPENDS":
                    items = pop(1 if op == "APPEND" else None)
                    stack[-1].extend(items)
                case "SETITEM" | "SETITEMS":
                    items = pop(2 if op == "SETITEM" else None)
                    stack[-1].update(zip(items[::2], items[1::2], strict=True))
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "GLOBAL" | "STACK_GLOBAL":
                    stack.append(_known(".".join(str(argument).split() if argument else pop(2))))
                case "REDUCE":
                    stack.append(_build(*pop(2)))
                case "BUILD":  # a state dict's metadata
                    pop(1)
                case "BINPERSID" | "PROTO" | "FRAME" | "STOP":
                    pass
                case _:
                    raise DataError(f"it holds more than tensors (its pickle uses {op})", hint=_RESAVE)
        return stack.pop()
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise damaged(f"its pickle is damaged: {error!r}") from error


def _known(name: str) -> _Name:
    if name not in (_TENSOR, _PARAMETER, _MAPPING, *_STORAGES):
        raise DataError(f"it holds more than tensors ({name}), and loading that could run any code", hint=_RESAVE)
    return _Name(name)


def _build(function: _Name, arguments: tuple[Any, ...]) -> Any:
    if function.text == _MAPPING:
        return dict(*arguments)
    if function.text == _PARAMETER:
        return arguments[0]
    (_, kind, key, *_), offset, shape, strides, *rest = arguments
    if rest[2:] and rest[2]:
        raise DataError("it holds a lazily conjugated or negated tensor", hint=_RESAVE)
    whole = all(type(number) is int and number >= 0 for number in (offset, *shape, *strides))
    if kind.text not in _STORAGES or len(shape) != len(strides) or not whole:
        raise ValueError("a tensor's layout makes no sense")
    return _Tensor(kind.text, str(key), offset, tuple(shape), tuple(strides))


def _flatten(root: Any) -> Iterator[tuple[str, Any]]:
    pending = [(UNNAMED, root)]
    for _ in range(_MOST_VALUES):  # containers may hold themselves
        if not pending:
            return
        name, value = pending.pop()
        if len(name) > 1000:
            break
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else ((f"item{i}", v) for i, v in enumerate(value))
            if isinstance(value, dict) or any(isinstance(item, _Tensor | dict | list | tuple) for item in value):
                pending += reversed([(f"{name}/{key}".lstrip("/"), item) for key, item in items])
                continue
        yield name, value
    raise DataError("its containers are too many or nest too deeply", hint=_RESAVE)
