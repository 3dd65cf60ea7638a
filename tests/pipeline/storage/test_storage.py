"""Storage that fails: each fault has its own message, none is a miss, and secrets stay out of everything."""

import asyncio
import gc
import http.server
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from helpers import cli, free_port, weather, write, write_files

from pipeline import Storage, StorageError, plan, run, urls
from pipeline.storage import failures, s3
from stages import Fetch, Normalize

ERRORS = {"throttle": (503, "SlowDown"), "bad key": (403, "InvalidAccessKeyId"), "absent": (404, "NoSuchKey")}


class Scripted(http.server.BaseHTTPRequestHandler):
    """Answers as its server's script says; the last step repeats."""

    def do_GET(self):
        server = self.server
        step = server.script[min(server.requests, len(server.script) - 1)]
        server.requests += 1
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if step == "stall":
            server.ended.wait(60)
        if step in ("stall", "reset"):
            return
        status, code = ERRORS.get(step, (200, None))
        body = f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode() if code else b"0123456789"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:4] if step in ("cut", "stall halfway") else body)
        if step == "stall halfway":
            server.ended.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as running:
        running.requests, running.ended = 0, threading.Event()
        running.storage = {"s3://b": {"endpoint_url": f"http://127.0.0.1:{running.server_port}"}}
        threading.Thread(target=running.serve_forever, args=(0.02,), daemon=True).start()
        yield running
        running.ended.set()
        running.shutdown()


def test_throttling_resets_and_time_outs_are_retried(server, monkeypatch):
    monkeypatch.setattr(s3, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(failures, "RETRY_SECONDS", 120)
    server.script = ["throttle", "reset", "cut", "stall halfway", "fine"]
    assert Storage(server.storage).read("s3://b/k") == b"0123456789"
    assert server.requests >= 5


@pytest.mark.parametrize(
    ("step", "message"),
    [("throttle", "SlowDown"), ("stall", "stopped answering"), ("bad key", "credentials are wrong")],
)
def test_a_fault_is_no_miss_and_the_libraries_add_no_retries(server, monkeypatch, step, message):
    monkeypatch.setattr(failures, "RETRY_SECONDS", 0)
    monkeypatch.setenv("PIPELINE_OUTAGE_SECONDS", "0.01")
    monkeypatch.setattr(s3, "STALL_SECONDS", 0.5 if step == "stall" else 60)
    server.script = [step]
    with pytest.raises(StorageError, match=message):
        plan(Normalize(input=weather(4)), cache="s3://b/cache", storage=server.storage)
    assert server.requests <= 1


def test_a_definite_not_found_is_a_miss(server):
    server.script = ["absent"]
    assert (Storage(server.storage).read_if_present("s3://b/k"), server.requests) == (None, 1)


def test_a_dead_endpoint_and_a_missing_bucket(s3_endpoint, monkeypatch):
    assert failures.RETRY_SECONDS + failures.CONNECT_SECONDS + failures.STALL_SECONDS < 30
    monkeypatch.setattr(failures, "RETRY_SECONDS", 0.1)
    for endpoint, message in {
        f"http://127.0.0.1:{free_port()}": "does not answer",
        s3_endpoint: "bucket does not",
    }.items():
        with pytest.raises(StorageError, match=message):
            run(Normalize(input=weather(4)), cache="s3://none/c", storage={"s3://none": {"endpoint_url": endpoint}})


def test_a_wrong_secret_is_named_but_not_shown(tmp_path, bucket):
    if not shutil.which("minio"):
        pytest.skip("moto accepts any credentials")
    options = json.dumps({bucket.url: {**bucket.options, "key": "throwaway-key", "secret": "wrong-and-private"}})
    catalog = write(tmp_path / "c.yaml", f"storage: {options}\nstages: {{raw: {{use: fetch, url: a.nc}}}}")
    reply = cli("run", catalog, "--cache", f"{bucket.url}/cache", "--debug", "--json")
    assert (reply.status, "credentials are wrong" in reply.err) == (1, True)
    assert "wrong-and-private" not in reply.out + reply.err


def test_an_immutable_source_is_not_asked_again(tmp_path, cache, bucket, server):
    write_files(tmp_path, 1)
    stage = Fetch(url=bucket.upload(tmp_path / "air_0.nc").replace("air_0", "air_*"), immutable=True)
    first = run(stage, cache=cache, storage=bucket.storage)
    server.script = ["bad key"]
    second = run(stage, cache=cache, storage={bucket.url: server.storage["s3://b"]})
    assert (second.status, second.url, server.requests) == ("cached", first.url, 0)
    write_files(tmp_path, 1, first=1)
    bucket.upload(tmp_path / "air_1.nc")
    assert run(stage, cache=cache, storage=bucket.storage, force=stage).open().sizes["time"] == 16


STAGE = """
    from pydantic import SecretStr

    def call(data, header: str, login: SecretStr, password: str, fail: bool = False):
        if fail:
            raise ValueError(f"refused {header} at https://me:in-the-url@host/path?token=in-the-query")
        return data
"""


def test_secrets_reach_no_record_and_no_output(tmp_path, bucket, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    write_files(tmp_path, 1)
    write(tmp_path / "mine.py", STAGE)
    signed = bucket.fs.sign(bucket.upload(tmp_path / "air_0.nc"))
    signature = max(signed.partition("?")[2].split("&"), key=lambda part: "Signature=" in part).partition("=")[2]
    text = f"""
        stages:
          raw: {{use: fetch, url: "{signed}"}}
          called: {{use: "mine.py:call", input: raw, header: "Bearer ${{env:SERVICE_TOKEN}}", login: typed-secret,
                   password: named-secret}}
    """
    catalog = write(tmp_path / "c.yaml", text)
    replies = [cli("run", catalog, "--json"), cli("show", catalog, "called"), cli("ls", catalog, "--json")]
    replies.append(cli("run", catalog, "--debug", "--json", "--set", "stages.called.fail=true"))
    replies.append(cli("plan", catalog, "--set", "stages.called.password=changed-secret"))
    assert [reply.status for reply in replies] == [0, 0, 0, 1, 0], [reply.err for reply in replies]
    stored = b"".join(path.read_bytes() for path in Path(tmp_path, ".pipeline").rglob("*") if path.is_file())
    everything = stored.decode("latin-1") + "".join(reply.out + reply.err for reply in replies)
    secrets = ["from-the-environment", "typed-secret", "named-secret", "changed-secret", "in-the-", signature]
    assert [secret for secret in secrets if secret in everything] == []
    assert cli("run", catalog, "--json", "--set", "stages.called.login=rotated").statuses["called"] == "cached"


def test_signing_a_url_anew_keeps_its_identity_and_another_query_does_not():
    def identity(query):
        return urls.identity(f"https://me:secret@host/a.nc?{query}")

    assert identity("X-Amz-Signature=1&X-Amz-Date=2") == identity("sig=3&se=4") == "https://host/a.nc"
    assert identity("year=1&token=a") == identity("year=1&token=b") != identity("year=2&token=a")


def test_a_connection_that_is_collected_inside_another_event_loop_closes_quietly(bucket, caplog):
    held = [Storage(bucket.storage)]
    held[0].write(f"{bucket.url}/a", b"1")
    sessions = list(held[0].filesystem(bucket.url)[0].s3._endpoint.http_session._sessions.values())

    async def collect():  # as zarr's loop may, at any moment
        held.clear()
        gc.collect()
        for _ in range(500):
            if all(session.closed for session in sessions):
                break
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)

    asyncio.run(collect())
    gc.collect()
    assert sessions and all(session.closed for session in sessions) and "different loop" not in caplog.text


def test_google_storage_without_its_extra_gives_the_install_line():
    script = "import sys; sys.modules['gcsfs'] = None; import pipeline; pipeline.Storage().filesystem('gs://b/a')"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert "fix: pip install 'chunkline[gcs]'" in error
