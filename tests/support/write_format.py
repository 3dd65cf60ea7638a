"""Writes tests/data/format-N.zip and format-N-crops.zip: small caches in this release's format, each with its catalog,
source and answers.

Run `python tests/support/write_format.py` once for each new format. A fixture that has been released is never
rewritten; `--replace` is for one that has not.
"""

import argparse
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
from helpers import ROOT, weather
from learners import Crash, crash_at

from pipeline import Catalog, StageError, load_model, run
from pipeline.zarr.marks import FORMAT

# The source is in memory and immutable, so that no key holds a path or a file's time, and no later plan looks for it.
CATALOG = """\
stages:
  raw: {use: fetch, url: "memory://format/air.nc", immutable: true, partition_rows: 16}
  parts: {use: split, input: raw, fractions: {train: 0.75, test: 0.25}}
  scaled: {use: normalize, input: parts}
  tokens: {use: tokenize, input: scaled, size: {lon: 3}}
  model:
    use: train
    input: tokens
    task: {use: forecast, history: 2}
    model: {use: token_transformer, width: 8, depth: 1, heads: 2}
    optimizer: {use: adamw, lr: 0.01}
    batch_size: 4
    steps: 4
  scores: {use: evaluate, input: model, metrics: [rmse], baselines: [persistence]}
  interrupted:
    use: train
    input: tokens
    task: {use: forecast, history: 2}
    model: {use: token_transformer, width: 8, depth: 1, heads: 2}
    optimizer: {use: adamw, lr: 0.01}
    scheduler: cosine
    batch_size: 4
    steps: 8
    seed: 1
    log_every: 1
    checkpoint: {every_steps: 4}
"""


# Crops of a regional grid, and the jobs that leave zarr groups.
CROPS = """\
stages:
  raw: {use: fetch, url: "memory://format/air.nc", immutable: true}
  parts: {use: split, input: raw, fractions: {train: 0.5, val: 0.25, test: 0.25}}
  scaled: {use: normalize, input: parts}
  model: &model
    use: train
    input: scaled
    task:
      use: masked_tokens
      window: 2
      token: {time: 1, lat: 2, lon: 2}
      crop: {lat: 2, lon: 4}
      mask: {use: forecast, slices: 1}
    model: {use: multi_field_transformer, width: 20, heads: 2, encoder: 1, decoder: 1, members: 2}
    optimizer: {use: adamw, lr: 0.01}
    batch_size: 4
    steps: 1
  ahead: {use: predict, input: model}
  normals: {use: climatology, input: parts}
  interrupted:
    <<: *model
    steps: 8
    seed: 1
    log_every: 1
    checkpoint: {every_steps: 4}
"""


def fill(folder, scratch, text, data, last_stages):
    data.to_netcdf(folder / "air.nc", format="NETCDF3_64BIT")
    fsspec.filesystem("memory").pipe_file("/format/air.nc", (folder / "air.nc").read_bytes())
    (folder / "catalog.yaml").write_text(text)
    catalog = Catalog.load(folder / "catalog.yaml")
    for name in last_stages:
        run(catalog[name])
    finished = run(catalog["model"])
    try:
        run(catalog["interrupted"], listeners=[crash_at(6)])
    except StageError as error:
        if not isinstance(error.__cause__, Crash):
            raise
    straight = run(catalog["interrupted"], cache=scratch)
    predictions = {"model": load_model(finished.url)(data), "interrupted": load_model(straight.url)(data)}
    np.savez(folder / "predictions.npz", **{name: own.air.values for name, own in predictions.items()})


def pack(folder, target):
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            content = path.read_bytes()
            for place in (folder.parent, ROOT, sys.prefix, f"{Path.home()}/"):
                assert os.fsencode(place) not in content, f"{path} names {place}"
            archive.writestr(zipfile.ZipInfo(path.relative_to(folder).as_posix()), content, zipfile.ZIP_DEFLATED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true")
    replace = parser.parse_args().replace
    region = weather(32, lat=4, lon=8).assign_coords(lon=("lon", 5.0 * np.arange(8), {"units": "degrees_east"}))
    projects = {"": (CATALOG, weather(32), ["scores"]), "-crops": (CROPS, region, ["ahead", "normals"])}
    for suffix, project in projects.items():
        target = ROOT / "tests" / "data" / f"format-{FORMAT}{suffix}.zip"
        if target.exists() and not replace:
            print(f"{target.name} exists; a new format needs a higher FORMAT")
            continue
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch("socket.gethostname", return_value="host"),
            mock.patch("platform.platform", return_value="platform"),
            mock.patch("pipeline.training.records._processor", return_value="processor"),
        ):
            (folder := Path(scratch, "project")).mkdir()
            fill(folder, Path(scratch, "straight"), *project)
            pack(folder, target)
        print(f"Wrote {target.name}, {target.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
