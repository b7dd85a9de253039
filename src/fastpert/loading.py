"""From a model file to its estimator."""

import os
from typing import Any

import fastpert
from fastpert.archive import read_archive
from fastpert.errors import InputError

_ESTIMATORS = ("FastPERTRegressor", "SLOForecaster")


def load(path: str | os.PathLike[str]) -> Any:
    """Return the fitted estimator that `save` wrote. No code in the file is run."""
    archive = read_archive(path)
    if archive.estimator not in _ESTIMATORS:
        raise InputError(f"{archive.path} holds a {archive.estimator!r}. Upgrade fastpert.")
    return getattr(fastpert, archive.estimator)._from_archive(archive)
