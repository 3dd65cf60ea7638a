import sys

import pytest

PACKAGE = '''
"""Not an export:
    from os import sep as sep
"""
from typing import TYPE_CHECKING
from pipeline import lazy_exports

if TYPE_CHECKING:
    from math import pi as pi  # with a comment
    from math import (
        e as e,
        tau as tau,
        inf,
    )
else:
    __all__, __getattr__ = lazy_exports(__name__, __file__)
'''


def test_exports_are_found_however_they_are_formatted(tmp_path, monkeypatch):
    (tmp_path / "lazy_constants.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    import lazy_constants

    del sys.modules["lazy_constants"]
    monkeypatch.setitem(sys.modules, "lazy_constants", lazy_constants)
    assert lazy_constants.__all__ == ["e", "pi", "tau"] and lazy_constants.tau == 2 * lazy_constants.pi
    with pytest.raises(AttributeError, match="'lazy_constants' has no attribute 'inf'"):
        _ = lazy_constants.inf
