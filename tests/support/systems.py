"""Small DeePMD systems."""

import numpy as np


def write_system(folder, elements, types, sets=(3,), side=6.0, seed=0, **arrays):
    """Atoms scattered in a cube. `arrays` replace the quantities of every set, and None leaves one out."""
    random, count = np.random.default_rng(seed), len(types)
    folder.mkdir(parents=True)
    np.savetxt(folder / "type.raw", types, "%d")
    if elements:
        (folder / "type_map.raw").write_text("\n".join(elements) + "\n")
    if side is None:
        (folder / "nopbc").touch()
    for number, frames in enumerate(sets):
        made = {
            "coord": random.uniform(0, side or 4, (frames, 3 * count)),
            "box": side and np.tile(side * np.eye(3).ravel(), (frames, 1)),
            "energy": -30000 + random.normal(0, 1e-4, frames),
            "force": random.normal(size=(frames, 3 * count)),
        }
        (folder / f"set.{number:03}").mkdir()
        for name, values in {**made, **arrays}.items():
            if values is not None:
                np.save(folder / f"set.{number:03}" / f"{name}.npy", values)
    return folder
