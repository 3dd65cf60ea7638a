"""Starting or reaching a Dask cluster. Whatever is started here ends with the run."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError
from pipeline.units import cores

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_SECONDS = 20
_LOOPBACK = "127.0.0.1:0"  # Dask serves its dashboards on every interface unless told otherwise


@contextlib.contextmanager
def connect(choice: str, workers: int | None, slurm: Mapping[str, Any]) -> Iterator[Client]:
    """A client of `local`, `slurm`, or the scheduler at an address."""
    from distributed import Client

    with contextlib.ExitStack() as owned:
        address: Any = choice
        if choice in ("local", "slurm"):
            address = _local(workers or cores()) if choice == "local" else _slurm(slurm)
            owned.callback(address.close)
            if choice == "slurm":
                address.scale(jobs=workers or 1)
        try:
            client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            hint = "start it with `dask scheduler`, or use `--scheduler threads`"
            raise ConfigError(f"no Dask scheduler answers at {choice}", hint=hint) from error
        owned.callback(client.close)
        yield client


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


def _slurm(options: Mapping[str, Any]) -> Any:
    try:
        from dask_jobqueue.slurm import SLURMCluster
    except ImportError as error:
        hint = "pip install 'chunkline[slurm]'"
        raise ConfigError("the scheduler `slurm` needs dask-jobqueue", hint=hint) from error
    if not shutil.which("sbatch"):
        raise ConfigError("the scheduler `slurm` needs the command sbatch", hint="run it on a cluster's login node")
    scheduler = {"dashboard_address": _LOOPBACK, **options.get("scheduler_options", {})}
    extra = ["--dashboard-address", _LOOPBACK, *options.get("worker_extra_args", ())]
    try:
        return SLURMCluster(**{**options, "scheduler_options": scheduler, "worker_extra_args": extra})
    except (TypeError, ValueError) as error:
        hint = "give SLURMCluster's arguments in the catalog: compute: {slurm: {cores: 8, memory: 32GB, queue: ...}}"
        raise ConfigError(f"dask-jobqueue refuses `compute.slurm`: {error}", hint=hint) from error
