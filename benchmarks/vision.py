"""MNIST by `catalogs/mnist.yaml`, dense and pruned, on all 10,000 test images.

Sparsity is counted in the saved weights, and accuracy from the saved predictions and the labels' own file.
"""

from __future__ import annotations

import argparse
import gzip
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy
import xarray as xr

from pipeline import Catalog, Result, run
from stages import Evaluate, Prune

ROOT = Path(__file__).resolve().parents[1]
ACCURACY, SPARSITY, LOSS_IN_POINTS = 0.985, 0.8, 0.5


def _correct(scores: Result, labels: np.ndarray) -> int:
    correct = int((xr.open_zarr(f"{scores.url}/predictions.zarr").label.values == labels).sum())
    if (scores.metrics["samples"], round(scores.metrics["accuracy"] * len(labels))) != (len(labels), correct):
        sys.exit(f"the saved predictions have {correct} right, which is not what {scores.url} reports")
    return correct


def _sparsity(model: Result) -> float:
    weights = [w for w in safetensors.numpy.load_file(f"{model.url}/model.safetensors").values() if w.ndim > 1]
    return sum(int((w == 0).sum()) for w in weights) / sum(w.size for w in weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds images/mnist")
    parser.add_argument("--cache", help="keep the results here, as for `pipeline report`")
    arguments = parser.parse_args()
    folder = arguments.data.absolute() / "images/mnist"
    if not (file := folder / "t10k-labels-idx1-ubyte.gz").is_file():
        sys.exit(f"MNIST's four gzipped IDX files are not in {folder}; name another place with --data")
    labels = np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=8)
    catalog = Catalog.load(ROOT / "catalogs/mnist.yaml", set={"data": str(folder)})
    by_gradient = Prune(**{**dict(catalog["pruned"]), "importance": "gradient"})
    cases = {
        "dense": catalog["scores"],
        "pruned by magnitude": catalog["pruned_scores"],
        "pruned by gradient": Evaluate(input=by_gradient),
    }
    print("| Model | Sparsity | Test accuracy | Target | Met | CPU seconds |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        dense = None
        for name, scores in cases.items():
            start = time.process_time()
            model, scored = (run(stage, cache=arguments.cache or scratch) for stage in (scores.input, scores))
            seconds, correct, sparsity = time.process_time() - start, _correct(scored, labels), _sparsity(model)
            if dense is None:
                dense, target, met = correct, f"at least {ACCURACY:.1%}", correct >= ACCURACY * len(labels)
            else:
                target = f"{SPARSITY:.0%} sparse, at most {LOSS_IN_POINTS} points below dense"
                met = sparsity >= SPARSITY and 100 * (dense - correct) <= LOSS_IN_POINTS * len(labels)
            cells = [name, f"{sparsity:.1%}", f"{correct / len(labels):.2%}", target, "yes" if met else "NO"]
            print(f"| {' | '.join(cells)} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
