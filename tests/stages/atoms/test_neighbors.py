"""Neighbour statistics and lists, and how systems are sampled. Figures for water are deepmd-kit 3.2.0's."""

import itertools

import numpy as np
import pytest
import torch
from helpers import shared
from systems import write_system

from pipeline import ConfigError, PipelineError, Population, ShardedDataset, plan, replay, run
from stages import Fetch
from stages.atoms import Neighborhood, NeighborList, NeighborStats, Systems
from stages.atoms.neighbor_stages import auto_sel

SKEWED = np.array([[2.1, 0, 0], [1.3, 2.4, 0], [-0.7, 0.9, 1.9]])


def by_hand(coord, types, box, periodic, rcut):
    """For each atom, the distance and type of every neighbour, nearest first."""
    shifts = np.array(list(itertools.product(*(range(-9, 10) if wraps else [0] for wraps in periodic))))
    distances = np.linalg.norm(coord[None, :, None] - coord[:, None, None] + shifts @ box, axis=-1)
    near = (distances < rcut) & (distances > 0) & (types >= 0)[:, None, None] & (types >= 0)[None, :, None]
    return [
        sorted(zip(own[inside], types[np.nonzero(inside)[0]], strict=True))
        for own, inside in zip(distances, near, strict=True)
    ]


@pytest.mark.parametrize("periodic", [[True] * 3, [True, False, True], [False] * 3])
@pytest.mark.parametrize("sel", [(60, 130), (3, 5), (7,)])
def test_lists_of_a_cell_smaller_than_the_cutoff(periodic, sel):
    coord, types = np.random.default_rng(0).uniform(-2, 4, (4, 3)), np.array([1, 0, -1, 1])
    box = SKEWED * np.array(periodic)[:, None]
    own = Neighborhood("near", 5.0, ("O", "H"), sel, by_type=len(sel) > 1)
    index, shift = own.lists(coord, types, box, periodic)
    distances = np.linalg.norm(coord[index] - coord[:, None] + shift @ box, axis=-1)
    for atom, expected in enumerate(by_hand(coord, types, box, periodic, 5.0)):
        for kind, slots in enumerate(np.split(np.arange(sum(sel)), np.cumsum(sel)[:-1])):
            wanted = [pair for pair in expected if pair[1] == kind or not own.by_type][: len(slots)]
            filled, empty = slots[: len(wanted)], slots[len(wanted) :]
            np.testing.assert_allclose(distances[atom, filled], [distance for distance, _ in wanted])
            assert types[index[atom, filled]].tolist() == [kind for _, kind in wanted]
            assert (index[atom, empty] == -1).all() and not shift[atom, empty].any()


def test_statistics_count_images_and_only_training_frames(tmp_path, cache):
    cells = np.tile(SKEWED.ravel(), (3, 1))
    write_system(tmp_path / "cell", ["O", "H"], [1, 0, 1], box=cells)
    write_system(tmp_path / "molecule", ["H"], [0] * 5, side=None)
    write_system(tmp_path / "dense", ["O", "H"], [0, 1] * 4, side=2.0)
    url = {"train": [tmp_path / "cell", tmp_path / "molecule"], "val": tmp_path / "dense"}
    frames = Fetch(url=url, format="deepmd", partition_rows=2)
    stats = run(NeighborStats(input=frames, rcut=4.5), cache=cache)
    data, atoms = stats.open().load(), []
    for own in (data.isel(frame=row) for row in range(6)):
        coord, box = np.nan_to_num(own.coord.values), np.nan_to_num(own.box.values)
        atoms += by_hand(coord, own.type.values, box, [bool(own.periodic)] * 3, 4.5)
    assert stats.metrics["min_distance"] == pytest.approx(min(own[0][0] for own in atoms if own))
    for kind, name in enumerate(["O", "H"]):
        assert stats.metrics[f"max_neighbors/{name}"] == max(sum(t == kind for _, t in own) for own in atoms)
    assert stats.metrics["max_neighbors"] == max(map(len, atoms))


def test_the_least_distance_may_lie_beyond_the_cutoff(tmp_path, cache):
    frames = Fetch(url=write_system(tmp_path / "alone", ["Ar"], [0], side=7.5), format="deepmd")
    assert run(NeighborStats(input=frames, rcut=3, sel=2), cache=cache).metrics["min_distance"] == 7.5
    with pytest.raises(ConfigError, match="no atom has a neighbour within 3 Å"):
        run(NeighborStats(input=frames, rcut=3), cache=cache)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rcut": 6}, {"max_neighbors/O": 38, "max_neighbors/H": 72, "max_neighbors": 108, "sel/O": 44, "sel/H": 80}),
        (
            {"rcut": 4, "sel": "auto:1.5", "by_type": False},
            {"max_neighbors/O": 16, "max_neighbors/H": 26, "max_neighbors": 39, "sel": 60},
        ),
    ],
)
def test_water_has_the_reference_statistics(cache, fields, expected):
    systems = [shared(f"data/deepmd/water/data_{number}") for number in range(4)]
    frames = Fetch(url={"train": systems[:3], "val": systems[3]}, format="deepmd")
    found = run(NeighborStats(input=frames, **fields), cache=cache).metrics
    assert found == {"min_distance": pytest.approx(0.8854385688525499, abs=1e-12), **expected}


def test_auto_rounds_down_and_then_up():
    cases = [(0, 1.1), (1, 1.1), (15, 1.1), (37, 1.1), (40, 1.1), (3, 1.5)]
    assert [auto_sel(*case) for case in cases] == [0, 4, 16, 40, 44, 4]


@pytest.fixture
def frames(tmp_path):
    return Fetch(url=write_system(tmp_path / "water", ["O", "H"], [0, 1, 1] * 2, side=4.0), format="deepmd")


def test_a_sel_that_is_too_small_warns_unless_it_is_zero(frames, cache, recwarn):
    run(NeighborStats(input=frames, rcut=3, sel=[0, 99]), cache=cache)
    run(NeighborStats(input=frames, rcut=3, sel=[1, 1], skip=True), cache=cache)
    assert not [warning for warning in recwarn if "sel" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"sel is too small: it has 2 slots, but an atom has \d+ H neighbours"):
        run(NeighborStats(input=frames, rcut=3, sel=[99, 2]), cache=cache)
    with pytest.warns(UserWarning, match=r"it has 3 slots, but an atom has \d+ neighbours"):
        run(NeighborStats(input=frames, rcut=3, sel=[1, 2], by_type=False), cache=cache)


def test_a_frame_more_crowded_than_the_training_frames_warns(recwarn):
    own, line = Neighborhood("near", 2.5, ("O", "H"), (0, 2), max_neighbors=(1, 2)), np.outer(range(4), [1, 0, 0])
    own.lists(line, [1, 1, 0, -1], None)
    own.lists(line, [1, 1, 1, -1], None)
    assert not recwarn
    with pytest.warns(UserWarning, match="more H neighbours within 2.5 Å than its 2 slots"):
        own.lists(line, [1, 1, 1, 1], None)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"sel": "auto:0.9"}, "would drop neighbours"),
        ({"sel": "automatic"}, "sel cannot be"),
        ({"sel": [4, 4, 4]}, r"the elements are \['O', 'H'\]"),
        ({"sel": 40}, "by_type: false"),
        ({"sel": [0, 0]}, "no slot"),
        ({"skip": True}, "needs the statistics"),
        ({"name": "force"}, "has 'force' already"),
    ],
)
def test_mistakes_show_in_a_plan(frames, cache, fields, message):
    with pytest.raises(ConfigError, match=message):
        plan(NeighborStats(input=frames, rcut=3, **fields), cache=cache)


def test_a_crystal_without_its_box_is_refused(frames, cache):
    for kept in (["coord", "type"], ["coord", "type", "periodic"]):
        with pytest.raises(ConfigError, match="no `box`"):
            run(NeighborStats(input=frames.model_copy(update={"variables": tuple(kept)}), rcut=3), cache=cache)


@pytest.mark.parametrize(
    ("last", "side", "message"),
    [(4.0, 4.0, "atoms . and . overlap"), (np.nan, 4.0, "atom 1 has no finite position"), (1.0, 0.0, "has no volume")],
)
def test_an_impossible_frame_is_named(tmp_path, cache, last, side, message):
    coord, box = np.array([[0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, last]]), np.outer([4, side], np.eye(3))
    frames = Fetch(url=write_system(tmp_path / "bad", ["H"], [0, 0], sets=[2], coord=coord, box=box), format="deepmd")
    with pytest.raises(PipelineError, match=f"in frame 1 of .*bad, .*{message}"):
        run(NeighborStats(input=frames, rcut=3), cache=cache)


def test_stored_lists_have_several_cutoffs_and_serve_other_data(frames, tmp_path, cache):
    near = NeighborStats(input=frames, rcut=2, name="near", by_type=False)
    lists = NeighborList(input=NeighborStats(input=near, rcut=3))
    data = run(lists, cache=cache).open().load()
    assert run(lists, cache=cache).status == "cached"
    other = Fetch(url=write_system(tmp_path / "other", ["H", "O"], [0, 1, 0], side=3.0), format="deepmd")
    again = run(replay(lists, other), cache=cache).open().load()
    assert again.type.values[0].tolist() == [1, 0, 1] and again.attrs["neighborhoods"] == data.attrs["neighborhoods"]
    for own, frame in itertools.product(
        data.attrs["neighborhoods"].values(), [data.isel(frame=2), again.isel(frame=1)]
    ):
        expected = Neighborhood.from_dict(own).lists(frame.coord, frame.type, frame.box)
        np.testing.assert_array_equal(frame[own["name"]], expected[0])
        np.testing.assert_array_equal(frame[f"{own['name']}_shift"], expected[1])
    carbon = Fetch(url=write_system(tmp_path / "carbon", ["C", "H"], [0, 1]), format="deepmd")
    with pytest.raises(PipelineError, match="has the element 'C', and the training frames only"):
        run(replay(lists, carbon), cache=cache)


def planned(batch_size, frames=(80, 80, 80, 80), **fields):
    """For the three water systems, of which the second has two sets."""
    labels = {"system": np.repeat(list("zbba"), frames), "set": np.repeat([0, 0, 1, 0], frames)}
    labels["atoms"] = np.full(sum(frames), 192)
    population, sampler = Population(np.arange(sum(frames)), batch_size, 0, labels.get), Systems(**fields)
    return [own.tolist() for own in sampler.plan(population, sampler.groups(population))]


def test_batch_sizes_and_probabilities_are_deepmds():
    assert planned("auto") == planned("auto:192") == [[1, 1, 1], [80, 160, 80], [0.25, 0.5, 0.25]]
    assert planned("auto:193")[:2] == [[2, 2, 2], [40, 80, 40]]
    assert planned("auto:1000")[:2] == [[6, 6, 6], [13, 26, 13]]
    assert planned((1, 7, 100))[1:] == [[80, 22, 1], pytest.approx([0.7766990291, 0.2135922330, 0.0097087379])]
    assert planned(50)[1] == [1, 2, 1]
    assert planned("auto:193", scale=3)[0] == [6, 6, 6]
    for fields, expected in [
        ({"auto_prob": "prob_uniform"}, [1 / 3] * 3),
        ({"auto_prob": "prob_sys_size;0:2:0.2;2:3:0.8"}, [1 / 15, 2 / 15, 0.8]),
        ({"auto_prob": "prob_sys_size; 0:2:1"}, [1 / 3, 2 / 3, 0]),
        ({"auto_prob": "prob_sys_size;0:1:1;1:3:1"}, [0.5, 1 / 3, 1 / 6]),
        ({"sys_probs": [0.2, 0.3, 0.5]}, [0.2, 0.3, 0.5]),
        ({"sys_probs": [0.4, -1, -1]}, [0.4, 0.4, 0.2]),
    ]:
        assert planned(1, **fields)[2] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("batch_size", "fields", "message"),
    [
        ("auto:0", {}, "batch_size cannot be 'auto:0'"),
        ((1, 2), {}, "batch_size has 2 entries, but 3 systems"),
        (1, {"scale": 2}, "is for `batch_size: auto`"),
        (1, {"sys_probs": [0.5, 0.5]}, "sys_probs has 2 entries"),
        (1, {"sys_probs": [0.5, 0.2, 0.2]}, "add up to 0.9"),
        (1, {"sys_probs": [0.7, 0.7, -1]}, "add up to 1.4"),
        (1, {"auto_prob": "prob_uniform;0:1:1"}, "auto_prob cannot be"),
        (1, {"auto_prob": "prob_sys_size;0:2:1;1:3:1"}, "do not fit together"),
        (1, {"auto_prob": "prob_sys_size;0:4:1"}, "names the systems 0:4, but 3"),
    ],
)
def test_mistakes_in_sampling_are_named(batch_size, fields, message):
    with pytest.raises(ConfigError, match=message):
        planned(batch_size, **fields)


def test_systems_are_drawn_alike_on_any_ranks(tmp_path, cache):
    shapes = {"z": (2, [5, 4]), "a": (8, [4]), "m": (1, [3])}
    url = [write_system(tmp_path / name, ["H"], [0] * atoms, sets) for name, (atoms, sets) in shapes.items()]
    store = run(Fetch(url=url, format="deepmd"), cache=cache).url
    sampler = Systems(sys_probs=[0.5, 0.3, 0.2], steps=10)

    def drawn(world, epoch, step=0):
        options = {"batch_size": "auto:6", "sampler": sampler, "variables": ["mask"], "world_size": world}
        ranks = [ShardedDataset(store, rank=rank, **options) for rank in range(world)]
        for data in ranks:
            data.load_state_dict({"epoch": epoch, "step": step})
        return [torch.cat([part["index"] for part in parts]).tolist() for parts in zip(*ranks, strict=True)]

    batches = [rows for epoch in range(3) for rows in drawn(1, epoch)]
    assert drawn(2, 1) == batches[10:20] and drawn(5, 2, step=7) == batches[27:]
    first, second, third = (
        [b for b in batches if set(b) <= set(rows)] for rows in (range(9), range(9, 13), range(13, 16))
    )
    assert [len(first), len(second), len(third)] == [15, 9, 6]
    assert {len(b) for b in first} == {3} and {len(b) for b in second} == {1} and {len(b) for b in third} == {3}
    passes = np.reshape(first, (5, 9))
    assert (np.sort(passes) == np.arange(9)).all() and len(set(map(tuple, passes))) == 5
