"""One workload in one place: the contenders take turns, and each is held to the same memory and the same values."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.loader import stores
from benchmarks.loader.contenders import CONTENDERS, PEERS, RELEASED
from benchmarks.loader.meter import PATIENCE_SECONDS, ContenderError, Launcher, Metered
from benchmarks.loader.values import check
from benchmarks.loader.worker import FEWEST_BATCHES
from benchmarks.loader.workloads import Workload

Settings = dict[str, Any]
Figures = dict[str, Any]

PLACES = ("disk", "minio", "nginx", "nginx+25ms")
_WARM_UP_SECONDS, _TICK_SECONDS = 0.4, 0.01
_START_SECONDS = 10
_PLANNING = ("stages.fetch.stage", "stages.normalize", "pipeline.execution.plan")
_BUFFER_SHARES = (1.0, 0.85, 0.7, 0.5)


@dataclass(frozen=True)
class Arena:
    """What all contests share."""

    data: Path
    endpoints: dict[str, str]
    peer_python: str
    _launchers: dict[tuple[str, tuple[str, ...]], Launcher] = field(default_factory=dict)

    @property
    def released(self) -> Path:
        return self.data / RELEASED

    def launcher(self, name: str, workload: Workload) -> Launcher:
        contender = CONTENDERS[name]
        modules = contender.modules + (_PLANNING if name == "chunkline" and workload.in_place else ())
        if (name, modules) not in self._launchers:
            python = self.peer_python if contender.newer_python else sys.executable
            self._launchers[name, modules] = Launcher(python, name, modules, [self.released] * (name == RELEASED))
        return self._launchers[name, modules]

    def close(self) -> None:
        for launcher in self._launchers.values():
            launcher.close()


class Entry:
    """A contender with its settings, and its timings so far."""

    def __init__(self, contest: Contest, name: str, settings: Settings, workload: Workload | None = None) -> None:
        self.contest, self.name, self.settings = contest, name, settings
        self.workload = workload or contest.workload
        self.timings: list[dict[str, float]] = []
        self.first_epoch_only = False
        self.added_bytes = self.peak_bytes = 0
        self.worker: Metered | None = None
        self._cleanup = contextlib.ExitStack()
        self.store = contest.store_for(name, settings)

    def close(self) -> None:
        self._cleanup.close()
        self.worker = None

    def _start(self, to_beat: float | None) -> None:
        contest, workload = self.contest, self.workload
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        self.worker = Metered(contest.arena.launcher(self.name, workload))
        self._cleanup.callback(self.worker.close)
        self.version, self._idle_bytes = self.worker.version, self.worker.memory()
        if to_beat:
            self.worker.most_memory = self._idle_bytes + workload.memory_limit
        contest.warm(self.store)
        settings = {key: value for key, value in self.settings.items() if key != "layout"}
        self.worker.ask("open", asdict(workload), [*contest.address_of(self.store), scratch], settings)
        if not self.first_epoch_only:
            self.worker.ask("warm_up", _WARM_UP_SECONDS, patience=self._patience(_START_SECONDS, to_beat))

    def _patience(self, seconds: float, to_beat: float | None) -> float:
        """By then a timing of these seconds has ended, unless its shortest pass is slower than a rate."""
        if not to_beat:
            return PATIENCE_SECONDS
        if CONTENDERS[self.name].whole_epochs:
            return seconds + self.workload.samples / to_beat
        return 2 * (seconds + FEWEST_BATCHES * self.workload.batch / to_beat)

    def time(self, seconds: float, to_beat: float | None = None) -> None:
        """With `to_beat`, a rate, it raises `OverLimit` once it cannot both beat that and keep to the memory."""
        if self.worker is None:
            self._start(to_beat)
        single_pass = self.first_epoch_only and CONTENDERS[self.name].whole_epochs
        self.timings.append(self.worker.time(1e-9 if single_pass else seconds, self._patience(seconds, to_beat)))
        self.peak_bytes = max(self.peak_bytes, self.worker.peak)
        self.added_bytes = max(self.added_bytes, self.worker.peak - self._idle_bytes)
        try:
            check(self.workload, self.contest.stores.values, self.worker.ask("probe", watch=False))
        except ValueError as error:
            raise ContenderError(str(error)) from error
        if self.first_epoch_only:
            self.close()

    def total(self, counter: str) -> float:
        return sum(timing[counter] for timing in self.timings)

    @property
    def rate(self) -> float:
        return statistics.median(timing["samples"] / timing["seconds"] for timing in self.timings)

    def figures(self) -> Figures:
        """Bytes and CPU seconds are for an epoch's worth of samples."""
        workload, stored = self.workload, stores.stored_bytes(self.store)
        epochs = self.total("samples") / workload.samples
        figures = {name: self.total(name) / epochs for name in ("cpu_seconds", "disk_bytes", "network_bytes")}
        # What does not fit in its memory must come from the store in every epoch, at the store's compression.
        all_bytes = workload.wanted_bytes * workload.level_count / len(workload.wanted_levels)
        least = (workload.wanted_bytes - workload.memory_limit) * stored / all_bytes
        read = figures["disk_bytes" if self.contest.place == "disk" else "network_bytes"]
        return figures | {
            "rate": self.rate,
            "samples_per_cpu_second": self.total("samples") / max(self.total("cpu_seconds"), _TICK_SECONDS),
            "added_bytes": self.added_bytes,
            "peak_bytes": self.peak_bytes,
            "stored_bytes": stored,
            "over_memory": self.added_bytes > workload.memory_limit,
            "reads_too_little": read < least and not self.settings.get("mapped"),  # a map's reads cannot be counted
            "first_epoch_only": self.first_epoch_only,
            "settings": self.settings,
            "version": RELEASED if self.name == RELEASED else self.version,
            "timings": self.timings,
        }


def keeps_the_rules(figures: Figures) -> bool:
    return not (figures["over_memory"] or figures["reads_too_little"])


class Contest:
    def __init__(self, arena: Arena, own_stores: stores.Stores, place: str) -> None:
        self.arena, self.stores, self.place = arena, own_stores, place
        self.workload = own_stores.workload
        self._warm: set[Path] = set()

    def store_for(self, name: str, settings: Settings) -> Path:
        """Writes and uploads it if need be. nginx needs only those in MinIO that are listed."""
        is_ours = name not in PEERS or self.workload.in_place
        store = self.stores.ours if is_ours else self.stores.plain(settings["layout"])
        if self.place == "minio" or (self.place != "disk" and (is_ours or name == "beluga")):
            stores.upload(store, self.arena.data, self.arena.endpoints["minio"])
        return store

    def address_of(self, store: Path) -> tuple[str, str | None]:
        if self.place == "disk":
            return str(store), None
        return stores.url_of(store, self.arena.data), self.arena.endpoints[self.place]

    def warm(self, store: Path) -> None:
        """Brings a store into the page cache. Once is enough, since all of a contest's stores fit there."""
        if self.place == "minio":
            store = self.arena.data / "minio/data" / stores.url_of(store, self.arena.data).removeprefix("s3://")
        if store not in self._warm:
            self._warm.add(store)
            stores.warm(store)

    def trial(self, name: str, settings: Settings, seconds: float, to_beat: float | None = None) -> Figures:
        """One timing in a new process."""
        with contextlib.closing(Entry(self, name, settings)) as entry:
            entry.time(seconds, to_beat)
            return entry.figures()

    def run(self, tuned: dict[str, Figures], seconds: float, rounds: int) -> Figures:
        """`tuned` has the best trial of each rival of chunkline."""
        entries = {"chunkline": Entry(self, "chunkline", {})}
        for name, best in tuned.items():
            entries[name] = Entry(self, name, best["settings"])
            entries[name].first_epoch_only = not keeps_the_rules(best)
        result: Figures = {"workload": self.workload.name, "place": self.place, "scale": self.workload.scale}
        result |= {"budget": self.workload.budget, "failures": {}}
        with contextlib.ExitStack() as stack:
            for entry in entries.values():
                stack.callback(entry.close)
            self._take_turns(entries, result["failures"], seconds, rounds)
            result["contenders"] = {name: entry.figures() for name, entry in entries.items()}
            if "chunkline" in entries:
                result["warnings"] = entries["chunkline"].worker.last_words()
            if "chunkline" in entries and self.place != "minio":
                result["gil_share"] = entries["chunkline"].worker.gil_share()
        if "chunkline" in entries and self.workload.levels:
            result["moved_share"] = self._moved_share()
        return result

    def _take_turns(self, entries: dict[str, Entry], failures: dict[str, str], seconds: float, rounds: int) -> None:
        """A contender that fails moves from `entries` to `failures`."""

        def attempt(entry: Entry, action: Any, *arguments: Any) -> None:
            try:
                action(*arguments)
            except ContenderError as error:
                failures[entry.name] = str(error)
                entries.pop(entry.name).close()

        # chunkline is not tuned. If any turn takes it over the limit, all start again, and it has less buffer.
        ours = entries["chunkline"]
        for share in _BUFFER_SHARES:
            ours.close()
            ours.settings, ours.added_bytes, ours.peak_bytes = {"share": share}, 0, 0
            for entry in entries.values():
                entry.timings = []
            for turn, entry in itertools.product(range(rounds), list(entries.values())):
                is_due = entry.name in entries and len(entry.timings) == turn
                if is_due and _needs_a_turn(entry, entries, seconds * rounds):
                    attempt(entry, entry.time, seconds)
                is_over = "chunkline" in entries and ours.added_bytes > self.workload.memory_limit
                if is_over and share != _BUFFER_SHARES[-1]:
                    break
            else:
                return

    def _moved_share(self) -> float:
        """The bytes that chunkline reads for the wanted levels of each row, as a share of the rows' whole chunks."""
        with contextlib.closing(Entry(self, "chunkline", {}, replace(self.workload, window=None))) as entry:
            entry.first_epoch_only = True
            entry.time(1e-9)
            figures = entry.figures()
        return figures["disk_bytes" if self.place == "disk" else "network_bytes"] / figures["stored_bytes"]


def _needs_a_turn(entry: Entry, entries: dict[str, Entry], allowance: float) -> bool:
    """One is enough for a peer that is under half as fast as the best. Long epochs use up the allowance sooner."""
    if not entry.timings:
        return True
    if entry.total("seconds") > 1.5 * allowance:
        return False
    rates = [other.rate for name, other in entries.items() if name in PEERS]
    return entry.name not in PEERS or entry.rate >= max(rates) / 2
