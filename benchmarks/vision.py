"""The catalogs that classify and segment images, on held-out data.

python -m benchmarks.vision [CASE ...] [--data FOLDER] [--cache FOLDER]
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

from benchmarks.tables import print_table, print_targets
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


def mnist(data: Path, cache: Path) -> None:
    """Sparsity is counted in the saved weights, and accuracy from the saved predictions and the labels' own file."""
    folder = data / "images/mnist"
    if not (file := folder / "t10k-labels-idx1-ubyte.gz").is_file():
        sys.exit(f"MNIST's four gzipped IDX files are not in {folder}; name another place with --data")
    labels = np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=8)
    catalog = Catalog.load(ROOT / "catalogs/mnist.yaml", set={"data": str(folder)})
    by_gradient = Prune(**{**dict(catalog["pruned"]), "importance": "gradient"})
    cases = {
        "Dense": catalog["scores"],
        "Pruned by magnitude": catalog["pruned_scores"],
        "Pruned by gradient": Evaluate(input=by_gradient),
    }
    rows, targets, dense = [], [], None
    for name, scores in cases.items():
        started = time.process_time()
        model, scored = (run(stage, cache=cache) for stage in (scores.input, scores))
        seconds, correct, sparsity = time.process_time() - started, _correct(scored, labels), _sparsity(model)
        accuracy = f"{correct / len(labels):.2%}"
        rows.append([name, accuracy, f"{seconds:.0f} s"])
        if dense is None:
            dense = correct
            targets.append((f"{name}: at least {ACCURACY:.1%}", accuracy, correct >= ACCURACY * len(labels)))
        else:
            asked = f"{name}: {SPARSITY:.0%} sparse, at most {LOSS_IN_POINTS} points below dense"
            met = sparsity >= SPARSITY and 100 * (dense - correct) <= LOSS_IN_POINTS * len(labels)
            targets.append((asked, f"{sparsity:.1%} sparse, {accuracy}", met))
    print_table(["Model", "Accuracy", "Time"], rows)
    print_targets(targets)


def shufflenet(data: Path, cache: Path) -> None:
    scores = run(Catalog.load(ROOT / "catalogs/shufflenet.yaml")["scores"], cache=cache).metrics
    right = f"{scores['accuracy'] * scores['samples']:.0f} of its {scores['samples']} test images right"
    print(f"`shufflenet.yaml` gets {right}, with an AUC of {scores['auc']:.3f}.\n")


def finetune(data: Path, cache: Path) -> None:
    """It downloads DINOv2's weights from the Hugging Face hub."""
    catalog = Catalog.load(ROOT / "examples/finetune.yaml")
    tuned, scratch = (run(catalog[name], cache=cache).metrics for name in ("scores", "scratch_scores"))
    print(f"`finetune.yaml` gets {tuned['accuracy']:.0%} of {tuned['samples']} others right.")
    print(f"From scratch, the same network gets {scratch['accuracy']:.0%}.\n")


def hippocampus(data: Path, cache: Path) -> None:
    catalog = Catalog.load(ROOT / "catalogs/hippocampus.yaml", set={"data": str(data / "volumes/msd_hippocampus")})
    started = time.process_time()
    test, val = (run(Evaluate(input=catalog["model"], split=split), cache=cache).metrics for split in ("test", "val"))
    print(f"`hippocampus.yaml` takes {(time.process_time() - started) / 60:.0f} minutes.")
    print(
        f"The {test['samples']} test volumes have a Dice score of {test['dice']:.3f} and an IoU of {test['iou']:.3f}."
    )
    print(f"The settings were chosen on {val['samples']} validation volumes, which have {val['dice']:.3f}.\n")


CASES = {case.__name__: case for case in (mnist, shufflenet, finetune, hippocampus)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds images/ and volumes/")
    parser.add_argument("--cache", type=Path, help="keep the results here, as for `pipeline report`")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}")
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[name](arguments.data.absolute(), arguments.cache or Path(scratch))


if __name__ == "__main__":
    main()
