"""The loader's own requests, against a server that behaves as AWS is documented to."""

import http.server
import threading
import urllib.parse
import warnings

import numpy as np
import pytest
from plans import random_plan

from pipeline import Storage
from pipeline.core import tables
from pipeline.storage import web
from pipeline.storage.direct import RangeReader
from pipeline.storage.mirror import Mirror
from pipeline.storage.quota import DiskCache

CONTENT = bytes(range(256))
URL = "s3://bucket/object"


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(self.path).query))
        self.server.requests.append(query)
        self.server.paths.append(self.path)
        status, headers, body = self.server.answer(query, self.headers) or self.ranged()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection = "Content-Length" in headers

    def ranged(self):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, {"Content-Range": f"bytes {first}-{last}/256", "ETag": '"v1"'}, CONTENT[first : last + 1]

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.paths, running.address = [], [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def client_of(server, **options):
    keys = {"key": "throwaway", "secret": "throwaway-secret", "client_kwargs": {"region_name": "us-east-1"}}
    return web.Client(Storage({"s3://": {"endpoint_url": server.address, **keys, **options}}))


def read(client, url=URL):
    reply = client.get(url, 10, 20)
    return reply and reply.body


@pytest.mark.parametrize(
    "refusal",
    [(301, {"x-amz-bucket-region": "eu-north-1"}, b""), (400, {}, b"<Error><Region>eu-north-1</Region></Error>")],
)
def test_the_buckets_region_is_learnt_once(server, refusal):
    server.answer = lambda query, _: None if "/eu-north-1/" in query["X-Amz-Credential"] else refusal
    client = client_of(server)
    assert [read(client), read(client, f"{URL}2")] == [CONTENT[10:20]] * 2
    assert len(server.requests) == 3


def test_an_expired_signature_is_made_again(server):
    refusals = [(400, {}, b"<Code>ExpiredToken</Code>"), None] * 5
    server.answer = lambda *_: refusals.pop(0)
    client = client_of(server)
    assert [read(client) for _ in range(5)] == [CONTENT[10:20]] * 5


def test_a_requester_who_pays_says_so_in_the_signature(server):
    def answer(query, headers):
        is_signed = "x-amz-request-payer" in query["X-Amz-SignedHeaders"]
        said = headers["x-amz-request-payer"] if is_signed else query.get("x-amz-request-payer")
        return None if said == "requester" else (403, {}, b"")

    server.answer = answer
    assert read(client_of(server, requester_pays=True)) == CONTENT[10:20]


def test_failures_are_reported_once_and_the_direct_way_is_tried_again(server):
    server.answer = lambda *_: (403, {}, b"")
    client = client_of(server)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert [read(client) for _ in range(9)] == [None] * 9
        assert len(server.requests) == 6  # three reads, each signed twice, and then the pause
        client._paused_until -= web.PAUSE_SECONDS
        assert read(client) is None
    (message,) = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert "the server answers 403" in message and "Signature" not in message
    client._paused_until -= web.PAUSE_SECONDS
    server.answer = lambda *_: None
    assert read(client) == CONTENT[10:20]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ((200, {}, CONTENT), CONTENT[10:20]),
        ((206, {"Content-Range": "bytes 11-20/256"}, CONTENT[11:21]), None),
        ((206, {}, CONTENT[:10]), None),
        ((200, {"Content-Encoding": "gzip"}, CONTENT), None),
        ((206, {"Content-Range": "bytes 10-19/256", "Content-Length": 10}, CONTENT[10:15]), None),
        ((206, {"Content-Range": "bytes 10-15/256"}, CONTENT[10:16]), None),
        ((302, {"Location": "file:///"}, b""), None),
    ],
    ids=["no ranges", "another range", "an unnamed range", "encoded", "broken off", "too few", "led to a file"],
)
def test_other_bytes_than_those_asked_for_are_never_taken(server, answer, expected):
    server.answer = lambda *_: answer
    assert read(web.Client(Storage()), f"{server.address}/object") == expected


@pytest.mark.parametrize("options", [{"cookies": {"pass": "word"}}, {"client_kwargs": {"cookies": {"pass": "word"}}}])
def test_a_server_that_hides_objects_from_strangers_gets_the_credentials(server, options):
    server.answer = lambda _, headers: (200, {}, CONTENT) if headers["Cookie"] == "pass=word" else (404, {}, b"")
    reader = RangeReader(Storage({server.address: options}))
    with pytest.warns(UserWarning, match="options other than `headers`"):
        assert bytes(reader.part(f"{server.address}/chunk", 0, None).data) == CONTENT


def test_a_server_without_ranges_is_named(server):
    content = CONTENT * 20_000
    server.answer = lambda *_: (200, {}, content)
    with pytest.warns(UserWarning, match="ignores ranges"):
        part = RangeReader(Storage()).part(f"{server.address}/shard", len(content) - 99, len(content))
    assert bytes(part.data) == content[-99:]


def test_a_full_disk_cache_does_not_hide_a_change(bucket, tmp_path):
    storage, url = Storage(bucket.storage), f"{bucket.url}/chunk"
    reader = Mirror(storage, DiskCache(str(tmp_path), 1))
    storage.write(url, b"old")
    before = reader.part(url, 0, 3)
    storage.write(url, b"new")
    after = reader.part(url, 0, 3)
    assert bytes(after.data) == b"new" and after.version != before.version


def test_a_redirect_is_followed_and_a_name_with_spaces_is_quoted(server):
    server.answer = lambda query, _: None if query else (302, {"Location": "/elsewhere?moved=1"}, b"moved")
    assert read(web.Client(Storage()), f"{server.address}/été 1") == CONTENT[10:20]
    assert server.paths == ["/%C3%A9t%C3%A9%201", "/elsewhere?moved=1"]


def test_the_environments_proxy_is_used(server, monkeypatch):
    server.answer = lambda *_: None
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.address)
    assert read(web.Client(Storage()), f"{server.address}/object") == CONTENT[10:20]
    assert server.paths == [f"{server.address}/object"]  # only a proxy is given the whole address


def job_of(plan, client, url):
    spans = plan.spans[plan.spans[:, tables.CODEC] != tables.ABSENT]
    spans = spans[spans[:, tables.OFFSET].argsort()]
    plan.transfer.out[...] = np.zeros((), plan.transfer.out.dtype)
    return client.request(url, 0, len(plan.stored)), 0, spans, plan.layout, (plan.transfer.target(plan.values.dtype),)


def test_replies_that_arrive_together_are_decoded_as_bytes_in_memory_are(server):
    plans, client = [plan for plan in map(random_plan, range(70)) if plan.stored][:64], web.Client(Storage())
    server.answer = lambda query, _: (200, {}, plans[int(query["plan"])].stored)
    for first in range(0, len(plans), 8):
        some, waits = plans[first : first + 8], []
        jobs = tuple(job_of(plan, client, f"{server.address}/?plan={first + i}") for i, plan in enumerate(some))
        for job, plan in zip(jobs, some, strict=True):
            assert web.core.engine().decode((plan.stored, *job[1:])) is None
        expected = [plan.transfer.out.tobytes() for plan in some]

        def wait(some=some, waits=waits):
            waits.append(1)
            for plan in some:  # whatever was written before the wait is lost
                plan.transfer.out[...] = np.zeros((), plan.transfer.out.dtype)

        assert [reply.outcome for reply in web.download(jobs, wait)] == [tables.COMPLETE] * len(some)
        assert [plan.transfer.out.tobytes() for plan in some] == expected and waits == [1]


def test_an_error_in_the_wait_ends_the_download_and_nothing_is_written(server):
    plan = random_plan(3, wants_all=True)
    server.answer = lambda *_: (200, {}, plan.stored)
    with pytest.raises(ZeroDivisionError):
        web.download((job_of(plan, web.Client(Storage()), f"{server.address}/object"),), lambda: 1 / 0)
    assert not any(plan.transfer.out.tobytes())


def test_without_libcurl_the_slower_way_is_named(server, monkeypatch):
    server.answer = lambda *_: (200, {}, CONTENT)
    monkeypatch.setattr(web, "_lack_of_libcurl", lambda: "the compiled core is missing")
    with pytest.warns(UserWarning, match="go through fsspec.*since the compiled core is missing"):
        assert bytes(RangeReader(Storage()).part(f"{server.address}/chunk", 0, None).data) == CONTENT
