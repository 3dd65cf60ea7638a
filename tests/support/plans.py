"""Seeded random plans for the core, each with the values that it should deliver."""

import gzip
import math
from dataclasses import dataclass

import google_crc32c
import numpy as np
from numcodecs import blosc, zstd

from pipeline.arrays.transfers import Arithmetic, Transfer, core_casts
from pipeline.core import tables
from pipeline.core.tables import Copy, Layout, Run


def _blosc(data, size, rng):
    """Half are lz4 with a shuffle, which the core takes apart by itself."""
    name, shuffle = rng.choice([b"lz4", b"zstd", b"zlib", b"blosclz"]), int(rng.integers(3))
    name, shuffle = (b"lz4", blosc.SHUFFLE) if rng.random() < 0.5 else (name, shuffle)
    block_bytes, item_size = int(rng.choice([0, 200])), int(rng.choice([size, size, size, 3]))
    return blosc.compress(data, name, 5, shuffle, block_bytes, typesize=item_size)


COMPRESS = {
    tables.RAW: lambda data, size, rng: data,
    tables.BLOSC: _blosc,
    tables.ZSTD: lambda data, size, rng: zstd.compress(data),
    tables.DEFLATE: lambda data, size, rng: gzip.compress(data),
}


@dataclass
class Plan:
    stored: bytes
    spans: np.ndarray
    layout: Layout
    transfer: Transfer
    values: np.ndarray
    """What is wanted, before any arithmetic."""
    rows: np.ndarray
    """Each wanted value's row of figures."""

    def run(self, engine, source=None):
        self.transfer.out[...] = np.zeros((), self.transfer.out.dtype)
        targets = (self.transfer.target(self.values.dtype),)
        return engine.decode((self.stored if source is None else source, 0, self.spans, self.layout, targets))


def random_plan(seed, wants_all=False):
    rng = np.random.default_rng(seed)
    axes = int(rng.integers(1, 5))
    chunk, grid, origin = rng.integers(1, 6, axes), rng.integers(1, 3, axes), rng.integers(0, 9, axes)
    chunk[-1] *= rng.choice([1, 1, 700])  # long lines are converted in tiles
    dtype = tables.TYPES[rng.integers(1, 12)]
    array = rng.integers(0 if dtype.kind == "u" else -100, 100, chunk * grid).astype(dtype)
    if dtype.kind == "f":
        array = array * dtype.type(rng.choice([1, 1e-6, 1.37]))
        array[rng.random(array.shape) < 0.05] = rng.choice([np.nan, np.inf, -0.0])
    flags = int(rng.integers(8))
    stored, spans = b"", []
    for number, place in enumerate(np.ndindex(*grid)):
        box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, chunk, strict=True))
        values = array[box].flatten()
        cut = int(rng.integers(values.size))
        for part in filter(None, (range(cut), range(cut, values.size))):
            codec = int(rng.choice([*COMPRESS, tables.ABSENT]))
            if codec == tables.ABSENT:
                values[part], data = 7, b""
            else:
                data = _encoded(values[part], codec, flags, rng)
            spans.append([len(stored), len(data), number, codec, part[0] * dtype.itemsize, len(part) * dtype.itemsize])
            stored += data
        array[box] = values.reshape(chunk)
    layout = Layout(
        tables.table(np.stack([chunk, grid, origin], axis=1).ravel().tolist()), flags, dtype.type(7).tobytes()
    )
    return Plan(stored, rng.permutation(np.array(spans, np.int64)), layout, *_wanted(array, origin, rng, wants_all))


def _encoded(values, codec, flags, rng):
    values = values.byteswap() if flags & tables.SWAPPED else values
    octets = values.view(np.uint8).reshape(len(values), -1)
    data = COMPRESS[codec]((octets.T if flags & tables.SHUFFLED else octets).tobytes(), values.itemsize, rng)
    return data + (google_crc32c.value(data).to_bytes(4, "little") if flags & tables.CHECKSUM else b"")


def _wanted(array, origin, rng, wants_all):
    stretches = [[_stretch(length, rng) for _ in range(rng.integers(1, 3))] for length in array.shape]
    stretches = [[range(length)] for length in array.shape] if wants_all else stretches
    steps = [np.concatenate(along) for along in stretches]
    arithmetic, out_type = None, rng.choice([out for out in tables.TYPES if core_casts(array.dtype, out)])
    figure_shape = [length if rng.random() < 0.4 else 1 for length in array.shape]
    if out_type.kind in "fV" and rng.random() < 0.7:
        work = np.dtype(rng.choice(["f4", "f8"]))
        figures = rng.uniform(0.5, 2, (*figure_shape, 3)).astype(work) if rng.random() < 0.6 else None
        scale, offset = (1.0, 0.0) if rng.random() < 0.5 else rng.uniform(-3, 3, 2)
        arithmetic = Arithmetic(work, (7.0, 3.0)[: rng.integers(3)], float(scale), float(offset), figures)
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    out = np.empty([len(steps[axis]) for axis in order], out_type).transpose(np.argsort(order))
    out = np.flip(out, rng.integers(out.ndim)) if rng.random() < 0.3 else out
    strides = [math.prod(figure_shape[axis + 1 :]) * (length > 1) for axis, length in enumerate(figure_shape)]
    runs = []
    for along, first, stride, figure in zip(stretches, origin.tolist(), out.strides, strides, strict=True):
        places = np.cumsum([0, *map(len, along)]).tolist()
        runs.append(
            [
                Run(first + r.start, len(r), r.step, at * stride, stride, r.start * figure, r.step * figure)
                for r, at in zip(along, places, strict=False)
            ]
        )
    rows = sum(along * stride for along, stride in zip(np.ix_(*steps), strides, strict=True))
    return Transfer(runs, out, arithmetic), array[np.ix_(*steps)], rows


def _stretch(length, rng):
    if rng.random() < 0.4:
        return range(length)
    start = int(rng.integers(length))
    return range(start, int(rng.integers(start, length)) + 1, int(rng.integers(1, 4)))


def random_gathering(seed):
    """A `Copy`, and what it should give from its second sample on."""
    rng = np.random.default_rng(seed)
    pool = rng.integers(0, 99, [*rng.integers(1, 6, rng.integers(1, 5)), rng.choice([1, 3, 600])]).astype("i2")
    lengths, count = pool.shape[: rng.integers(1, pool.ndim + 1)], int(rng.integers(1, 5))
    runs = [rng.integers([0, 1], [n, n + 1], (rng.integers(1, 3), 2)).tolist() for n in lengths]
    origins = [rng.integers(0, n, count + 1) if rng.random() < 0.7 else None for n in lengths]
    shape = [x for n, own in zip(lengths, runs, strict=True) for x in (n, len(own))] + np.concatenate(
        runs
    ).ravel().tolist()
    expected = []
    for sample in range(1, count + 1):
        values = pool
        for axis, (own, origin) in enumerate(zip(runs, origins, strict=True)):
            steps = np.array([at + i for at, n in own for i in range(n)]) + (0 if origin is None else origin[sample])
            values = values.take(steps, axis, mode="wrap")
        expected.append(values)
    return Copy(pool, tables.table(shape), origins, np.zeros((count + 1, *values.shape), pool.dtype)), np.stack(
        expected
    )


def seated(plan, seed):
    """Its target, with the first axis as samples in random seats. Then the homes, and the seats."""
    rng, target = np.random.default_rng(seed), plan.transfer.target(plan.values.dtype)
    out = plan.transfer.out
    assert out.flags.c_contiguous
    homes = [np.zeros((len(out), *out.shape[1:]), out.dtype) for _ in range(3)]
    places = [divmod(int(seat), len(out)) for seat in rng.permutation(3 * len(out))[: len(out)]]
    places = [place if rng.random() < 0.8 else None for place in places]
    seats = np.array([(place[0] << 32) + place[1] if place else -1 for place in places])
    addresses = np.array([home.ctypes.data for home in homes])
    described = len(out), out.nbytes // len(out), out.itemsize, out.dtype
    return target._replace(out=tables.Seats(seats, addresses, *described)), homes, places
