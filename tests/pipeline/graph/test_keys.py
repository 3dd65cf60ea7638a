"""Whatever can change a result is in its key, and nothing that is left out of the key changes it."""

import functools
import sys
import types
from collections.abc import Callable

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import torch
import xarray as xr
from helpers import weather, write
from learners import Net, assert_weights, crash_at, log, training, weights
from pydantic import BaseModel

from pipeline import ConfigError, DataStage, StageError, Transform, load_model, plan, run
from pipeline.usercode.files import hash_file
from pipeline.usercode.identity import identify


class Times(BaseModel):
    by: float

    def __call__(self, data):
        return data * self.by


class Plus(BaseModel):
    by: float

    def __call__(self, data):
        return data + self.by


class Apply(Transform):
    how: Times | Plus

    def apply(self, data):
        return self.how(data)


def test_groups_of_settings_with_the_same_fields_are_told_apart(cache):
    data = weather(4)
    for how, expected in ((Times(by=2), data.air * 2), (Plus(by=2), data.air + 2)):
        np.testing.assert_array_equal(run(Apply(input=data, how=how), cache=cache).open().air, expected)


def test_a_copy_of_a_package_that_python_would_not_import_is_not_in_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "old")])
    write(tmp_path / "code/steps.py", "import numpy\n\ndef root(data):\n    return numpy.sqrt(data)")
    write(tmp_path / "old/numpy/__init__.py", "VERSION = 1")
    assert list(hash_file(tmp_path / "code/steps.py").identity) == ["steps.py"]


class Total(DataStage):
    terms: list[DataStage | float]

    def compute(self, rows, inputs, context):
        return sum(inputs.get(f"terms.{i}", term) for i, term in enumerate(self.terms))


def test_values_beside_inputs_in_one_field_count(cache):
    data = weather(4)
    for constant in (1.0, 2.0):
        np.testing.assert_array_equal(run(Total(terms=[data, constant]), cache=cache).open().air, data.air + constant)


class Source(BaseModel):
    stage: DataStage


class Hidden(Transform):
    other: Source


def test_a_stage_too_deep_to_be_an_input_is_refused(cache):
    with pytest.raises(ConfigError, match="holds a stage that is not an input"):
        plan(Hidden(input=weather(4), other=Source(stage=weather(4))), cache=cache)


class Length(Transform):
    def apply(self, data):
        return xr.Dataset({"length": (data.word.dims, np.vectorize(len)(data.word.values))})


def test_text_in_memory_is_known_by_its_letters_and_not_by_its_address(cache):
    def words(*texts):
        fresh = np.array([["".join(list(text))] for text in texts], object)
        return Length(input=xr.Dataset({"word": (("sample", "part"), fresh)}))

    first, again = words("one", "three"), words("one", "three")
    assert [run(stage, cache=cache).status for stage in (first, again)] == ["ran", "cached"]
    assert run(words("one", "four"), cache=cache).open().length.values.tolist() == [[3], [4]]


def test_a_plateau_counted_in_steps_depends_on_neither_the_log_nor_a_resume(tmp_path):
    plateau = {"use": "reduce_lr_on_plateau", "interval": "step", "every": 2, "patience": 0, "factor": 0.5}
    fields = {"optimizer": {"use": "sgd", "lr": 0.1}, "scheduler": plateau, "drop_last": True, "steps": 24}
    often, seldom = (training(**fields, log_every=every, checkpoint={"every_steps": 5}) for every in (1, 100))
    with pytest.raises(StageError, match="Crash"):
        run(often, cache=tmp_path / "a", listeners=[crash_at(7)])
    resumed = run(often, cache=tmp_path / "a")
    assert_weights(weights(resumed), weights(run(seldom, cache=tmp_path / "b")))
    losses, rates = np.array([[line["batch/loss"], line["lr"]] for line in log(resumed) if "lr" in line]).T
    pairs = losses.reshape(-1, 2).mean(1)
    stalls = np.cumsum(pairs[1:-1] >= np.minimum.accumulate(pairs)[:-2])
    assert 0 < stalls[-1] < len(stalls)
    np.testing.assert_allclose(rates[4::2], 0.1 * 0.5**stalls)


class Pooled(Net):
    def __init__(self, token: str):
        super().__init__(dropout={"first": 0.0, "mean": 0.5}[token])


def test_runs_that_differ_in_a_masked_field_share_no_checkpoint(tmp_path):
    first, second = (training(model={"use": Pooled, "token": token}, steps=2) for token in ("first", "mean"))
    run(first, cache=tmp_path / "a")
    assert_weights(weights(run(second, cache=tmp_path / "a")), weights(run(second, cache=tmp_path / "b")))


def test_loading_a_model_warns_of_a_field_that_was_masked(cache):
    result = run(training(model={"use": Pooled, "token": "mean"}, steps=1), cache=cache)
    with pytest.warns(UserWarning, match="was not saved"), pytest.raises(KeyError, match=r"\*\*\*"):
        load_model(result.url)


class Difference(DataStage):
    of: dict[str, DataStage]

    def compute(self, rows, inputs, context):
        first, second = inputs.values()
        return first - second


def test_the_order_of_inputs_in_a_mapping_counts(cache):
    sources = {"a": weather(4), "b": weather(4) * 2}
    for first, second in ("ab", "ba"):
        result = run(Difference(of={name: sources[name] for name in (first, second)}), cache=cache)
        np.testing.assert_array_equal(result.open().air, sources[first].air - sources[second].air)


class Paired(Transform):
    pairs: int

    def apply(self, data):
        return data


def test_a_field_may_be_called_as_a_recipe_calls_a_mapping(cache):
    run(Paired(input=weather(4), pairs=2), cache=cache)
    assert run(Paired(input=weather(4), pairs=3), cache=cache).reason == "pairs: 2 -> 3"


class OntoGrid(Transform):
    grid: xr.Dataset

    def apply(self, data):
        return data.sel(lon=self.grid.lon) * self.grid.attrs.get("scale", 1)


def onto_closed_over(data, grid):
    return Transform.from_function(lambda rows: rows.sel(lon=grid.lon) * grid.attrs.get("scale", 1), input=data)


@pytest.mark.parametrize("onto", [lambda data, grid: OntoGrid(input=data, grid=grid), onto_closed_over])
def test_a_dataset_counts_by_its_coordinates_and_attributes_too(cache, onto):
    data = weather(4)
    for place, attrs in ((0, {}), (1, {}), (1, {"scale": 2})):
        grid = xr.Dataset(coords={"lon": data.lon.values[[place]]}, attrs=attrs)
        expected = data.air.values[..., [place]] * attrs.get("scale", 1)
        np.testing.assert_array_equal(run(onto(data, grid), cache=cache).open().air, expected)


class Smooth(Transform):
    how: Callable

    def apply(self, data):
        return data * float(self.how(np.arange(1.0, 4), np.ones(3))[0])


def smooth_closed_over(input, how):
    return Transform.from_function(lambda rows: rows * float(how(np.arange(1.0, 4), np.ones(3))[0]), input=input)


@pytest.mark.parametrize("smooth", [Smooth, smooth_closed_over])
def test_installed_functions_of_one_name_are_told_apart(cache, smooth):
    data = weather(4)
    for how, first in ((scipy.signal.convolve, 1), (scipy.ndimage.convolve, 4)):
        np.testing.assert_allclose(run(smooth(input=data, how=how), cache=cache).open().air, data.air * first)


def test_an_installed_name_that_has_one_foremost_meaning_keeps_its_released_identity():
    for target in (torch.optim.Adam, torch.nn.Linear, torch.nn.Module, torch.nn.functional.mse_loss, torch.Tensor):
        assert list(identify(target)) == ["torch"]
    assert identify(torch.ao.nn.quantized.Linear) != identify(torch.nn.Linear)


@pytest.mark.parametrize("smooth", [Smooth, smooth_closed_over])
def test_functions_that_a_library_makes_count_by_what_they_were_made_from(cache, smooth):
    either = functools.partial(
        torch._jit_internal.boolean_dispatch, "flag", 2, False, module_name="torch", func_name="f"
    )
    made = [either(if_true=how, if_false=how) for how in (lambda a, b: a + b, lambda a, b: a - b)]
    first, second = (list(plan(smooth(input=weather(4), how=how), cache=cache).values())[-1].key for how in made)
    assert first != second


def through(holder):
    return Transform.from_function(lambda rows: holder.step(rows), input=weather(4))


def test_users_code_inside_a_librarys_object_counts(cache):
    for factor in (2, 3):
        holder = types.SimpleNamespace(step=lambda rows, factor=factor: rows * factor)
        np.testing.assert_allclose(run(through(holder), cache=cache).open().air, weather(4).air * factor)


def test_an_object_that_cannot_be_in_the_key_is_named(cache):
    with pytest.warns(UserWarning, match="types.SimpleNamespace.*reruns nothing"):
        plan(through(types.SimpleNamespace(step=abs, numbers=(n for n in range(3)))), cache=cache)
