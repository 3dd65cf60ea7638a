"""deepmd-kit's side. It runs in deepmd-kit's own environment, in a folder that `exchange.py` has prepared.

peer.py train BACKEND INPUT...      train each, and write a .dp file and its values
peer.py evaluate BACKEND MODEL...   write the values that this backend gives for each .dp file
peer.py local_frames                write the features of loc_frame, which no .dp file can hold
peer.py lammps MODEL STEPS          convert model.dp to MODEL, and run in.lammps with that
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path.cwd()


def test_frame() -> dict[str, Any]:
    return {name: np.array(values) for name, values in json.loads((HERE / "frame.json").read_text()).items()}


def on_torch(file: Path) -> dict[str, Any]:
    import torch
    from deepmd.dpmodel.utils.serialization import load_dp_model
    from deepmd.pt.model.model import BaseModel

    model = BaseModel.deserialize(load_dp_model(str(file))["model"]).eval()
    frame = {name: torch.tensor(values[None]) for name, values in test_frame().items()}
    wanted = {"fparam": model.get_dim_fparam(), "aparam": model.get_dim_aparam()}
    parameters = {name: frame[name] for name, count in wanted.items() if count}
    found = model(frame["coord"], frame["type"], frame["box"].view(1, 9), **parameters)
    names = {"atomic_dipole": "dipole"} if "dipole" in found else {name: name for name in ("energy", "force", "virial")}
    return {ours: found[theirs].detach().numpy() for ours, theirs in names.items()}


def on_tensorflow(file: Path) -> dict[str, Any]:
    from deepmd.infer import DeepEval

    model, frame = DeepEval(str(file)), test_frame()
    geometry = frame["coord"][None], frame["box"][None], frame["type"]
    if type(model).__name__ == "DeepDipole":
        return {"atomic_dipole": model.eval(*geometry, atomic=True)}
    wanted = {"fparam": model.get_dim_fparam(), "aparam": model.get_dim_aparam()}
    found = model.eval(*geometry, **{name: frame[name][None] for name, count in wanted.items() if count})
    return dict(zip(("energy", "force", "virial"), found, strict=True))


def convert(source: Path, target: Path) -> Path:
    from deepmd.entrypoints.convert_backend import convert_backend

    convert_backend(INPUT=str(source), OUTPUT=str(target))
    return target


def with_plain_numbers(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: with_plain_numbers(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(with_plain_numbers, node))
    return int(node) if isinstance(node, np.integer) else node


def convert_graph(source: Path, target: Path) -> None:
    """As `convert`, which in deepmd-kit 3.2.0 fails on a numpy integer among the records of se_atten."""
    from deepmd.dpmodel.utils.serialization import save_dp_model
    from deepmd.tf.utils.serialization import serialize_from_file

    save_dp_model(str(target), with_plain_numbers(serialize_from_file(str(source))))


def train(file: Path, backend: str) -> dict[str, Any]:
    from deepmd.main import main

    if backend == "torch":
        main(["--pt", "train", str(file)])
        return on_torch(convert(Path("model.ckpt.pt"), file.with_suffix(".dp")))
    from deepmd.tf.env import tf

    for command in (["train", str(file)], ["freeze", "-o", "model.pb"]):
        tf.reset_default_graph()
        main(["--tf", *command])
    convert_graph(Path("model.pb"), file.with_suffix(".dp"))
    return on_tensorflow(Path("model.pb"))


def evaluate(file: Path, backend: str) -> dict[str, Any]:
    return on_torch(file) if backend == "torch" else on_tensorflow(convert(file, Path("model.pb")))


def lammps(model: str, steps: str) -> None:
    convert(HERE / "model.dp", HERE / model)
    command = [str(Path(sys.executable).with_name("lmp")), "-in", "in.lammps"]
    subprocess.run([*command, "-var", "model", model, "-var", "steps", steps], check=True)


def local_frames() -> None:
    from deepmd.tf.descriptor.loc_frame import DescrptLocFrame

    frame, found = test_frame(), []
    order = np.argsort(frame["type"], kind="stable")  # it wants the atoms of one type together
    counts = [len(order), len(order), *np.bincount(frame["type"])]
    for settings in json.loads((HERE / "local_frames.json").read_text()):
        descriptor = DescrptLocFrame(**settings)
        given = {"coord": frame["coord"][order].reshape(1, -1), "box": frame["box"].reshape(1, 9)}
        given |= {"type": frame["type"][order][None], "natoms_vec": counts, "default_mesh": [0, 0, 0, 2, 2, 2]}
        feed = {descriptor.place_holders[name]: values for name, values in given.items()}
        found.append(descriptor.sub_sess.run(descriptor.stat_descrpt, feed).reshape(len(order), -1).tolist())
    (HERE / "local_frames.values").write_text(json.dumps(found))


def write_values(work: Callable[[Path, str], dict[str, Any]], backend: str, *names: str) -> None:
    for file in (HERE / name for name in names):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            try:
                values = {name: np.ravel(own).tolist() for name, own in work(file, backend).items()}
            except Exception as error:  # a backend does not have every model
                values = {"error": f"{type(error).__name__}: {error}"}
        file.with_suffix(f".{backend}.values").write_text(json.dumps(values))


COMMANDS: dict[str, Callable[..., None]] = {
    "train": partial(write_values, train),
    "evaluate": partial(write_values, evaluate),
    "local_frames": local_frames,
    "lammps": lammps,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
