"""NIfTI-1 and NIfTI-2. nibabel reads the header, and the values are read in parts, also through gzip."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pipeline import ArrayInfo, ConfigError, DataError, Entry, Storage
from stages.sources import ranges
from stages.sources.placement import CHANNEL, UNTURNED, Placement, sides_of
from stages.sources.reader import UNNAMED, Box, Contents, ImageReader, damaged

_VERSION_1 = re.compile(rb"(\x5c\x01\x00\x00|\x00\x00\x01\x5c).{340}n[+i]1\x00", re.S)
_VERSION_2 = re.compile(rb".{4}n[+i]2\x00\r\n", re.S)
_HEADER_BYTES = {1: 348, 2: 540}
_UNITS = {1: "meter", 2: "mm", 3: "micron"}
_UNTURNED = np.array(UNTURNED)


class Nifti(ImageReader):
    """A `.nii` or `.nii.gz` volume, with its scaling applied. Any axes after the third become channels."""

    orientation: Annotated[str, Field(pattern="^[RLAPSI]{3}$")] | Literal["stored"] = "RAS"
    """Where x, y and z point. Each volume's axes are swapped and flipped to the nearest that do, never resampled."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return bool(_VERSION_1.match(head) or _VERSION_2.match(head))

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with ranges.unpacked(storage, entry) as (source, has_size):
            header, version = _header(source(0, _HEADER_BYTES[2]))
            stored, dtype = header.get_data_shape(), header.get_data_dtype()
            sides = (*stored, 1, 1)[:3]
            shape = [*sides, int(np.prod(stored[3:]))]
            place = ranges.Strided.packed(max(header.get_data_offset(), _HEADER_BYTES[version] + 4), dtype, shape, True)
            end = place.start + place.span(shape)
            if not has_size(end) and not source(end - 1, end):
                raise damaged(f"it is truncated: its header implies {end:,} bytes")
            turn = self._turn(header, sides)
            dims = (*("xyz"[int(axis)] for axis in turn[:, 0]), CHANNEL)
            flipped = tuple(np.flatnonzero(turn[:, 1] < 0).tolist())

            # The file's fastest axis comes last, so that a box is copied in long runs.
            def read(_: str, box: Box) -> NDArray[Any]:
                own = list(box[::-1])
                for axis in flipped:
                    own[axis] = slice(shape[axis] - own[axis].stop, shape[axis] - own[axis].start)
                backwards = ranges.Strided(place.start, dtype, place.strides[::-1])
                return np.flip(backwards.read(source, tuple(own[::-1])).T, flipped).T

            info = ArrayInfo(dims[::-1], tuple(shape[::-1]), dtype, _scaling(header))
            yield Contents({UNNAMED: info}, read, placement=_placement(header, version, info, turn, sides))

    def _turn(self, header: Any, sides: tuple[int, ...]) -> NDArray[Any]:
        """For each stored axis, the axis that it becomes and whether it is flipped. A single slice stays as it is."""
        from nibabel import orientations

        if self.orientation == "stored" or 1 in sides or not (header["sform_code"] or header["qform_code"]):
            return _UNTURNED
        stored = orientations.io_orientation(header.get_best_affine())
        if np.isnan(stored).any():
            hint = "repair its header, or add `format: {use: nifti, orientation: stored}` on fetch"
            raise DataError("its affine does not say where its axes point", hint=hint)
        try:
            return np.asarray(orientations.ornt_transform(stored, orientations.axcodes2ornt(tuple(self.orientation))))
        except ValueError as error:
            hint = "take one of R and L, one of A and P, and one of S and I"
            raise ConfigError(f"'{self.orientation}' is no orientation", hint=hint, field="format") from error


def _header(head: bytes) -> tuple[Any, int]:
    try:
        import nibabel
    except ImportError as error:
        raise ConfigError("NIfTI needs nibabel", hint="pip install 'chunkline[nifti]'") from error
    if not Nifti.recognises(head, ""):
        raise DataError("it is no NIfTI file", hint="narrow `url`, or leave out `format`")
    version = 1 if _VERSION_1.match(head) else 2
    kind: Any = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
    try:
        header = kind(head[: _HEADER_BYTES[version]])
        header.get_slope_inter()
        is_sound = np.isfinite(header.get_best_affine()).all() and min(header.get_data_shape()) > 0
    except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError, ValueError) as error:
        raise damaged(f"its header is damaged: {error}") from error
    if not is_sound:
        raise damaged("its header has an empty axis, or an affine that is not finite")
    if header["magic"].item().startswith(b"ni"):
        raise DataError("it is the header of a pair of .hdr and .img", hint="save the two as one .nii file")
    if header.get_data_dtype().kind not in "iufc":
        raise DataError("its voxels are colours", hint="save the channels along a fourth axis")
    return header, version


def _scaling(header: Any) -> dict[str, float]:
    slope, offset = header.get_slope_inter()
    is_plain = slope is None or (slope, offset) == (1, 0)
    return {} if is_plain else {"scale_factor": float(slope), "add_offset": float(offset)}


def _placement(header: Any, version: int, info: ArrayInfo, turn: NDArray[Any], sides: tuple[int, ...]) -> Placement:
    from nibabel import orientations

    affine = header.get_best_affine()
    facts = {
        "version": version,
        "shape": list(map(int, header.get_data_shape())),
        "affine": affine.tolist(),
        "zooms": [float(size) for size in header["pixdim"][1:4]],
        "units": _UNITS.get(int(header["xyzt_units"]) % 8, "unknown"),
        "undo": orientations.ornt_transform(_UNTURNED, turn).astype(int).tolist(),
    }
    for name, (form, code) in {"qform": header.get_qform(coded=True), "sform": header.get_sform(coded=True)}.items():
        facts |= {name: None if form is None else form.tolist(), f"{name}_code": int(code)}
    turned = affine @ orientations.inv_ornt_aff(turn, sides)
    return Placement("nifti", sides_of(info.dims, info.shape), turned[:3].tolist(), header=facts)
