"""Trackers: TensorBoard and Weights & Biases. Each is an extra."""

from __future__ import annotations

import importlib.util
import os
import re
from pathlib import Path
from typing import Any, Literal

from pipeline import ConfigError, Run, Tracker, Url, events

_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_PLACEHOLDERS = ("stage", "run", "job")


class TensorBoard(Tracker):
    """Writes every figure as a scalar. A resumed run goes on in the same folder."""

    folder: Url | None = None
    """Each run gets a folder below this one; by default below `tracking` in the cache."""

    def check(self) -> None:
        _require("tensorboard")

    def open(self, run: Run) -> events.Listener:
        return _Summaries(f"{self.folder}/{run.stage}-{run.id}" if self.folder else run.folder, run)


class WeightsAndBiases(Tracker):
    """Logs the stage's fields and every figure. The key comes from wandb's own login, never from a catalog."""

    project: str = "chunkline"
    entity: str | None = None
    tags: tuple[str, ...] = ()
    name: str = "{stage}"
    """`{stage}` stands for the stage's name, `{run}` for the run's id, and `{job}` for SLURM's job, or else `local`."""
    id: str = "{run}"
    """The W&B run to log to, which is resumed if it exists. It takes the same placeholders."""
    code: Url | None = None
    """A local folder, whose Python files are saved with the run."""
    mode: Literal["offline", "online"] = "offline"
    """An offline run is uploaded later, by `wandb sync`."""
    folder: Url | None = None
    """By default below `tracking` in the cache."""

    def check(self) -> None:
        _require("wandb")
        for name in _PLACEHOLDER.findall(self.name + self.id):
            if name not in _PLACEHOLDERS:
                hint = "write {stage}, {run} or {job}"
                raise ConfigError(f"wandb knows no placeholder {{{name}}}", hint=hint, field="trackers")
        if self.code and not os.path.isdir(self.code):
            raise ConfigError(f"wandb's `code`, {self.code}, is not a local folder", field="trackers")

    def open(self, run: Run) -> events.Listener:
        if self.mode == "offline":  # or it would still send its makers reports of errors
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        os.makedirs(folder := self.folder or run.folder, exist_ok=True)
        client = wandb.init(
            project=self.project,
            entity=self.entity,
            tags=self.tags,
            mode=self.mode,
            dir=folder,
            id=_filled(self.id, run),
            name=_filled(self.name, run),
            config=run.config,
            resume="allow" if self.mode == "online" else None,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own counter refuses to go back, as a resumed run does.
        client.define_metric("*", step_metric="step")
        if self.code:
            client.log_code(self.code, exclude_fn=_is_foreign)
        return _History(client)


class _Summaries:
    def __init__(self, folder: str, run: Run) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        # What an earlier attempt logged beyond the checkpoint is hidden.
        self._writer = SummaryWriter(folder, purge_step=None if run.resumed_from is None else run.resumed_from + 1)

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepsLogged | events.EpochFinished):
            for name, value in event.figures.items():
                self._writer.add_scalar(name, value, event.step)
        elif isinstance(event, events.CheckpointSaved):
            self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _History:
    def __init__(self, client: Any) -> None:
        self._client = client

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.StepsLogged | events.EpochFinished):
            self._client.log({"step": event.step, **event.figures, **_tables(event)})

    def close(self) -> None:
        self._client.finish()


def _tables(event: events.Event) -> dict[str, Any]:
    import wandb

    tables = event.tables if isinstance(event, events.EpochFinished) else {}
    return {
        f"val/{name}": wandb.Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
        for name, columns in tables.items()
    }


def _filled(text: str, run: Run) -> str:
    values = {"stage": run.stage, "run": run.id, "job": os.environ.get("SLURM_JOB_ID", "local")}
    return _PLACEHOLDER.sub(lambda match: values[match[1]], text)


def _is_foreign(path: str, root: str) -> bool:
    """Whether a file lies in a cache, an environment or wandb's own folder, and so is not the user's code."""
    folders = Path(path).relative_to(root).parts[:-1]
    return any(folder.startswith(".") or folder in ("site-packages", "wandb") for folder in folders)


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ConfigError(f"{package} is not installed", hint=f"pip install 'chunkline[{package}]'", field="trackers")
