"""MinIO on loopback, and a proxy that adds a delay to each request."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

KEY, SECRET = "throwaway-key", "throwaway-secret"


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[str]:
    """Yields its endpoint. This process and its children get throw-away keys."""
    if not shutil.which("minio"):
        raise SystemExit("this benchmark needs `minio` on the PATH: conda-forge has it as minio-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET, AWS_DEFAULT_REGION="us-east-1")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL=f"http://{address}")
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    settings |= {"MINIO_CALLHOME_ENABLE": "off", "MINIO_SCANNER_SPEED": "slowest", "MINIO_API_ODIRECT": "off"}
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    with subprocess.Popen(
        command, env={**os.environ, **settings}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(300):
                with (
                    contextlib.suppress(OSError),
                    urllib.request.urlopen(f"http://{address}/minio/health/cluster", timeout=2),
                ):
                    break
                time.sleep(0.1)
            yield f"http://{address}"
        finally:
            server.kill()


@contextlib.contextmanager
def delayed(endpoint: str, seconds: float) -> Iterator[str]:
    """Yields an endpoint that holds each request back. Replies pass through the kernel alone (Linux)."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        target = int(endpoint.rpartition(":")[2])
        proxy = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(listener, target, seconds), daemon=True
        )
        proxy.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            proxy.kill()


def _serve(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        client, _ = listener.accept()
        threading.Thread(target=_relay, args=(client, port, seconds), daemon=True).start()


def _relay(client: socket.socket, port: int, seconds: float) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_splice, args=(server, client), daemon=True)
        replies.start()
        with contextlib.suppress(OSError):
            while request := client.recv(1 << 16):
                time.sleep(seconds)
                server.sendall(request)
        with contextlib.suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
        replies.join()


def _splice(source: socket.socket, target: socket.socket) -> None:
    import fcntl

    out, into = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 20)
    with contextlib.suppress(OSError):
        while left := os.splice(source.fileno(), into, 1 << 20):
            while left:
                left -= os.splice(out, target.fileno(), left)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)
