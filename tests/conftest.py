"""The environment of every test, the S3 server that some of them talk to, and which of them are slow."""

import contextlib
import gc
import importlib
import inspect
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
import uuid

import pytest
from forked_ranks import Forker
from helpers import Bucket, free_port

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="throwaway-key",
    AWS_SECRET_ACCESS_KEY="throwaway-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    # A test that forgets its endpoint meets a closed port on this machine, never AWS.
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    MINIO_UPDATE="off",
    MINIO_BROWSER="off",
    MINIO_CALLHOME_ENABLE="off",
    OMP_NUM_THREADS="1",
)

# Libraries make millions of objects that never die. Looking for cycles among them would take a tenth of the time.
gc.set_threshold(50_000)

SLOW_NAMES = {"s3_endpoint", "s3", "client", "start", "three", "command", "COMMAND", "subprocess", "shared"}
"""A test is slow if it names one of these as a fixture, a parameter's value or a global: it starts a server or a
process, or reads the development data."""


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on a real GPU")


def pytest_configure(config):
    if not config.getoption("gpu"):  # the other tests expect a CPU's bits, and as many ranks as they ask for
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not importlib.import_module("torch").cuda.is_available():
        raise pytest.UsageError("torch finds no GPU here; without --gpu, tests/gpu runs on a pretend one")
    config.addinivalue_line("markers", "slow: left out by `make quick`; docs/contributing.md has the rule")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        used = inspect.unwrap(item.function).__code__.co_names
        names = {*item.fixturenames, *(value for value in values if isinstance(value, str))}
        names |= {name for name in used if hasattr(item.module, name)}
        if names & SLOW_NAMES or item.path.parent.name == "end_to_end":
            item.add_marker("slow")
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(Forker()) as forker:
        if sys.platform == "linux":
            patch.setattr("pipeline.ranks.processes.subprocess", forker)
        yield forker


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """MinIO if it is on the PATH, else moto's server; on 127.0.0.1."""
    port, folder = free_port(), tmp_path_factory.mktemp("s3")
    endpoint = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = [
            "minio",
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{port}",
            "--certs-dir",
            folder / "certs",
            folder / "data",
        ]
        health = f"{endpoint}/minio/health/cluster"
    else:
        command, health = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], endpoint
    keys = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, env={**os.environ, **keys}, stdout=log, stderr=log)
    try:
        for _ in range(600):
            try:
                urllib.request.urlopen(health, timeout=2).close()
                break
            except OSError:
                time.sleep(0.1)
        else:
            pytest.fail(f"the S3 server did not start:\n{(folder / 'log').read_text()}")
        yield endpoint
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(s3_endpoint):
    return Bucket(s3_endpoint, f"test-{uuid.uuid4().hex[:12]}")


@pytest.fixture
def loader_threads():
    """Gives those that this test has started. An earlier test's loader may not have been collected yet."""
    earlier = set(threading.enumerate())
    return lambda: [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("chunkline-")]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"
