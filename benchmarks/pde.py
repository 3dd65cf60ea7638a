"""The PDE catalogs against their targets, on held-out data: `python -m benchmarks.pde [PART...] [--data FOLDER]`.

The autoencoder's file is simulated, written in PDEBench's layout, and read from MinIO, which holds its cache too.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks import servers
from benchmarks.tables import Target, print_table, print_targets
from pipeline import Catalog, run
from stages import Evaluate, Select, Train

ROOT = Path(__file__).resolve().parents[1]
Found = tuple[list[list[str]], list[Target]]
"""Rows of a figure's name, the baselines and the model's figure; and the targets."""


def autoencoder(data: Path, scratch: Path) -> Found:
    import s3fs

    with servers.minio(scratch / "minio"):
        s3fs.S3FileSystem().call_s3("create_bucket", Bucket="pde")
        written = run(Catalog.load(ROOT / "examples/diffusion-reaction.yaml")["hdf5"], cache="s3://pde/simulated")
        catalog = Catalog.load(ROOT / "catalogs/pde-autoencoder.yaml", set={"data": written.details["file"]})
        result = run(catalog["scores"], cache="s3://pde/cache")
        rollout = run(catalog["rollout"], cache="s3://pde/cache").metrics
    ratio = result.stages["model"].metrics["val/compression"]
    ours, cubic, ideal = (result.metrics[f"{who}data/nrmse"] for who in ("", "resampled/", "band_limited/"))
    ahead, still = (
        ", ".join(f"{rollout[f'{who}data/lead={lead}/nrmse']:.3f}" for lead in (1, 8)) for who in ("", "persistence/")
    )
    rows = [
        [f"nRMSE at {ratio:g}x compression", f"`resampled` {cubic:.3f}, `band_limited` {ideal:.3f}", f"{ours:.3f}"],
        ["Latent roll-out at steps 1 and 8", f"persistence {still}", ahead],
    ]
    return rows, [
        ("Compresses at least 8x", f"{ratio:g}x", ratio >= 8),
        ("Beats cubic down- and up-sampling", f"{ours:.4f} against {cubic:.4f}", ours < cubic),
    ]


def darcy(data: Path, scratch: Path) -> Found:
    catalog = Catalog.load(ROOT / "catalogs/darcy.yaml", set={"data": str(data / "pde/darcy")})
    scores = run(catalog["scores"], cache=scratch).metrics
    ours, mean = scores["y/relative_l2"], scores["climatology/y/relative_l2"]
    row = [f"Relative L2, {scores['samples']} samples", f"training mean {mean:.3f}", f"{ours:.3f}"]
    return [row], [("Darcy's relative L2 is at most 0.12", f"{ours:.4f}", ours <= 0.12)]


def burgers(data: Path, scratch: Path) -> Found:
    catalog = Catalog.load(ROOT / "catalogs/burgers.yaml", set={"data": str(data / "pde/burgers_lowres.pt")})
    scores = run(catalog["scores"], cache=scratch).metrics
    ours, still = ([scores[f"{who}output/lead={lead}/nrmse"] for lead in range(1, 17)] for who in ("", "persistence/"))
    wins = sum(own < other for own, other in zip(ours, still, strict=True))
    # The same recipe on every other point, scored on the grid that it never saw.
    scaled = catalog["scaled"]
    coarse = scaled.model_copy(update={"input": Select(input=scaled.input, where={"x": {"every": 2}})})
    model = Train(**{**dict(catalog["model"]), "input": coarse})
    finer = Evaluate(**{**dict(catalog["scores"]), "input": model, "data": scaled.input})
    rows = [
        [
            f"nRMSE at steps 1 and 16, {scores['samples']} trajectories",
            f"persistence {still[0]:.3f}, {still[-1]:.3f}",
            f"{ours[0]:.4f}, {ours[-1]:.4f}",
        ],
        ["nRMSE over all steps", "", f"{scores['output/nrmse']:.4f}"],
        ["The same, trained on every other point", "", f"{run(finer, cache=scratch).metrics['output/nrmse']:.3f}"],
    ]
    return rows, [("Burgers' roll-out beats persistence at every step", f"{wins} of 16", wins == 16)]


PARTS = {part.__name__: part for part in (darcy, burgers, autoencoder)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="the folder that holds pde/")
    arguments = parser.parse_args()
    parts = arguments.parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part '{unknown.pop()}'; choose from {', '.join(PARTS)}")
    if set(parts) - {"autoencoder"} and not (arguments.data / "pde").is_dir():
        raise SystemExit(f"{arguments.data} has no pde/ with darcy/ and burgers_lowres.pt; name the folder with --data")
    table, targets = [], []
    for name in parts:
        wall, cpu = time.perf_counter(), time.process_time()
        with tempfile.TemporaryDirectory() as scratch:
            (first, *others), own_targets = PARTS[name](arguments.data.absolute(), Path(scratch))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        table += [[name.capitalize(), *first, f"{cpu:.0f} s"], *(["", *row, ""] for row in others)]
        targets += [*own_targets, (f"{name.capitalize()} takes at most 600 s", f"{wall:.0f} s", wall <= 600)]
    print_table(["Catalog", "Figure", "Baseline", "Model", "Time"], table, labels=3)
    print_targets(targets)


if __name__ == "__main__":
    main()
