"""The whole pipeline through a proxy that throttles, resets or cuts short 5% of the requests to MinIO."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import random
import socket
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stress.case import Case, require, status
from stress.variants import Variant, upload_source

SHARE = 0.05
FAULTS = ("throttled", "reset before", "reset after", "cut short")
_SLOW_DOWN = b"<?xml version='1.0'?><Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class _Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.random, self.counts = port, random.Random(seed), Counter[str]()

    def handle_error(self, *_: object) -> None:
        """Clients hang up on it, as they should."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Proxy

    def relay(self) -> None:
        body, rng = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server.random
        fault = rng.choice(FAULTS) if rng.random() < SHARE else "passed"
        self.server.counts[fault] += 1
        if fault == "throttled":
            return self._reply(503, [("Content-Length", str(len(_SLOW_DOWN)))], _SLOW_DOWN)
        if fault == "reset before":
            return self._reset()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=60)) as upstream:
            upstream.request(
                self.command, self.path, body or None, {k: v for k, v in self.headers.items() if k != "Expect"}
            )
            response = upstream.getresponse()
            data = response.read()
        if fault == "reset after" or (fault == "cut short" and not data):  # the request has had its effect
            return self._reset()
        headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
        headers += [("Content-Length", str(len(data)))] if response.chunked else []
        self.close_connection |= fault == "cut short"
        return self._reply(response.status, headers, data[: rng.randrange(len(data))] if fault == "cut short" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _reply(self, code: int, headers: list[tuple[str, str]], data: bytes) -> None:
        self.send_response_only(code)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


@contextlib.contextmanager
def _proxy(endpoint: str, seed: int) -> Iterator[_Proxy]:
    with _Proxy(int(endpoint.rpartition(":")[2]), seed) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


def main(case: Case, endpoint: str, runs: int, seed: int) -> str:
    source, log = upload_source(case), case.folder / "faults.log"
    variants = [Variant(case, source, in_place, ranks) for ranks in (1, 2) for in_place in (False, True)]
    chosen = list(itertools.islice(itertools.cycle(variants), runs))
    with _proxy(endpoint, seed) as proxy:
        for variant in chosen:
            cache = case.new_cache(on_s3=True)
            process = variant.start(cache, log, f"http://127.0.0.1:{proxy.server_port}")
            require(status(process) == 0, f"{variant}: a run outlasts passing faults:\n{log.read_text()}")
            variant.check(cache)
            stores = 0 if variant.in_place else 2
            require(case.check_stores(cache) == stores, f"{variant}: the cache holds {stores} stores")
    kinds = ", ".join(f"{count} {name}" for name, count in Counter(map(str, chosen)).items())
    faults = ", ".join(f"{proxy.counts[fault]} {fault}" for fault in FAULTS)
    return f"{runs} runs finished at the first try ({kinds}); of {proxy.counts.total():,} requests, {faults}"
