"""What AWS, Google and other servers do that MinIO does not, acted out on 127.0.0.1."""

import contextlib
import datetime
import http.server
import ipaddress
import json
import os
import socket
import ssl
import struct
import threading
import time
import urllib.parse
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from helpers import free_port, weather

from pipeline import ConfigError, ShardedDataset, Storage, StorageError, ZarrGroup, run
from pipeline.storage import failures, s3, web
from pipeline.storage.addresses import Addresses
from pipeline.storage.direct import RangeReader
from stages import Normalize


class Handler(http.server.BaseHTTPRequestHandler):
    """The server's `answer` gives a status and a body. Where it gives nothing, `objects` are served and stored."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        address = urllib.parse.urlsplit(self.path)
        self.key, self.query = address.path, dict(urllib.parse.parse_qsl(address.query, keep_blank_values=True))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        status, body = self.server.answer(self) or self.stored()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_DELETE = do_GET

    def stored(self):
        objects = self.server.objects
        if self.command == "PUT":
            objects[self.key] = self.body
        if self.command == "DELETE":
            return 204, objects.pop(self.key)[:0]
        if "list-type" in self.query:
            bucket = self.key.rstrip("/")
            keys = [key[len(bucket) + 1 :] for key in objects if key.startswith(f"{bucket}/{self.query['prefix']}")]
            items = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
            return 200, f"<ListBucketResult>{items}</ListBucketResult>".encode()
        if self.key not in objects:
            return error(404, "NoSuchKey")
        return 200, b"" if self.command == "PUT" else objects[self.key]

    def log_message(self, *_):
        pass


def error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()


@contextlib.contextmanager
def serving(context=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        if context:
            running.socket = context.wrap_socket(running.socket, server_side=True)
        running.requests, running.objects, running.answer = [], {"/b/k": b"0123"}, lambda _: None
        running.address = f"{'https' if context else 'http'}://127.0.0.1:{running.server_port}"
        running.options = {"endpoint_url": running.address}
        running.storage = {"s3://": running.options}
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture
def secure_server(tmp_path):
    """Its certificate is signed by nobody but itself."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=private")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(host, False)
    pem, file = serialization.Encoding.PEM, tmp_path / "private.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    with serving(context) as running:
        running.options["client_kwargs"] = {"verify": str(file)}
        yield running


@pytest.fixture
def clock(monkeypatch):
    """Pauses between tries take no time, and are counted."""
    pretend = SimpleNamespace(now=0.0, monotonic=lambda: pretend.now)
    pretend.sleep = lambda seconds: setattr(pretend, "now", pretend.now + 20 * seconds)
    monkeypatch.setattr(failures, "time", pretend)
    monkeypatch.setattr("pipeline.storage.outages._FORGOTTEN_SECONDS", 1000)
    return pretend


@pytest.mark.parametrize("refusal", [error(503, "SlowDown"), error(400, "ThrottlingException")])
def test_a_server_that_says_it_is_busy_is_given_minutes(server, clock, refusal):
    server.answer = lambda _: refusal if clock.now < 100 else None
    with pytest.warns(UserWarning, match="s3://b (has been failing|works again)"):
        assert Storage(server.storage).read("s3://b/k") == b"0123"
    assert clock.now >= 100


@pytest.mark.filterwarnings("ignore:s3.+has been failing")
def test_the_wait_is_the_users_to_set_and_is_spent_only_once(server, clock, monkeypatch):
    monkeypatch.setenv("PIPELINE_OUTAGE_SECONDS", "120")
    storage = Storage(server.storage)
    assert storage.read_if_present("s3://b/absent") is None
    server.answer = lambda _: (502, b"")
    for _ in range(3):
        with pytest.raises(StorageError, match=r"keeps failing \(502\)(.|\n)*PIPELINE_OUTAGE_SECONDS"):
            storage.read("s3://b/k")
        assert 117 <= clock.now < 180
    monkeypatch.setenv("PIPELINE_OUTAGE_SECONDS", "ten")
    with pytest.raises(ConfigError, match="PIPELINE_OUTAGE_SECONDS is 'ten'"):
        Storage()


def test_a_wrong_address_and_wrong_credentials_are_not_waited_for(server, clock):
    storage = Storage({**server.storage, "s3://b/elsewhere": {"endpoint_url": f"http://127.0.0.1:{free_port()}"}})
    storage.read("s3://b/k")
    server.answer = lambda _: error(403, "InvalidAccessKeyId")
    with pytest.raises(StorageError, match="credentials are wrong"):
        storage.read("s3://b/k")
    assert clock.now == 0
    with pytest.raises(StorageError, match="does not answer"):
        storage.read("s3://b/elsewhere/k")
    assert clock.now < 30


def test_a_mistaken_endpoint_is_named_with_its_remedy(server, secure_server, clock):
    plain, dead = server.options["endpoint_url"], f"http://127.0.0.1:{free_port()}"
    for endpoint, message in {
        dead: f"the endpoint {dead} does not answer",
        plain.removeprefix("http://"): "as http://HOST:PORT",
        plain.replace("http", "https"): "write http:// for https://",
        secure_server.options["endpoint_url"]: "set AWS_CA_BUNDLE",
    }.items():
        with pytest.raises(StorageError, match=message):
            Storage({"s3://b": {**server.options, "endpoint_url": endpoint}}).read("s3://b/k")


def test_an_upload_to_a_frozen_server_ends(monkeypatch):
    """The kernel accepts the connection and nobody reads it. By its size alone, the upload would be given 400 s."""
    monkeypatch.setattr(s3, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(failures, "RETRY_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as frozen, pytest.raises(StorageError, match="stopped answering"):
        storage = Storage({"s3://b": {"endpoint_url": f"http://127.0.0.1:{frozen.getsockname()[1]}"}})
        storage.write("s3://b/k", bytes(40_000_000))


@pytest.mark.parametrize(
    ("code", "hint"), [("RequestTimeTooSkewed", "set the clock"), ("InvalidObjectState", "restore")]
)
def test_refusals_that_are_no_fault_of_the_credentials(server, code, hint):
    server.answer = lambda _: error(403, code)
    with pytest.raises(StorageError, match=f"fix: {hint}") as caught:
        Storage(server.storage).read("s3://b/k")
    assert "credentials" not in str(caught.value)


def test_the_permission_to_list_is_named(server):
    """Without it, AWS says 403 of an absent key, such as the `zarr.json` of a group of version 2."""
    server.objects["/b/old.zarr/.zgroup"] = b'{"zarr_format": 2}'
    server.answer = lambda request: None if request.key in server.objects else error(403, "AccessDenied")
    with pytest.raises(StorageError, match="s3:ListBucket"):
        ZarrGroup(Storage(server.storage), "s3://b/old.zarr")


def test_s3_express_lists_only_whole_folders(server):
    def answer(request):
        return None if request.query.get("prefix", "/").endswith("/") else error(400, "InvalidRequest")

    server.answer, bucket = answer, "data--usw2-az1--x-s3"
    server.objects |= {f"/{bucket}/ncep/{name}": b"1" for name in ("air_10.nc", "rain_1.nc", "air_2.nc", "air_2.txt")}
    storage = Storage({"s3://": {**server.options, "anon": True}})  # a signed request would first ask for a session
    found = storage.glob(f"s3://{bucket}/ncep/air_*.nc")
    assert [entry.url for entry in found] == [f"s3://{bucket}/ncep/air_{number}.nc" for number in (2, 10)]
    assert storage.listed_version(found[0].url) is not None
    assert storage.listed_version(f"s3://{bucket}/ncep/air_3.nc") is None


@pytest.mark.slow
def test_a_large_copy_may_be_silent_for_longer_than_a_read(server, monkeypatch):
    def answer(request):
        if "x-amz-copy-source" in request.headers:
            time.sleep(1.5)
            return 200, b"<CopyObjectResult><ETag>copied</ETag></CopyObjectResult>"
        return None

    monkeypatch.setattr(s3, "STALL_SECONDS", 1)
    server.answer = answer
    assert Storage(server.storage).copy("s3://b/k", "s3://b/copy", size=10**9) == "copied"
    assert sum(request.command == "PUT" for request in server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "message"), [(None, "overwrites an object"), (error(501, "NotImplemented"), "does not implement")]
)
def test_a_server_without_conditional_writes_holds_no_cache(server, reply, message):
    server.answer = lambda request: reply if "If-None-Match" in request.headers else None
    for _ in range(2):
        with pytest.raises(StorageError, match=f"{message}(.|\n)*If-None-Match"):
            run(Normalize(input=weather(4)), cache="s3://b/cache", storage=server.storage)
    assert list(server.objects) == ["/b/k"]


def test_uploads_over_https_have_no_trailing_checksum(secure_server):
    secure_server.answer = lambda request: "X-Amz-Trailer" in request.headers and error(403, "SignatureDoesNotMatch")
    Storage(secure_server.storage).write("s3://b/new", b"plain")
    assert secure_server.objects["/b/new"] == b"plain"


def test_a_folder_whose_listing_fails_is_not_taken_for_an_empty_one(server):
    refusals = [error(503, "SlowDown")]
    server.answer = lambda _: refusals.pop() if refusals else None
    assert [entry.url for entry in Storage(server.storage).glob("s3://b/*")] == ["s3://b/k"]
    server.answer = lambda request: error(403, "AccessDenied") if "list-type" in request.query else None
    with pytest.raises(StorageError, match="cannot list s3://b"):
        Storage(server.storage).glob("s3://b/*")


def test_a_web_folder_whose_connection_breaks_is_listed_again(server):
    links = {"": ["2020/", "2021/"], "/2020": ["a.nc"], "/2021": ["a.nc"]}
    resets = [struct.pack("ii", 1, 0)] * 3  # a socket that lingers for no time is reset when it is closed

    def answer(request):
        folder = request.key.removeprefix("/top").rstrip("/")
        if folder == "/2021" and resets:
            request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, resets.pop())
            os.close(request.connection.detach())
        return 200, "".join(f'<a href="{link}">' for link in links[folder]).encode()

    server.answer, server.handle_error = answer, lambda *_: None
    found = Storage().glob(f"{server.address}/top/*/a.nc")
    assert [entry.url for entry in found] == [f"{server.address}/top/{year}/a.nc" for year in (2020, 2021)]
    assert not resets


def test_direct_reads_trust_a_private_authority(secure_server):
    assert bytes(RangeReader(Storage(secure_server.storage)).part("s3://b/k", 1, 3).data) == b"12"
    assert ["X-Amz-Signature" in request.query for request in secure_server.requests] == [True]


def test_direct_reads_refuse_an_unknown_authority(secure_server):
    del secure_server.options["client_kwargs"]
    client = web.Client(Storage(secure_server.storage))
    with pytest.warns(UserWarning, match="direct reads of s3://b/k fail .*certificate"):
        assert [client.get("s3://b/k", 1, 3) for _ in range(3)] == [None] * 3
    assert not secure_server.requests


def test_signatures_for_aws_name_the_buckets_own_host(monkeypatch):
    """Signing sends nothing."""
    monkeypatch.setattr(s3, "_AWS_DOMAINS", (".localhost",))
    address, *_ = Addresses(Storage({"s3://": {"endpoint_url": "https://s3.region.localhost"}})).of("s3://bucket/k")
    assert address.startswith("https://bucket.s3.region.localhost/k?")


@pytest.mark.parametrize("status", [401, 403])
def test_googles_refusals_get_the_same_hints(server, monkeypatch, status):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would ask Google for the bucket's kind
    server.answer = lambda _: (status, json.dumps({"error": {"code": status, "message": "Anonymous caller"}}).encode())
    storage = Storage({"gs://b": {"token": "anon", "project": "none", **server.options}})
    with pytest.raises(StorageError, match=rf"access was denied \({status}\)"):
        storage.read("gs://b/k")


def test_googles_busy_server_is_tried_again(clock):
    from gcsfs.retry import validate_response

    statuses = [503, 200]
    failures.attempt("read", "gs://b/k", lambda: validate_response(statuses.pop(0), b"busy", "b/k"))
    assert not statuses


def test_a_web_servers_404_through_fsspec_is_absence_and_its_500_is_not(server, tmp_path, clock):
    values = np.arange(8.0)
    xr.Dataset({"u": ("sample", values)}).to_zarr(tmp_path, encoding={"u": {"chunks": (2,)}}, zarr_format=2, mode="w")
    (tmp_path / "u/1").unlink()
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    server.objects = {f"/{file.relative_to(tmp_path)}": file.read_bytes() for file in files}
    options, absent = {server.address: {"cookies": {"only": "fsspec sends these"}}}, f"{server.address}/u/1"
    storage = Storage(options)
    assert (storage.read_if_present(absent), storage.exists(absent)) == (None, False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        [batch] = ShardedDataset(server.address, batch_size=8, shuffle=False, storage=options)
        np.testing.assert_array_equal(batch["u"], np.where((values == 2) | (values == 3), np.nan, values))
        assert all("Cookie" in request.headers for request in server.requests)
        server.answer = lambda _: (500, b"")
        for ask in (storage.read_if_present, storage.exists):
            with pytest.raises(StorageError, match="500"):
                ask(absent)
