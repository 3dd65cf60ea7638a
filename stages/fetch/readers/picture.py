"""PNG and JPEG, through Pillow. Neither can be decoded in parts."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, PrivateAttr

from pipeline import ArrayInfo, ConfigError, DataError, Entry, Storage
from stages.sources.placement import CHANNEL, Placement
from stages.sources.reader import UNNAMED, Box, Contents, ImageReader, damaged_on

_PNG, _JPEG = b"\x89PNG\r\n", b"\xff\xd8\xff"
_BIT_DEPTH = 24  # its place in a PNG
_ORIENTATION = 0x0112
_NOTED_COLOURS = 8  # enough to show that two palettes differ
_TURNS = {2: (False, (1,)), 3: (False, (0, 1)), 4: (False, (0,)), 5: (True, ()), 6: (True, (1,))}
_TURNS |= {7: (True, (0, 1)), 8: (True, (0,))}
"""For each of EXIF's orientations: whether to swap the axes, and then which to flip."""
_ONE_CHANNEL = {"1": "1", "L": "L", "LA": "L", "P": "P", "I;16": "I;16"}


class Picture(ImageReader):
    """A PNG or JPEG file, turned upright by its EXIF. If any of a variable is in colour, all are read as RGB."""

    mode: Literal["RGB", "RGBA", "L"] | None = None
    """Convert every picture to colour, to colour with alpha, or to grey. By default alpha is left out."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """Resize every picture to this height and width. A mask that `kinds` declares takes its nearest values."""

    _is_mask: bool = PrivateAttr(default=False)

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return head.startswith((_PNG, _JPEG))

    def for_masks(self) -> Self:
        if not (self.mode or self.size):
            return self
        reader = self.model_copy(update={"mode": None})
        reader._is_mask = True
        return reader

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        try:
            from PIL import Image
        except ImportError as error:
            raise ConfigError("PNG and JPEG need Pillow", hint="pip install 'chunkline[images]'") from error
        with storage.open(entry.url, entry.size) as file:
            head = file.read(_BIT_DEPTH + 1)
            is_deep = head.startswith(_PNG) and head[_BIT_DEPTH:] == b"\x10"
            with _decoding(), warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                picture = Image.open(file, formats=("PNG", "JPEG"))
            if is_deep and self.mode:
                raise DataError("it has 16 bits, which `mode` would cut to 8", hint="leave out `mode`", field="format")
            contents = self._contents(file, picture, self.mode or _ONE_CHANNEL.get(picture.mode, "RGB"), is_deep)
            if not (self.mode or is_deep or self._is_mask) and picture.mode in _ONE_CHANNEL:
                in_colour = functools.partial(self._contents, file, picture, "RGB", is_deep)
                contents = replace(contents, colours="palette" if picture.mode == "P" else "grey", in_colour=in_colour)
            yield contents

    def _contents(self, file: IO[bytes], picture: Any, mode: str, is_deep: bool) -> Contents:
        from PIL import Image

        with _decoding():  # a PNG's own method would decode all of it, to look behind its values
            orientation = Image.Image.getexif(picture).get(_ORIENTATION, 1)
        swaps, flips = _TURNS.get(orientation, (False, ()))
        upright = picture.size if swaps else picture.size[::-1]
        height, width = self.size or upright
        header: dict[str, Any] = {"exif": int(orientation)} if orientation in _TURNS else {}
        header |= {"resized_from": dict(zip("yx", upright, strict=True))} if self.size else {}
        if mode == "P" and picture.palette:
            header["palette"] = bytes(picture.palette.getdata()[1][: 3 * _NOTED_COLOURS]).hex(" ", -3).split()
        channels = np.array(list(mode) if mode.startswith("RGB") else [mode])
        dtype = np.dtype(np.uint16 if is_deep else np.uint8)

        @functools.cache
        def decoded() -> NDArray[Any]:
            with _decoding():
                if is_deep:  # Pillow would cut colours to 8 bits
                    import imagecodecs

                    file.seek(0)
                    values = imagecodecs.png_decode(file.read())
                else:
                    through = picture.convert("RGBA") if picture.mode == "P" and mode != "P" else picture
                    values = np.asarray(through.convert(mode) if mode != through.mode else through).astype(dtype)
            values = np.atleast_3d(values)
            values = values[..., : len(channels)] if values.shape[2] > 2 else values[..., [0] * len(channels)]
            values = np.flip(values.swapaxes(0, 1) if swaps else values, flips)
            if values.shape[:2] == (height, width):
                return values
            method = Image.Resampling.NEAREST if self._is_mask or mode in ("1", "P") else Image.Resampling.BILINEAR
            planes = (Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(values, 2, 0))
            return np.stack([np.asarray(plane.resize((width, height), method)) for plane in planes], axis=2)

        def read(name: str, box: Box) -> NDArray[Any]:
            return channels[box] if name == CHANNEL else decoded()[box]

        arrays = {
            UNNAMED: ArrayInfo(("y", "x", CHANNEL), (height, width, len(channels)), dtype, {}),
            CHANNEL: ArrayInfo((CHANNEL,), channels.shape, channels.dtype, {}),
        }
        return Contents(arrays, read, placement=Placement("picture", {"y": height, "x": width}, header=header))


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    from PIL import Image

    try:
        with damaged_on(OSError, SyntaxError, ValueError, RuntimeError):
            yield
    except Image.DecompressionBombError as error:
        hint = "convert it to a tiled TIFF, which is read in parts: gdal_translate -co TILED=YES"
        raise DataError("it is too large to decode in one piece", hint=hint) from error
