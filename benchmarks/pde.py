"""The PDE catalogs against their targets, on held-out data: `python -m benchmarks.pde [PART...] [--data FOLDER]`.

The autoencoder's file is simulated, written in PDEBench's layout, and read from MinIO, which holds its cache too.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import servers
from pipeline import Catalog, run
from stages import Evaluate, Select, Train

ROOT = Path(__file__).resolve().parents[1]
Row = tuple[str, str, str, bool | None]


def autoencoder(data: Path, scratch: Path) -> Iterator[Row]:
    import s3fs

    with servers.minio(scratch / "minio"):
        s3fs.S3FileSystem().call_s3("create_bucket", Bucket="pde")
        written = run(Catalog.load(ROOT / "examples/diffusion-reaction.yaml")["hdf5"], cache="s3://pde/simulated")
        catalog = Catalog.load(ROOT / "catalogs/pde-autoencoder.yaml", set={"data": written.details["file"]})
        result = run(catalog["scores"], cache="s3://pde/cache")
        scores, ratio = result.metrics, result.stages["model"].metrics["val/compression"]
        yield "compression", f"{ratio:g}x", "at least 8x", ratio >= 8
        ours, cubic = scores["data/nrmse"], scores["resampled/data/nrmse"]
        yield "nRMSE", f"{ours:.4f}", f"below cubic down- and up-sampling, {cubic:.4f}", ours < cubic
        yield "nRMSE of the ideal low-pass filter", f"{scores['band_limited/data/nrmse']:.4f}", "", None
        rollout = run(catalog["rollout"], cache="s3://pde/cache").metrics
        for lead in (1, 8):
            ours, still = (rollout[f"{who}data/lead={lead}/nrmse"] for who in ("", "persistence/"))
            yield f"nRMSE of the latent roll-out at step {lead}", f"{ours:.4f} (persistence {still:.4f})", "", None


def darcy(data: Path, scratch: Path) -> Iterator[Row]:
    catalog = Catalog.load(ROOT / "catalogs/darcy.yaml", set={"data": str(data / "pde/darcy")})
    scores = run(catalog["scores"], cache=scratch).metrics
    yield "relative L2", f"{scores['y/relative_l2']:.4f}", "at most 0.12", scores["y/relative_l2"] <= 0.12
    yield "relative L2 of the training mean", f"{scores['climatology/y/relative_l2']:.4f}", "", None


def burgers(data: Path, scratch: Path) -> Iterator[Row]:
    catalog = Catalog.load(ROOT / "catalogs/burgers.yaml", set={"data": str(data / "pde/burgers_lowres.pt")})
    scores = run(catalog["scores"], cache=scratch).metrics
    pairs = [[scores[f"{who}output/lead={lead}/nrmse"] for who in ("", "persistence/")] for lead in range(1, 17)]
    wins = sum(ours < still for ours, still in pairs)
    yield "steps at which the roll-out beats persistence", f"{wins} of 16", "all", wins == 16
    for lead in (1, 16):
        yield f"nRMSE at step {lead}", "{:.4f} (persistence {:.4f})".format(*pairs[lead - 1]), "", None
    yield "nRMSE over all steps", f"{scores['output/nrmse']:.4f}", "", None
    # The same recipe on every other point, scored on the grid that it never saw.
    scaled = catalog["scaled"]
    coarse = scaled.model_copy(update={"input": Select(input=scaled.input, where={"x": {"every": 2}})})
    model = Train(**{**dict(catalog["model"]), "input": coarse})
    finer = Evaluate(**{**dict(catalog["scores"]), "input": model, "data": scaled.input})
    yield (
        "the same, trained on 8 points and scored on 16",
        f"{run(finer, cache=scratch).metrics['output/nrmse']:.4f}",
        "",
        None,
    )


PARTS = {part.__name__: part for part in (autoencoder, darcy, burgers)}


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
    print("| Catalog | Figure | Measured | Target | Met |\n|---|---|---|---|---|")
    for name in parts:
        started, busy = time.perf_counter(), time.process_time()
        with tempfile.TemporaryDirectory() as scratch:
            for figure, measured, target, met in PARTS[name](arguments.data.absolute(), Path(scratch)):
                verdict = {True: "yes", False: "NO", None: ""}[met]
                print(f"| {name} | {figure} | {measured} | {target} | {verdict} |", flush=True)
        wall, cpu = time.perf_counter() - started, time.process_time() - busy
        verdict = "yes" if wall <= 600 else "NO"
        print(f"| {name} | time | {wall:.0f} s ({cpu:.0f} s of CPU) | at most 600 s | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
