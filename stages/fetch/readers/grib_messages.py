"""The fields in a GRIB file, found by walking its sections, so that their values need not be read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from stages.sources.ranges import Bytes
from stages.sources.reader import damaged

TIME_UNITS = {*range(8), *range(10, 16), 254}
"""Those that the code tables define. With any other, ecCodes divides by zero or never returns."""
_ECMWF, _LEAST_LOCAL_LENGTHS = 98, {16: 80, 30: 106, 191: 62}
_END = b"7777"
_DATA_HEAD = 64  # of the data section: where edition 1 keeps its packing
_MOST_PADDING = 4096


@dataclass(frozen=True)
class Field:
    """The byte ranges that make a message of one field. Edition 2 may pack several that share sections."""

    edition: int
    parts: tuple[tuple[int, int], ...]
    """The last is the data section."""

    def message(self, source: Bytes, values: bool = True) -> bytes:
        """Without `values`, the data section is mostly zeros, which leaves every other key as it is."""
        *head, (start, stop) = self.parts
        cut = stop if values else min(stop, start + _DATA_HEAD)
        merged: list[tuple[int, int]] = []
        for first, last in [*head, (start, cut)]:
            merged.append((merged.pop()[0] if merged and merged[-1][1] == first else first, last))
        body = b"".join(source(*part) for part in merged) + bytes(stop - cut) + _END
        return body[:8] + len(body).to_bytes(8, "big") + body[16:] if self.edition == 2 else body


def fields(source: Bytes, size: int) -> Iterator[Field]:
    """Every field. Bytes that belong to no message, other than a little padding, are an error."""
    position = 0
    while position < size:
        window = source(position, min(position + _MOST_PADDING, size))
        skipped = window.find(b"GRIB")
        if skipped < 0 and not window.strip(b"\0 \r\n\x03"):
            position += len(window)
            continue
        if skipped < 0 or _END in window[:skipped]:
            raise damaged(f"it is damaged or truncated: the bytes from {position:,} belong to no GRIB message")
        start = position + skipped
        edition = _number(source, start + 7, 1)
        if edition not in (1, 2):
            raise damaged(f"the message at byte {start:,} has GRIB edition {edition}")
        found, position = (_edition_1 if edition == 1 else _edition_2)(source, start, size)
        if position > size or source(position - 4, position) != _END or not found:
            raise damaged(f"it is truncated or damaged: the message at byte {start:,} does not end where it says")
        yield from found


def _number(source: Bytes, start: int, width: int) -> int:
    return int.from_bytes(source(start, start + width), "big")


def _edition_1(source: Bytes, start: int, size: int) -> tuple[list[Field], int]:
    length, flags = _number(source, start + 4, 3), _number(source, start + 15, 1)
    data = start + 8
    _check_product(source(data, data + 41), start)
    for present in (True, flags & 0x80, flags & 0x40):  # the product, grid and bitmap sections
        data += _number(source, data, 3) if present else 0
    if length & 0x800000 and (remainder := _number(source, data, 3)) < 120:  # ECMWF's lengths beyond 8 MB
        length = (length & 0x7FFFFF) * 120 - remainder + 4
    end = start + max(length, 12)
    return [Field(1, ((start, data), (data, end - 4)))] if data < end - 4 else [], end


def _check_product(section: bytes, start: int) -> None:
    """Refuse the kinds of damage to edition 1's first section that would make ecCodes end the process."""
    if len(section) < 41:  # the message is truncated, which is found next
        return
    length, is_ecmwf = int.from_bytes(section[:3], "big"), _ECMWF in (section[4], section[25])
    if section[17] not in TIME_UNITS:
        raise damaged(f"the message at byte {start:,} has a damaged header: there is no unit of time {section[17]}")
    if length < 28 or (is_ecmwf and 40 < length < _LEAST_LOCAL_LENGTHS.get(section[40], 0)):
        raise damaged(f"the message at byte {start:,} has a damaged header: its first section is too short")


def _edition_2(source: Bytes, start: int, size: int) -> tuple[list[Field], int]:
    end = start + max(_number(source, start + 8, 8), 20)
    sections, found, position = {0: (start, start + 16)}, [], start + 16
    bitmap = None
    while end <= size and position < end - 4:
        length, number = _number(source, position, 4), _number(source, position + 4, 1)
        if length < 5 or not 1 <= number <= 7 or position + length > end - 4:
            return [], end
        sections[number] = (position, position + length)
        if number == 6 and (indicator := _number(source, position + 5, 1)) in (0, 254):
            bitmap = sections[6] = bitmap if indicator == 254 and bitmap else sections[6]  # 254: the one before
        if number == 7:
            found.append(Field(2, tuple(sections[key] for key in sorted(sections))))
        position += length
    return found, end
