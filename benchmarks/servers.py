"""Object stores on loopback: MinIO, and nginx, which serves files at a small part of MinIO's cost."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

KEY, SECRET = "throwaway-key", "throwaway-secret"
BUCKET = "bench"

_ECHO_MODULE = "/usr/lib/nginx/modules/ngx_http_echo_module.so"
_NGINX = """
load_module {echo_module};
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    default_type application/octet-stream;
    sendfile on;
    tcp_nopush on;
    keepalive_requests 100000000;
    keepalive_timeout 600;
    server {{
        listen {address} backlog=4096;
        auth_request {before_each};
        location = /delay {{ internal; echo_sleep {delay}; echo; }}
        location ~ ^/{bucket}/?$ {{ proxy_pass {minio}; proxy_set_header Host $http_host; }}
        location ~ ^/{bucket}(/.+)$ {{ root "{folder}"; try_files $1 =404; }}
        location / {{ return 404; }}
    }}
}}
"""


@contextlib.contextmanager
def minio(folder: Path, address: str | None = None) -> Iterator[str]:
    """Yields its endpoint. This process and its children get throw-away keys."""
    if not shutil.which("minio"):
        raise SystemExit("this benchmark needs `minio` on the PATH: conda-forge has it as minio-server")
    address = address or _free_address()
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
def nginx(folder: Path, minio: str, delay: float = 0.0) -> Iterator[str]:
    """Yields an endpoint whose `BUCKET` is this folder, to read. It holds each request back for `delay` seconds.

    It checks no signatures, and passes listings on to MinIO, which must hold the same objects.
    """
    program = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    if not program or not os.path.exists(_ECHO_MODULE):
        raise SystemExit("this benchmark needs Debian's nginx: apt-get install nginx libnginx-mod-http-echo")
    address = _free_address()
    settings = {"echo_module": _ECHO_MODULE, "address": address, "bucket": BUCKET, "folder": folder, "minio": minio}
    with tempfile.TemporaryDirectory() as home:
        config = Path(home, "nginx.conf")
        config.write_text(_NGINX.format(**settings, delay=delay, before_each="/delay" if delay else "off"))
        with subprocess.Popen([program, "-p", home, "-c", config, "-e", "stderr"]) as server:
            try:
                for _ in range(100):
                    if server.poll() is not None or Path(home, "nginx.pid").exists():  # written once it listens
                        break
                    time.sleep(0.05)
                if server.poll() is not None:
                    raise SystemExit("nginx did not start")
                yield f"http://{address}"
            finally:
                server.kill()


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"
