"""What an importer returns is what its catalog holds."""

from pathlib import Path
from types import MappingProxyType

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Imported
from pipeline.catalog import tree
from pipeline.errors import Location

LOOKALIKES = ["1e-3", "-.5", "010", "No", "tRue", "null", "", "~", "<<", "${data}/a b", "a: b", "#", "a\t#", "x " * 90]
scalars = st.sampled_from([*LOOKALIKES, None, True, 1e-8, 1e22, 0.5, float("inf")]) | st.integers() | st.text()
names = st.sampled_from(LOOKALIKES) | st.text("ab_", min_size=1)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(values)
def test_a_catalog_and_other_readers_of_yaml_get_the_values_back(value):
    expected = {"vars": {"v": value}, "stages": {"s": {"field": value}}}
    text = Imported(**expected).text("Title")
    assert tree.plain(tree.parse(text.encode(), Location("c.yaml", 1), Path(), [])) == expected
    assert yaml.safe_load(text) == expected


def test_the_text_is_fit_to_edit():
    sizes = (25, 50)
    stage = MappingProxyType({"use": "train", "a": sizes, "b": sizes, "lr": 0.1 * 3, "url": Path("/données")})
    assert Imported({}, {"model": stage}, {"seed": "it is not used"}).text("Title").splitlines() == [
        "# Title",
        "# Not honoured: seed: it is not used",
        "",
        "stages:",
        "  model:",
        "    use: train",
        "    a: [25, 50]",
        "    b: [25, 50]",
        "    lr: 0.3",
        '    url: "/données"',
    ]
