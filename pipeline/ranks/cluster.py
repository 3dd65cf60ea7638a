"""A run under torchrun or srun.

Rank 0 leads: it plans, builds the data stages and writes the results, as it would alone. The others
follow: they wait on a connection to it, and run their share of each job. Waiting has no time limit, since
the kernel reports a peer that is gone.
"""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import itertools
import multiprocessing.connection
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from pipeline.errors import PipelineError, StageError
from pipeline.graph.stage import Resources
from pipeline.ranks import signals
from pipeline.ranks.placement import JOIN_SECONDS, Placement, find_placement, name_ranks, seconds
from pipeline.ranks.processes import LOOPBACK, Assignment, Failure, RankProcess, receive, send
from pipeline.units import cores

_POLL_SECONDS = 0.2
_GREETING_SECONDS = 10.0
# A silent host is given up after 60 s, whether or not something sent to it is still unanswered.
_KEEPALIVE = {"TCP_KEEPIDLE": 20, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 60_000}
_KEEPALIVE["TCP_KEEPALIVE"] = _KEEPALIVE["TCP_KEEPIDLE"]  # its name on macOS
_JOIN_HINT = f"every rank must run the same command; if they are only slow to start, raise {JOIN_SECONDS}"

_runs = itertools.count()
_leaders: list[Leader] = []


@contextlib.contextmanager
def together() -> Iterator[bool]:
    """Take this process's part in a run. The value says whether the run is its to carry out.

    That is so without a launcher, and on rank 0. Any other rank enters the block once rank 0 has left
    it, and raises rank 0's error if there was one.
    """
    place = find_placement()
    if place is None or _leaders:
        yield True
        return
    # torchrun's store outlives the ranks that it restarts.
    name = f"chunkline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
    if place.rank:
        _follow(place, name)
        yield False
    else:
        with _leading(Leader(place, name)):
            yield True


def current_leader() -> Leader | None:
    return _leaders[0] if _leaders else None


@dataclass(frozen=True)
class Follower:
    """The leader's end of its connection to another rank."""

    rank: int
    host: str
    channel: Connection[Any, Any]

    def receive(self) -> tuple[str, Any]:
        kind, value = receive(self.channel)
        return ("failure", Failure(self.loss())) if kind == "gone" else (kind, value)

    def loss(self) -> StageError:
        error = StageError(
            f"rank {self.rank} on {self.host} is gone: it was killed, or its host no longer answers",
            hint="the same command continues from what was finished",
        )
        error.ends_run = True
        return error


class _Lost(BaseException):
    """Interrupts whatever the leader is doing. Not an `Exception`, which a stage might catch and retry."""


class Leader:
    def __init__(self, place: Placement, name: str) -> None:
        self.place, self._name = place, name
        self.followers: list[Follower] = []
        self.address = "127.0.0.1"
        """This host's address, as other hosts reach it."""
        self.lost: Follower | None = None
        self._jobs = itertools.count()
        self._listening = threading.Lock()

    def admit(self) -> None:
        """Wait until every rank has arrived."""
        place, limit, token = self.place, seconds(JOIN_SECONDS), secrets.token_hex(16)
        deadline = time.monotonic() + limit
        with _listen(place, 0) as server:
            _store(place).set(self._name, f"{server.getsockname()[1]} {token}")
            server.settimeout(_POLL_SECONDS)
            while missing := sorted({*range(1, place.size)} - {follower.rank for follower in self.followers}):
                if time.monotonic() > deadline:
                    who = name_ranks(missing)
                    raise StageError(f"{who} of {place.size} did not arrive within {limit:g} s", hint=_JOIN_HINT)
                with contextlib.suppress(OSError):
                    self._greet(server.accept()[0], token, missing)

    def new_meeting(self) -> str:
        return f"{self._name}/{next(self._jobs)}"

    @contextlib.contextmanager
    def working(self, assignment: Assignment) -> Iterator[Sequence[Follower]]:
        """Have the followers run a job. Inside the block, reading from them is the caller's task."""
        with self._listening:
            self.tell("work", (assignment, self.address))
            try:
                yield self.followers
            finally:
                self.tell("rest")

    def tell(self, kind: str, value: Any = None) -> None:
        for follower in self.followers:
            send(follower.channel, kind, value)

    def watch(self, finished: threading.Event) -> None:
        """Between jobs, interrupt the main thread when a follower is gone."""
        by_channel: dict[Any, Follower] = {follower.channel: follower for follower in self.followers}
        while not finished.wait(_POLL_SECONDS):
            with self._listening:
                for channel in multiprocessing.connection.wait(list(by_channel), timeout=0):
                    if receive(by_channel[channel].channel)[0] == "gone" and not finished.is_set():
                        self.lost = by_channel[channel]
                        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
                        return

    def _greet(self, peer: socket.socket, token: str, missing: list[int]) -> None:
        with peer:
            peer.settimeout(_GREETING_SECONDS)
            with peer.makefile("rb") as lines:
                words = lines.readline(1024).decode(errors="backslashreplace").split()
            if len(words) == 3 and words[0] == token and words[1] in map(str, missing):
                if not _is_loopback(own := peer.getsockname()[0].removeprefix("::ffff:")):
                    self.address = own
                self.followers.append(Follower(int(words[1]), words[2], _channel(peer)))


@contextlib.contextmanager
def _leading(leader: Leader) -> Iterator[None]:
    finished = threading.Event()
    watcher = threading.Thread(target=leader.watch, args=[finished], daemon=True)

    def interrupt(_: int) -> None:
        if leader.lost and not finished.is_set():
            raise _Lost

    verdict: PipelineError | None = StageError("rank 0 was interrupted")
    _leaders.append(leader)
    try:
        leader.admit()
        with signals.handling([signal.SIGUSR2], interrupt) as interruptible:
            try:
                if interruptible:
                    watcher.start()
                yield
            except _Lost:
                assert leader.lost
                raise leader.lost.loss() from None
            finally:
                finished.set()
                if watcher.is_alive():
                    watcher.join()
        verdict = None
    except Exception as error:
        verdict = error if isinstance(error, PipelineError) else StageError(f"rank 0: {type(error).__name__}: {error}")
        raise
    finally:
        _leaders.clear()
        leader.tell("done", verdict)
        for follower in leader.followers:
            follower.channel.close()


def _follow(place: Placement, name: str) -> None:
    try:
        port, token = _store(place).get(name).decode().split()
        peer = socket.create_connection((place.address, int(port)), timeout=seconds(JOIN_SECONDS))
    except (OSError, RuntimeError) as error:
        raise _no_leader(place) from error
    with peer:
        peer.sendall(f"{token} {place.rank} {socket.gethostname()}\n".encode())
        address = peer.getsockname()[0]
        leader = _channel(peer)
    with leader:
        kind, value = receive(leader)
        while kind in ("work", "rest"):
            if kind == "rest":
                kind, value = receive(leader)
            else:
                assignment, leaders_address = value
                # Only the leader's own host reaches it by loopback.
                kind, value = _relay(leader, place, assignment, leaders_address if _is_loopback(address) else address)
    if kind == "gone":
        raise Follower(0, place.address, leader).loss()
    if value is not None:
        raise value


def _relay(leader: Connection[Any, Any], place: Placement, assignment: Assignment, address: str) -> tuple[str, Any]:
    """Run this rank's share of a job, until the leader's next message, which is returned."""
    process = start_rank(place, assignment.resources, address)
    try:
        with signals.handling(signals.STOPS, process.signal):
            process.assign(assignment)
            watched = [leader, process.channel]
            while leader not in multiprocessing.connection.wait(watched):
                kind, value = process.receive()
                send(leader, kind, value)
                if kind in ("result", "failure"):
                    watched = [leader]
            return receive(leader)
    finally:
        process.end()


def start_rank(place: Placement, resources: Resources, address: str) -> RankProcess:
    """Start the process that computes for a launcher's rank. Other hosts reach this one at `address`."""
    import psutil  # type: ignore[import-untyped]

    # gloo would bind whatever the host's name resolves to, which is often loopback.
    names = [name for name, bound in psutil.net_if_addrs().items() if any(a.address == address for a in bound)]
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or next(iter(names), LOOPBACK)
    granted = os.environ.get("OMP_NUM_THREADS") or os.environ.get("SLURM_CPUS_PER_TASK") or ""
    threads = resources.threads or (int(granted) if granted.isdigit() else max(cores() // place.local_size, 1))
    return RankProcess(place, threads, {"GLOO_SOCKET_IFNAME": interface})


@functools.cache
def _store(place: Placement) -> Any:
    """torch's key-value store: torchrun's or the caller's if there is one, else rank 0 serves it."""
    import torch.distributed as dist
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    limit = seconds(JOIN_SECONDS)
    options: dict[str, Any] = {"timeout": timedelta(seconds=limit), "wait_for_workers": False}
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and not dist.is_initialized():
        # multi_tenant lets the caller's own init_process_group share the port afterwards.
        options |= {"is_master": True, "multi_tenant": True, "master_listen_fd": _listen(place, place.port).detach()}
        return TCPStore(place.address, place.port, **options)
    deadline = time.monotonic() + limit
    while True:  # torch would retry too, but for longer than it is told, and with a stack trace each time
        try:
            socket.create_connection((place.address, place.port), timeout=min(limit, 5)).close()
            return TCPStore(place.address, place.port, **options)
        except OSError as error:
            if time.monotonic() > deadline:
                raise _no_leader(place) from error
            time.sleep(_POLL_SECONDS)


def _no_leader(place: Placement) -> StageError:
    where = f"{place.address}:{place.port}"
    return StageError(f"rank 0 did not answer at {where} within {seconds(JOIN_SECONDS):g} s", hint=_JOIN_HINT)


def _listen(place: Placement, port: int) -> socket.socket:
    """Listen at the meeting address alone, unless other hosts may know that name by another address."""
    try:
        addresses = socket.getaddrinfo(place.address, port, type=socket.SOCK_STREAM)
        family, *_, (host, *_) = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        exact = place.address in (host, "localhost") or place.local_size == place.size
        return socket.create_server((str(host) if exact else "", port), family=family, backlog=place.size + 128)
    except OSError as error:
        raise StageError(
            f"rank 0 cannot listen at {place.address}:{port}: {error}",
            hint="set MASTER_ADDR to rank 0's host, and MASTER_PORT to a free port",
        ) from error


def _channel(peer: socket.socket) -> Connection[Any, Any]:
    peer.settimeout(None)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(peer.detach())


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
