"""A U-Net that is trained on crops of five TerraMesh scenes maps the land cover of a far larger mosaic of them."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import rasterio
import torch
from rasterio.windows import Window

from pipeline import load_model
from stress.case import Peaks, require
from stress.scale import run_under_cap

SCENES = Path(__file__).resolve().parents[2] / "shared/data/rasters/terramesh"
MOST_MEMORY = 1.5e9
SCENE = 224
OVERLAP = 12  # this U-Net looks 10 pixels far, so its tiles must give just what one pass over a window gives
TRANSFORM, PROJECTION = rasterio.Affine(10, 0, 300_000, 0, -10, 5_200_000), 32633
_LEAST_ACCURACY = 0.6  # the commonest class covers 0.35
_LEAST_AGREEMENT = 0.9999

CATALOG = f"""
stages:
  raw: {{use: fetch, url: "{SCENES}", patterns: {{bands: "S2L2A/{{name}}", cover: "LULC/{{name}}"}}}}
  scaled: {{use: normalize, input: raw}}
  model:
    use: train
    input: scaled
    task: {{use: segment, label: cover, crop: {{y: 32, x: 32}}}}
    model: {{use: unet, width: 8, depth: 1, norm: none}}
    optimizer: {{use: adamw, lr: 1e-2}}
    scheduler: cosine
    batch_size: 16
    steps: 600
  mosaic: {{use: fetch, url: mosaic.tif, patterns: {{bands: "{{name}}"}}}}
  map:
    use: predict
    input: model
    data: mosaic
    task: {{use: segment, crop: {{y: 192, x: 192}}, overlap: {OVERLAP}, blend: 0}}
"""


def _scenes(kind: str) -> np.ndarray:
    found = []
    for path in sorted((SCENES / kind).glob("*.tif")):
        with rasterio.open(path) as file:
            found.append(file.read())
    return np.stack(found)


def _strip(scenes: np.ndarray, top: int, side: int) -> np.ndarray:
    """A row of scenes, in an order of its own."""
    chosen = np.random.default_rng(top).integers(len(scenes), size=-(-side // SCENE))
    return np.concatenate(scenes[chosen], axis=2)[:, : side - top, :side]


def _write_mosaic(path: Path, side: int) -> None:
    bands = _scenes("S2L2A")
    profile = {"count": bands.shape[1], "dtype": bands.dtype, "height": side, "width": side}
    profile |= {"crs": f"EPSG:{PROJECTION}", "transform": TRANSFORM, "tiled": True}
    with rasterio.open(path, "w", driver="GTiff", blockxsize=SCENE, blockysize=SCENE, **profile) as file:
        for top in range(0, side, SCENE):
            strip = _strip(bands, top, side)
            file.write(strip, window=Window(0, top, side, strip.shape[1]))


def _in_one_pass(model_url: str, mosaic: Path, window: Window) -> np.ndarray:
    """The bare network's classes for a window, which is scaled here by numpy."""
    model, bands = load_model(model_url), _scenes("S2L2A").astype(np.float64)
    mean, spread = (figure(bands, axis=(0, 2, 3), keepdims=True) for figure in (np.mean, np.std))
    with rasterio.open(mosaic) as file, torch.no_grad():
        logits = model.module(torch.tensor((file.read(window=window) - mean) / spread))
    return np.array(model.spec.extras["classes"])[logits[0].argmax(0)]


def main(parent: Path, peaks: Peaks, side: int = 10_000) -> str:
    if not SCENES.exists():
        return "skipped, since ../shared is absent"
    folder = parent / "mosaic"
    folder.mkdir()
    _write_mosaic(folder / "mosaic.tif", side)
    (folder / "catalog.yaml").write_text(CATALOG)
    stages, seconds, peak = run_under_cap(folder / "catalog.yaml", gigabytes=5)

    cover, right = _scenes("LULC"), 0
    window, inner = Window(side - 1200, side - 1200, 1200, 1200), np.s_[OVERLAP:, OVERLAP:]
    with rasterio.open(f"{stages['map']['url']}/files/cover/mosaic.tif") as file:
        place = (file.shape, file.crs.to_epsg(), file.transform)
        require(place == ((side, side), PROJECTION, TRANSFORM), "the map lies on top of the mosaic")
        for top in range(0, side, SCENE):
            truth = _strip(cover, top, side)
            right += int((file.read(window=Window(0, top, side, truth.shape[1])) == truth).sum())
        corner = file.read(1, window=window)
    agreement = (corner == _in_one_pass(stages["model"]["url"], folder / "mosaic.tif", window))[inner].mean()
    shutil.rmtree(folder)

    found = f"{side:,} x {side:,}: {seconds:.0f} s, peak {peak / 1e9:.2f} GB; {right / side**2:.1%} right"
    title = f"Masks for a GeoTIFF of {side:,} x {side:,} pixels and 12 bands, in {seconds:.0f} s"
    peaks.append([title, "", f"{peak / 1e9:.2f} GB"])
    require(agreement >= _LEAST_AGREEMENT, f"there are no seams: {agreement:.4%} of a window agree with one pass")
    require(right / side**2 >= _LEAST_ACCURACY, f"the map shows the land cover: {found}")
    require(peak < MOST_MEMORY, f"memory stays under 1.5 GB: {found}")
    return found
