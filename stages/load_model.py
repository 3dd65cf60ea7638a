"""`load_model`: brings a published model into a catalog."""

from __future__ import annotations

from pipeline import SavedModel


class LoadModel(SavedModel):
    """A model like any other, for `evaluate`, `predict`, `export` or `init_from`.

    Its folder has the transforms that it was trained behind, with their statistics, so it takes data like its source.
    """
