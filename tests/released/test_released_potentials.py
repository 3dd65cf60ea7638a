"""The potentials that commit 1afb7a3 trained and froze are still cached, and give the values that they gave then.

`write_potentials.py` made the fixture. Mend the source, never the fixture.
"""

import shutil

import numpy as np
import pytest
from helpers import ROOT, cli
from write_potentials import FROZEN, values


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("potentials")
    shutil.unpack_archive(ROOT / "tests/data/format-1-potentials.zip", folder)
    return folder


@pytest.fixture(scope="module")
def stages(project):
    return cli("run", project / "catalog.yaml", *FROZEN, "--json").stages


def test_everything_is_cached(stages):
    assert {stage["status"] for stage in stages.values()} - {"fused"} == {"cached"}


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_file_and_its_train_stage_give_their_former_values(project, stages, name, tmp_path):
    expected = np.load(project / "values.npz")
    sources = [shutil.copy(f"{stages[name]['url']}/model.safetensors", tmp_path)]
    if name != "compressed":
        sources.append(stages[f"{name}_model"]["url"])
    for source in sources:
        for key, found in values(name, source).items():
            np.testing.assert_allclose(found, expected[key], rtol=1e-14, atol=1e-11, err_msg=key)
