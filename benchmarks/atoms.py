"""Potentials on DeePMD-kit's water: the neighbour statistics, accuracy, the time of a step, and compression.

Every part runs `catalogs/water.yaml`. The peer is `dp train` in an environment of its own, on each of its backends.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch  # noqa: F401 - it counts the cores once, as it loads, so that must be before any are pinned

from pipeline import Catalog, Storage, events, run
from stages.atoms.frames import Configuration

ROOT = Path(__file__).resolve().parents[1]
CATALOG = ROOT / "catalogs/water.yaml"
PARTS = ("statistics", "step", "accuracy", "compression")
SEEDS = (0, 1, 2)
STEPS, STRETCH = 1000, 10
"""The length of the timed run, and the steps between two readings of the clock."""
BACKENDS = {
    "torch": ("--pt", {}),
    "TensorFlow": ("--tf", {}),
    "TensorFlow with XLA": ("--tf", {"DP_JIT": "1"}),
}


def add_places(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared/data", help="holds deepmd/water")
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv-deepmd", help="deepmd-kit's environment")


def water_in(data: Path) -> Path:
    if not (water := data.absolute() / "deepmd/water").is_dir():
        sys.exit(f"there is no {water}: copy examples/water/data of deepmd-kit's repository there, or pass --data")
    return water


def validation_frames(water: Path) -> list[Configuration]:
    elements = ["OH"[kind] for kind in np.loadtxt(water / "data_3/type.raw", int)]
    coords, boxes = (np.load(water / f"data_3/set.000/{name}.npy").astype(float) for name in ("coord", "box"))
    return [
        Configuration(coord.reshape(-1, 3), elements, box.reshape(3, 3))
        for coord, box in zip(coords, boxes, strict=True)
    ]


def reference(water: Path, steps: int, **changes: Any) -> Catalog:
    """The catalog with the settings of DeePMD-kit's example, whose schedule of a million steps is cut short."""
    train = {
        "steps": steps,
        "batch_size": 1,
        "resources.ranks": 1,
        "log_validation": 0,
        "scheduler": {"use": "exponential_decay", "floor": 3.51e-5 ** (steps / 1e6)} if steps > 5000 else "constant",
        **changes,
    }
    settings = {f"stages.model.{name}": value for name, value in train.items()}
    return Catalog.load(CATALOG, {"data": str(water), "stages.stats.sel": [46, 92], **settings})


def peer_input(water: Path, steps: int) -> dict[str, Any]:
    descriptor = {"type": "se_e2_a", "sel": [46, 92], "rcut_smth": 0.5, "rcut": 6.0, "neuron": [25, 50, 100]}
    descriptor |= {"axis_neuron": 16, "type_one_side": True, "precision": "float64"}
    fitting = {"neuron": [240, 240, 240], "resnet_dt": True, "precision": "float64"}
    data = {"systems": [str(water / f"data_{i}") for i in range(3)], "batch_size": 1}
    return {
        "model": {"type_map": ["O", "H"], "descriptor": descriptor, "fitting_net": fitting, "data_stat_nbatch": 1},
        "learning_rate": {"type": "exp", "start_lr": 1e-3, "stop_lr": 9e-4},
        "loss": {"type": "ener", "start_pref_e": 0.02, "limit_pref_e": 1, "start_pref_f": 1000, "limit_pref_f": 1},
        "training": {"training_data": data, "numb_steps": steps, "disp_freq": STRETCH, "seed": 1},
    }


def measure_statistics(water: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "pipeline", "run", str(CATALOG), "stats", "--json"]
        start = time.perf_counter()
        done = subprocess.run([*command, "--cache", cache, "--set", f"data={water}"], capture_output=True, check=True)
        seconds = time.perf_counter() - start
    found = json.loads(done.stdout)["stages"]["stats"]["metrics"]
    print(f"| Least distance, Å | {found['min_distance']:.6f} | 0.885439 |")
    print(f"| Most neighbours, O and H | {found['max_neighbors/O']}, {found['max_neighbors/H']} | 38, 72 |")
    print(f"| `sel: auto` | {found['sel/O']}, {found['sel/H']} | 44, 80 |")
    print(f"| The whole command for those, with an empty cache, s | {seconds:.2f} | under 3 |")


@contextlib.contextmanager
def pinned(cores: int) -> Iterator[None]:
    """Keep this process's threads, and the processes that it starts, on some cores."""

    def allow(numbers: list[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), numbers)

    before = sorted(os.sched_getaffinity(0))
    allow(before[:cores])
    try:
        yield
    finally:
        allow(before)


def our_steps(water: Path, cores: int, cache: str) -> list[float]:
    """The seconds of a step in each stretch of a whole run, with the loader, the optimizer and the log."""
    marks = []

    def listen(event: events.Event) -> None:
        if isinstance(event, events.TrainingStarted | events.StepsLogged):
            marks.append(time.perf_counter())

    changes = {"log_every": STRETCH, "resources.threads": cores, "validation": None, "seed": cores - 1}
    run(reference(water, STEPS, **changes)["model"], cache=cache, listeners=[listen])
    return [(b - a) / STRETCH for a, b in itertools.pairwise(marks)]


def peer_step(water: Path, cores: int, peer: Path, backend: str, steps: int) -> float:
    """Seconds, by its own log. Its first stretch, in which it compiles, is left out."""
    flag, variables = BACKENDS[backend]
    threads = ("OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS")
    environment = {**os.environ, **dict.fromkeys(threads, str(cores)), **variables, "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.json").write_text(json.dumps(peer_input(water, steps)))
        command = [str(peer / "bin/dp"), flag, "train", "input.json", "--skip-neighbor-stat"]
        try:
            log = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True, check=True
            ).stderr
        except (OSError, subprocess.CalledProcessError) as error:
            cause = str(getattr(error, "stderr", error))[-2000:]
            sys.exit(f"deepmd-kit on {backend} cannot run: {cause}\ncheck --peer, or leave it out of --backends")
    stretches = re.findall(r"atch +(\d+): total wall time = ([\d.]+) s", log)
    return statistics.median(float(seconds) for step, seconds in stretches if int(step) > STRETCH) / STRETCH


def measure_step(water: Path, cores: int, options: argparse.Namespace, cache: str) -> None:
    with pinned(cores):
        stretches = our_steps(water, cores, cache)
        ours, tenth = statistics.mean(stretches), len(stretches) // 10
        first, last = (statistics.mean(part) * 1e3 for part in (stretches[:tenth], stretches[-tenth:]))
        found = f"{ours * 1e3:.0f} ({first:.0f}, {last:.0f})"
        print(f"| A step on {cores} core(s), ms: mean of {STEPS:,} (of the first and last tenth) | {found} | |")
        for name in options.backends:
            seconds = peer_step(water, cores, options.peer.absolute(), name, options.peer_steps)
            print(f"| ... over deepmd-kit's {seconds * 1e3:.0f} ms ({name}) | {ours / seconds:.2f} | at most 0.3 |")


def measure_accuracy(water: Path, cache: str) -> None:
    errors = [
        run(reference(water, 250, seed=seed)["model"], cache=cache).metrics["val/force_mse"] ** 0.5 for seed in SEEDS
    ]
    found = f"{statistics.median(errors):.3f} ({', '.join(f'{error:.3f}' for error in errors)})"
    print(f"| Validation force RMSE after 250 steps, eV/Å: median (seeds) | {found} | at most 0.28 |")


def measure_compression(water: Path, cache: str) -> None:
    catalog = reference(water, 250, seed=SEEDS[0])
    compare_models(water, *(run(catalog[name], cache=cache).url for name in ("frozen", "compressed")))


def compare_models(water: Path, *urls: str) -> None:
    """An original and its compressed form, in turns, on the validation frames."""
    from stages.atoms.frozen import Frozen

    models = [Frozen.read(Storage(), url) for url in urls]
    frames = validation_frames(water)
    seconds, worst = np.zeros((len(frames), 2)), 0.0
    for row, atoms in enumerate(frames):
        batch, forces = models[0].batch(atoms), []
        for column, model in enumerate(models):
            start = time.perf_counter()
            forces.append(model.module.requires_grad_(False)(batch)["force"])
            seconds[row, column] = time.perf_counter() - start
        worst = max(worst, float((forces[0] - forces[1]).abs().max()))
    original, compressed = np.median(seconds, axis=0)
    print(f"| Compressed: largest change of a force, eV/Å | {worst:.0e} | at most 1e-6 |")
    print(f"| ... its time over the original's {original * 1e3:.1f} ms | {compressed / original:.2f} | under 1 |")


def print_curve(folder: str) -> None:
    print("| Steps | Validation force RMSE, eV/Å | Energy RMSE, meV an atom |\n|---|---|---|")
    for line in map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()):
        if "val/force_mse" in line:
            print(
                f"| {line['step']:,} | {line['val/force_mse'] ** 0.5:.3f} | {line['val/energy_mse'] ** 0.5 * 1e3:.1f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_places(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--backends", nargs="*", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--peer-steps", type=int, default=100, help="its steps all cost the same, so fewer will do")
    parser.add_argument("--cache", help="keeps the trained models; by default a temporary one")
    parser.add_argument("--curve", action="store_true", help="instead, train for 10,000 steps")
    options = parser.parse_args()
    water = water_in(options.data)
    with tempfile.TemporaryDirectory() as fresh:
        cache = options.cache or fresh
        if options.curve:
            catalog = reference(water, 10_000, sampler={"use": "systems", "steps": 1000})
            return print_curve(run(catalog["model"], cache=cache).url)
        print("| Measure | Found | Target |\n|---|---|---|", flush=True)
        if "statistics" in options.parts:
            measure_statistics(water)
        if "step" in options.parts:
            for cores in options.cores:
                measure_step(water, cores, options, fresh)
        if "accuracy" in options.parts:
            measure_accuracy(water, cache)
        if "compression" in options.parts:
            measure_compression(water, cache)
    return None


if __name__ == "__main__":
    main()
