"""A model's folder loads again, whatever secrets the environment held, and holds none of them."""

import uuid
from pathlib import Path

import numpy as np
import pytest
from helpers import weather
from learners import FROZEN, Persist, frozen

from pipeline import load_model, run
from stages import Normalize, Train


@pytest.mark.parametrize("secret", ["forecast", "normalize", "temperature", "learners"])
def test_a_password_that_is_a_common_word_does_not_spoil_the_model(cache, monkeypatch, secret):
    monkeypatch.setenv("X_PASSWORD", secret)
    data = weather(12).rename(air="temperature")
    url = run(frozen(Normalize(input=data), variables=["temperature"]), cache=cache).url
    monkeypatch.delenv("X_PASSWORD")
    np.testing.assert_allclose(load_model(url)(data).temperature, data.temperature, rtol=1e-6)


class Hosted(Persist):
    def __init__(self, login: str):
        super().__init__()
        self.login = login


def test_a_secret_in_a_users_field_is_not_stored_and_comes_from_the_environment(cache, monkeypatch):
    secret = uuid.uuid4().hex  # not written here, since the model's folder carries this file
    monkeypatch.setenv("HUB_PASSWORD", secret)
    model = {"use": Hosted, "login": f"me:{secret}"}
    url = run(Train(input=weather(12), task="forecast", model=model, **FROZEN), cache=cache).url
    assert not [file.name for file in Path(url).rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]
    assert load_model(url).module.login == f"me:{secret}"
    monkeypatch.delenv("HUB_PASSWORD")
    with pytest.warns(UserWarning, match="HUB_PASSWORD.*set that environment variable"):
        load_model(url)
