"""Feeds the compiled core damaged chunks, stores and replies, and unsound plans, under AddressSanitizer.

Damage must be reported or pass harmlessly. The sanitizer ends the run at the first access outside the memory given.
"""

import argparse
import contextlib
import importlib.util
import os
import socketserver
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/support")]
EXTREMES = [0, 1, -1, 15, 16, 2**31 - 1, 2**31, 2**32 - 1, 2**48, 2**63 - 1, -(2**63)]


def damaged(data, rng):
    """Headers and tables lie at the ends, so most of the damage goes there."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        near = int(rng.integers(rng.choice([20, 300, len(data) + 1])))
        at = max(len(data) - near, 0) if rng.random() < 0.3 else min(near, len(data))
        kind = rng.integers(8)
        if kind == 0:
            del data[at:]
        elif kind < 4:
            data[at : at + 1] = rng.bytes(1)
        else:
            data[at & ~3 : (at & ~3) + 4] = (EXTREMES[rng.integers(len(EXTREMES))] % 2**32).to_bytes(4, "little")
    return bytes(data)


def unsound(table, rng):
    import numpy as np

    numbers = np.frombuffer(table, np.int64).copy()
    at = rng.integers(len(numbers))
    numbers[at] = EXTREMES[rng.integers(len(EXTREMES))] if rng.random() < 0.5 else numbers[at] + rng.integers(-9, 10)
    return numbers.tobytes()


def fuzz_plan(engine, seed, rng, outcomes):
    import numpy as np
    from plans import random_gathering, random_plan, seated

    plan = random_plan(seed, wants_all=seed % 2)
    target, layout = plan.transfer.target(plan.values.dtype), plan.layout
    sound = plan.stored, 0, plan.spans, layout, (target,)
    for offset, length in plan.spans[:12, :2].tolist():
        stored = (
            plan.stored[:offset] + damaged(plan.stored[offset : offset + length], rng) + plan.stored[offset + length :]
        )
        with contextlib.suppress(OverflowError):
            outcomes["chunks reported" if plan.run(engine, stored) else "chunks decoded"] += 1
    pool, shape, origins, out = random_gathering(seed)[0]
    far = [None if along is None else np.frombuffer(unsound(along, rng), np.int64) for along in origins]
    seats, _homes, _ = seated(plan, seed) if plan.transfer.out.flags.c_contiguous else (target, None, None)
    for call in (
        lambda: engine.decode((*sound[:4], (seats._replace(runs=unsound(seats.runs, rng)),))),
        lambda: engine.decode(sound, (plan.stored, 0, unsound(plan.spans, rng), layout, (target,))),
        lambda: engine.decode((*sound[:3], layout._replace(axes=unsound(layout.axes, rng)), (target,))),
        lambda: engine.decode((*sound[:4], (target._replace(runs=unsound(target.runs, rng)),)), sound),
        lambda: engine.gather(((pool, unsound(shape, rng), far, out),), 0, len(out) + int(rng.integers(-1, 2))),
        lambda: engine.select((b"", 0, unsound(plan.spans, rng), layout, (target,))),
    ) * 4:
        try:
            call()
            outcomes["plans run"] += 1
        except (IndexError, OverflowError):
            outcomes["plans refused"] += 1


@contextlib.contextmanager
def replying():
    """A server on loopback that answers every request with the bytes in its `reply`, and hangs up."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                self.request.recv(65536)
                self.request.sendall(self.server.reply)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fuzz_reply(server, seed, rng, outcomes):
    """Its status, its range, its length and its body may each be wrong, and so may the spans that are sought in it."""
    import numpy as np
    from plans import random_plan

    from pipeline import Storage
    from pipeline.storage import web

    plan = random_plan(seed, wants_all=True)
    body = damaged(plan.stored, rng) if rng.random() < 0.3 else plan.stored
    numbers = np.array([0, len(body) - 1, len(body), len(body)])
    first, last, size, length = np.frombuffer(unsound(numbers, rng), np.int64) if rng.random() < 0.5 else numbers
    named_range = f"Content-Range: bytes {first}-{last}/{size}\r\n" if rng.random() < 0.8 else ""
    status = rng.choice([206, 206, 206, 200, 404])
    server.reply = f"HTTP/1.1 {status} \r\n{named_range}Content-Length: {length}\r\n\r\n".encode() + body
    spans = plan.spans[plan.spans[:, 1] > 0]
    spans = spans[spans[:, 0].argsort()].tobytes()
    spans = unsound(spans, rng) if spans and rng.random() < 0.2 else spans
    url, client = f"http://127.0.0.1:{server.server_address[1]}/", web.Client(Storage())
    whole = client.request(url, 0, rng.choice([None, len(plan.stored)]))
    job = whole, 0, spans, plan.layout, (plan.transfer.target(plan.values.dtype),)
    with contextlib.suppress(IndexError):
        for reply in web.download((job, client.request(url, *[(-9, None), (5, 50)][seed % 2]))):
            outcomes["replies refused" if reply.outcome else "replies taken"] += 1


def sound_stores(folder):
    """Arrays whose chunks are read by blocks, alone and in shards without checksums."""
    import numpy as np
    import zarr

    values = np.random.default_rng(0).normal(size=(2, 3, 90_001)).round(1).astype("float32")
    group, unchecked = zarr.open_group(folder, mode="w"), [zarr.codecs.BytesCodec()]
    for name in ("blosclz", "zstd", "lz4"):  # the shard has the last, and is large enough to bypass the caches
        codec = zarr.codecs.BloscCodec(cname=name, clevel=1, shuffle="shuffle", typesize=4)
        group.create_array(name, data=values[:1], chunks=(1, *values.shape[1:]), compressors=codec)
    inner = [*unchecked, codec]
    sharding = zarr.codecs.ShardingCodec(chunk_shape=(1, *values.shape[1:]), codecs=inner, index_codecs=unchecked)
    group.create_array("shard", data=values, chunks=values.shape, serializer=sharding, compressors=None)
    return {path: path.read_bytes() for path in sorted(Path(folder).glob("*/c/0/0/0"))}


def fuzz_store(folder, files, rng, outcomes):
    from pipeline import DataError, Storage, ZarrGroup

    path = list(files)[rng.integers(len(files))]
    path.write_bytes(damaged(files[path], rng))
    group, name = ZarrGroup(Storage(), folder), path.relative_to(folder).parts[0]
    try:
        group.direct(name).read(group.arrays[name].whole)
        outcomes["stores read"] += 1
    except DataError:
        outcomes["stores refused"] += 1


def fuzz(library, cases, first_seed):
    import numpy as np

    spec = importlib.util.spec_from_file_location("pipeline.core._compiled", library)
    engine = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder, replying() as server:
        files = sound_stores(folder)
        for seed in range(first_seed, first_seed + cases):
            rng = np.random.default_rng(seed)
            fuzz_plan(engine, seed, rng, outcomes)
            fuzz_store(folder, files, rng, outcomes)
            fuzz_reply(server, seed, rng, outcomes)
    print("no crash:", ", ".join(f"{count:,} {name}" for name, count in sorted(outcomes.items())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(4)), help="that of the first case")
    parser.add_argument("--library", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.library:
        fuzz(options.library, options.cases, options.seed)
        return
    from hatch_build import MODULE, compile_core

    print(f"fuzzing with --cases {options.cases} --seed {options.seed}", flush=True)
    runtime = subprocess.check_output([os.environ.get("CC", "cc"), "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0", "no_proxy": "*"}
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, MODULE)
        compile_core(library, ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"])
        arguments = ["--cases", str(options.cases), "--seed", str(options.seed), "--library", str(library)]
        sys.exit(subprocess.run([sys.executable, __file__, *arguments], env=os.environ | settings).returncode)


if __name__ == "__main__":
    main()
