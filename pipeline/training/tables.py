"""Tables of a validation, with a row for each sample, as CSV files in the stage's folder."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping

from pipeline.events import Table
from pipeline.graph.job import JobContext

_FOLDER = "validation"
_EPOCH = re.compile(r"-epoch-(\d+)\.csv$")


def save_tables(context: JobContext, run: str, epoch: int, tables: Mapping[str, Table], whole: bool) -> None:
    """Those of a `whole` epoch also go beside the checkpoints, since a resumed run has a fresh folder."""
    for name, columns in tables.items():
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
        path = f"{_FOLDER}/{name}-epoch-{epoch:04d}.csv"
        data = text.getvalue().encode()
        context.write(path, data)
        if whole:
            context.storage.write(f"{context.checkpoints}/{run}/{path}", data)


def restore_tables(context: JobContext, run: str, epochs: int) -> None:
    """Bring the tables of a run's first epochs into this attempt's folder."""
    earlier = f"{context.checkpoints}/{run}"
    for entry in context.storage.walk(f"{earlier}/{_FOLDER}"):
        epoch = _EPOCH.search(entry.url)
        if epoch and int(epoch[1]) <= epochs:
            context.storage.copy(entry.url, context.folder + entry.url.removeprefix(earlier))
