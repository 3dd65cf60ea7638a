"""Starting or reaching a Dask cluster. Whatever is started here ends with the run."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError
from pipeline.execution.slurm import Jobs
from pipeline.units import cores

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_SECONDS = 20
_LOOPBACK = "127.0.0.1:0"  # Dask serves its dashboards on every interface unless told otherwise


@dataclass(frozen=True)
class Cluster:
    client: Client
    jobs: Jobs | None = None
    """The workers' SLURM jobs, if they have any. These need tending."""


@contextlib.contextmanager
def connect(choice: str | Client, workers: int | None, slurm: Mapping[str, Any]) -> Iterator[Cluster]:
    """The cluster that is `local`, `slurm`, at an address, or behind the caller's client, which stays open."""
    from distributed import Client

    if not isinstance(choice, str):
        yield Cluster(choice)
        return
    with contextlib.ExitStack() as owned:
        address: Any = choice
        jobs = Jobs(workers or 1, slurm, _LOOPBACK) if choice == "slurm" else None
        if choice in ("local", "slurm"):
            address = jobs.cluster if jobs else _local(workers or cores())
            owned.callback(address.close)
        try:
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            hint = "start it with `dask scheduler`, or use `--scheduler threads`"
            raise ConfigError(f"no Dask scheduler answers at {choice}", hint=hint) from error
        owned.callback(client.close)
        yield Cluster(client, jobs)


def _local(workers: int) -> Any:
    from distributed import LocalCluster

    # A spawned process would run the caller's script again. It has no need to, since that code travels by value.
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=_LOOPBACK,
            worker_dashboard_address=_LOOPBACK,
            silence_logs=logging.CRITICAL,
        )
    finally:
        sys.modules["__main__"] = script
