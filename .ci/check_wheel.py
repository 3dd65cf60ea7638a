"""Tries a wheel as a user gets it: outside the checkout, beside its declared dependencies and nothing else.

    python .ci/check_wheel.py dist/chunkline-*.whl

Installing those dependencies again would take minutes, so their files are linked from this environment into a new one.
"""

import ast
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {"pipeline": "pipeline", "stages": "stages", "catalogs": "chunkline_catalogs"}
DEVELOPERS_EXTRAS = {"bench", "dev"}

NOTICES = "THIRD-PARTY-NOTICES.txt"
LINKED = ["c-blosc2", "FastLZ", "bitshuffle", "LZ4", "zstd", "divsufsort", "xxHash", "zlib-ng", "zfp"]
"""What blosc2's libblosc2.a is made of, as `ar t` shows. The package has the notice of none but the first."""

IMPORT_EVERYTHING = """
import importlib, importlib.metadata, pkgutil, sys
import pipeline, pipeline.core._compiled, stages

assert pipeline.__file__.startswith(sys.prefix), pipeline.__file__
for package in (pipeline, stages):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        try:
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)
        except pipeline.ConfigError as error:
            assert "pip install 'chunkline[" in str(error), error
for point in importlib.metadata.distribution("chunkline").entry_points:
    point.load()
"""

NEEDS = {
    "ase": "pipeline inspect one.xyz --set format=extxyz",
    "atoms": "pipeline run atoms.yaml",
    "finetune": "pipeline run catalog.yaml --set stages.model.lora.layers=[head]",
    "gcs": "pipeline inspect gs://bucket/a.zarr --storage token=anon --storage endpoint_url=http://127.0.0.1:1",
    "geotiff": "pipeline inspect one.tif --set format=geotiff",
    "graph": "python stations.py",
    "grib": "pipeline inspect one.grib",
    "icechunk": "pipeline plan catalog.yaml --set stages.raw.url=repository",
    "images": "pipeline inspect one.tif",
    "lightning": "python evaluator.py",
    "matlab": "pipeline inspect one.mat",
    "nifti": "pipeline inspect one.tif --set format=nifti",
    "parquet": "pipeline plan references.yaml",
    "slurm": "pipeline run catalog.yaml raw --cache other --scheduler slurm",
    "tensorboard": "pipeline plan catalog.yaml --set stages.model.trackers=tensorboard",
    "wandb": "pipeline plan catalog.yaml --set stages.model.trackers=wandb",
}
"""For each extra, a command that cannot work without it."""

ARRAY = {"zarr_format": 2, "shape": [2], "chunks": [2], "dtype": "<f4", "order": "C"}
ARRAY |= dict.fromkeys(["compressor", "filters", "fill_value"])
REFERENCED = {".zgroup": {"zarr_format": 2}, "u/.zarray": ARRAY, "u/.zattrs": {"_ARRAY_DIMENSIONS": ["sample"]}}
INPUTS = {
    "repository/repo": "ICE\N{ICE CUBE}CHUNK".encode(),
    "references/.zmetadata": json.dumps({"record_size": 10, "metadata": REFERENCED}).encode(),
    "references.yaml": b"stages: {raw: {use: fetch, url: references}}",
    "one.xyz": b"1\n\nH 0 0 0\n",
    "one.grib": b"GRIB\0\0\x34\x01" + b"\0\0\x1c".ljust(28, b"\0") + b"\0\0\x0c".ljust(12, b"\0") + b"7777",
    "one.tif": b"II*\0\x08\0\0\0" + bytes(6),
    "one.mat": b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\x01IM",
    "evaluator.py": b"import pipeline; pipeline.LightningEvaluator(None, None, {})",
    "stations.py": b"""
import numpy as np, pipeline, stages, xarray as xr
places = {"lat": ("station", np.arange(8.0)), "lon": ("station", np.arange(8.0))}
data = xr.Dataset({"u": (("time", "station"), np.eye(8))}, places)
pipeline.run(stages.Train(input=data, task="forecast", model="graph_network", steps=1))
""",
    "pair/type.raw": b"0 0",
    "pair/type_map.raw": b"H",
    "pair/coord.raw": b"0 0 0 1 0 0",
    "pair/box.raw": b"9 0 0 0 9 0 0 0 9",
    "atoms.yaml": b"""
stages:
  frames: {use: fetch, format: deepmd, url: pair}
  stats: {use: neighbor_stats, input: frames, rcut: 2}
""",
}


def check_files(wheel: zipfile.ZipFile) -> None:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *FOLDERS]
    ours = subprocess.run(listing, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    expected = {f"{FOLDERS[folder]}/{rest}" for folder, rest in (name.split("/", 1) for name in ours)}
    expected.add("pipeline/core/_compiled.abi3.so")
    found = {name for name in wheel.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    require(
        found == expected, f"the wheel lacks {sorted(expected - found)} and has too many: {sorted(found - expected)}"
    )


def check_notices(about: metadata.Distribution) -> None:
    """The licences of what the core links ask that their text goes with every copy."""
    notices = about.read_text(f"licenses/{NOTICES}") or ""
    lacking = [library for library in LINKED if f"= {library} =" not in notices]
    require(not lacking, f"the wheel lacks the licences of {lacking}, which belong in {NOTICES}")
    blosc2 = "blosc2 " + metadata.version("blosc2").rpartition(".")[0]
    require(f"{blosc2}," in notices, f"{NOTICES} is not of {blosc2}: see whether that links further libraries")


def check_imports(wheel: zipfile.ZipFile, requirements: list[Requirement], extras: set[str]) -> None:
    """Running finds only some of the imports inside functions, and none that a dependency happens to bring along."""
    declared = {canonicalize_name(wanted.name) for wanted in requirements if applies(wanted, extras)}
    providers = metadata.packages_distributions()
    for name in filter(lambda name: name.endswith(".py"), wheel.namelist()):
        for node in ast.walk(ast.parse(wheel.read(name))):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            for top in {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, *FOLDERS}:
                known = declared & {canonicalize_name(provider) for provider in providers.get(top, [])}
                require(bool(known), f"{name} imports {top}, which pyproject.toml does not declare")


def applies(requirement: Requirement, extras: Iterable[str]) -> bool:
    return not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ["", *extras])


def dependencies(requirements: list[Requirement]) -> set[str]:
    """What pip would install for these, without extras."""
    pending, seen = [wanted for wanted in requirements if applies(wanted, ())], set()
    while pending:
        wanted = pending.pop()
        if (key := (canonicalize_name(wanted.name), frozenset(wanted.extras))) not in seen:
            seen.add(key)
            further = map(Requirement, metadata.requires(wanted.name) or [])
            pending += [requirement for requirement in further if applies(requirement, wanted.extras)]
    return {name for name, _ in seen}


def install(wheel: Path, requirements: list[Requirement], home: Path) -> None:
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    for name in dependencies(requirements):
        for file in metadata.files(name) or []:
            if ".." not in file.parts and not (site / file).is_symlink():
                (site / file).parent.mkdir(parents=True, exist_ok=True)
                (site / file).symlink_to(file.locate())
    pip = [sys.executable, "-m", "pip", "--python", str(home / "bin/python"), "--disable-pip-version-check"]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", "--no-index", str(wheel)], check=True)
    subprocess.run([*pip, "check"], check=True)


def check_use(home: Path, folder: Path, extras: set[str]) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def call(program: str, *arguments: str, fails: bool = False) -> str:
        command = [str(home / "bin" / program), *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        require(bool(done.returncode) == fails, f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stderr if fails else done.stdout

    call("python", "-c", IMPORT_EVERYTHING)
    call("pipeline", "init")
    short = ["catalog.yaml", "--set", "stages.model.epochs=1"]
    scores = json.loads(call("pipeline", "run", *short, "--json"))["stages"]["scores"]["metrics"]
    require(scores["air_temperature/rmse"] < scores["climatology/air_temperature/rmse"], f"the scores are {scores}")
    require("persistence" in call("pipeline", "report", *short, "--output", "-"), "the report has no scores")

    require(extras == set(NEEDS), f"NEEDS and pyproject.toml differ in the extras {extras ^ set(NEEDS)}")
    for name, content in INPUTS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    for extra, command in NEEDS.items():
        error = call(*command.split(), fails=True)
        require(f"pip install 'chunkline[{extra}]'" in error, f"`{command}` gives no line to install {extra}:\n{error}")


def require(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(f"check_wheel: {complaint}")


def main(path: Path) -> None:
    with zipfile.ZipFile(path) as wheel, tempfile.TemporaryDirectory() as scratch:
        (info,) = (item for item in zipfile.Path(wheel).iterdir() if item.name.endswith(".dist-info"))
        about = metadata.PathDistribution(info)
        requirements = [Requirement(text) for text in about.requires or []]
        extras = set(about.metadata.get_all("Provides-Extra") or []) - DEVELOPERS_EXTRAS
        home, folder = Path(scratch, "venv"), Path(scratch, "work")
        folder.mkdir()
        check_files(wheel)
        check_notices(about)
        check_imports(wheel, requirements, extras)
        install(path, requirements, home)
        check_use(home, folder, extras)
    print(f"{path.name} is whole, and works without extras")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
