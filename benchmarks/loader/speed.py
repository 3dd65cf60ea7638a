"""Samples a second, against peers that are each tuned first. `python -m benchmarks.loader.speed --help`"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.loader.workloads import WORKLOADS, Stores

ROOT = Path(__file__).resolve().parents[2]
PLACES = ("local", "uncompressed", "minio", "minio+25ms")
PEERS = ("tensorstore", "insitubatch", "zarr", "xbatcher")
# The server shares our cores, so a download's time adds to the rest. Latency need cost nothing.
_REMOTE_PARTS = ("download", "decode", "gather")
LIMIT_PARTS = dict(zip(PLACES, (("decode", "gather"), (), _REMOTE_PARTS, _REMOTE_PARTS), strict=True))
Chunking = tuple[tuple[int, ...], int | None]

# The chunk shape, and the rows of a shard. The first suits a read a sample best.
CHUNKINGS: dict[str, list[Chunking]] = {
    "windows": [((4, 8, 64, 128), None), ((1, 8, 64, 128), None), ((1, 8, 64, 128), 256)],
    "small": [((32, 1, 28, 28), None), ((1, 1, 28, 28), 4096), ((8, 1, 28, 28), 4096)],
    "crops": [((6, 4, 72, 72), None), ((3, 4, 24, 48), 24), ((2, 4, 36, 72), 24)],
}


def candidates(peer: str, workload: str, remote: bool) -> Iterator[tuple[Chunking, dict[str, Any]]]:
    """The chunkings and settings that a peer is tried with."""
    chunkings = CHUNKINGS[workload]
    if peer == "tensorstore":
        methods = {
            "windows": ["stacked"] if remote else ["stacked", "indexed"],
            "small": ["indexed"],
            "crops": ["stacked"],
        }[workload]
        for chunking, method, cache in itertools.product(chunkings, methods, (True, False)):
            yield chunking, {"method": method, "cache": cache, "ahead": 8 if remote else 2}
        for chunking in [] if remote else chunkings:
            yield chunking, {"method": methods[0], "cache": False, "ahead": 2, "mapped": True}
    elif peer == "insitubatch" and workload != "crops":
        settings = [(32, 2)] if remote else list(itertools.product((8, 32), (2, 4)))
        for rows, (inflight, blocks) in itertools.product(
            {"windows": (4, 16), "small": (512, 2048)}[workload], settings
        ):
            yield ((rows, *WORKLOADS[workload].shape[1:]), None), {"inflight": inflight, "blocks": blocks}
    elif peer in ("zarr", "xbatcher"):
        for chunking in chunkings[: 2 if workload == "windows" and not remote else 1]:
            yield chunking, {"workers": 8 if remote and workload != "small" else 2}


@dataclass
class Contender:
    process: subprocess.Popen[str]
    request: dict[str, Any]
    warm: Callable[[], None]

    def rate(self, seconds: float) -> float:
        self.warm()
        print(json.dumps({**self.request, "seconds": seconds}), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


class Contest:
    """One workload in one place."""

    def __init__(self, options: argparse.Namespace, workload: str, place: str, endpoints: dict[str, str]) -> None:
        self.options, self.workload, self.place = options, workload, place
        self.stores, self.codec = (
            Stores(options.data, WORKLOADS[workload]),
            "none" if place == "uncompressed" else "lz4",
        )
        self.endpoints = endpoints
        self.processes = contextlib.ExitStack()

    def run(self) -> dict[str, Any]:
        with self.processes:
            ours = self.stores.ours(self.codec)
            field = {"chunkline": self._contender(self._start("chunkline"), "chunkline", ours, {})}
            for part in (parts := LIMIT_PARTS[self.place]):
                field[part] = self._contender(self._start("limit"), "limit", ours, {"part": part})
            for peer in [peer for peer in self.options.peers if self.codec != "none" or peer == "tensorstore"]:
                field.update(self._tuned(peer))
            rounds = [
                {name: one.rate(self.options.seconds) for name, one in field.items()}
                for _ in range(self.options.rounds)
            ]
        rates = {name: statistics.median(one[name] for one in rounds) for name in field}
        if parts:
            rates["limit"] = 1 / sum(1 / rates.pop(part) for part in parts)
        chosen = {
            name: {**one.request, "url": Path(one.request["url"]).name} for name, one in field.items() if name in PEERS
        }
        return {"workload": self.workload, "place": self.place, "rates": rates, "rounds": rounds, "settings": chosen}

    def _tuned(self, peer: str) -> dict[str, Contender]:
        tried = list(candidates(peer, self.workload, self.place in self.endpoints))
        if not tried:
            return {}
        process = self._start(peer)
        field = [
            self._contender(process, peer, self.stores.peer(self.codec, *chunking), settings)
            for chunking, settings in tried
        ]
        rates = [one.rate(self.options.seconds / 2) for one in field] if field[1:] else [0.0]
        for (chunking, settings), rate in zip(tried, rates, strict=True):
            print(f"  {self.workload}, {self.place}: {peer} {chunking} {settings}: {rate:,.0f}", file=sys.stderr)
        return {peer: field[rates.index(max(rates))]}

    def _start(self, name: str) -> subprocess.Popen[str]:
        python = self.options.insitubatch if name == "insitubatch" else sys.executable
        command = [python, "-W", "ignore", "-m", "benchmarks.loader.worker"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.processes.enter_context(subprocess.Popen(command, cwd=ROOT, **pipes))

    def _contender(self, process: subprocess.Popen[str], name: str, path: Path, settings: dict[str, Any]) -> Contender:
        url, files = str(path), path
        if self.place in self.endpoints and settings.get("part", "download") == "download":
            url = upload(path, self.options.data, self.endpoints["minio"])
            files = self.options.data / "minio/data" / url.removeprefix("s3://")
        request = {"contender": name, "workload": self.workload, "url": url, "endpoint": self.endpoints.get(self.place)}
        return Contender(process, {**request, **settings}, lambda: _warm(files))


def upload(path: Path, root: Path, endpoint: str) -> str:
    import s3fs

    system, url = (
        s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False),
        f"s3://bench/{path.relative_to(root)}",
    )
    if not system.exists(f"{url}/zarr.json"):
        system.makedirs("bench", exist_ok=True)
        files = [file for file in path.rglob("*") if file.is_file() and file != path / "zarr.json"]
        system.put([str(file) for file in files], [f"{url}/{file.relative_to(path)}" for file in files], batch_size=8)
        system.put_file(str(path / "zarr.json"), f"{url}/zarr.json")
    return url


def _warm(folder: Path) -> None:
    """Some machines evict idle page cache, so a store is read through before each timing."""
    scratch = bytearray(1 << 20)
    for path in folder.rglob("*"):
        with contextlib.suppress(IsADirectoryError), open(path, "rb", buffering=0) as file:
            while file.readinto(scratch):
                pass


def table(results: list[dict[str, Any]]) -> str:
    names = ["chunkline", *PEERS]
    lines = [
        f"| Samples/s | {' | '.join(names)} | Against the best | Of the limit |",
        "|---" + "|--:" * (len(names) + 2) + "|",
    ]
    for result in results:
        rates = result["rates"]
        best = max((rates[peer] for peer in PEERS if peer in rates), default=None)
        cells = [f"{rates[name]:,.0f}" if name in rates else "" for name in names]
        cells.append(f"{rates['chunkline'] / best:.1f}x" if best else "")
        cells.append(f"{rates['chunkline'] / rates['limit']:.0%} of {rates['limit']:,.0f}" if "limit" in rates else "")
        lines.append(f"| {result['workload']}, {result['place']} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--places", nargs="+", default=PLACES, choices=PLACES)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of one timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--data", type=Path, help="keep the stores (about 30 GB) here, for the next run")
    parser.add_argument("--insitubatch", default=str(ROOT / ".venv-insitubatch/bin/python"), help="its Python")
    parser.add_argument("--json", type=Path, help="append each result to this file, as a line")
    options, results = parser.parse_args(), []
    with contextlib.ExitStack() as stack:
        options.data = (options.data or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        endpoints = {}
        if any(place.startswith("minio") for place in options.places):
            endpoints["minio"] = stack.enter_context(servers.minio(options.data / "minio"))
            endpoints["minio+25ms"] = stack.enter_context(servers.delayed(endpoints["minio"], 0.025))
        for place, workload in itertools.product(options.places, options.workloads):
            if (place, workload) != ("uncompressed", "small"):
                results.append(Contest(options, workload, place, endpoints).run())
                if options.json:
                    with options.json.open("a") as file:
                        print(json.dumps(results[-1]), file=file)
    print(table(results))


if __name__ == "__main__":
    main()
