"""What both estimators share: one dataclass of learned state, and its file."""

import os
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from fastpert.archive import Archive, write_archive
from fastpert.errors import InputError


class Estimator(BaseEstimator):
    """An estimator whose learned state is one dataclass, `fitted_`."""

    _state: ClassVar[type]
    fitted_: Any

    def _fitted(self) -> Any:
        if "fitted_" not in vars(self):
            check_is_fitted(self)
        return self.fitted_

    @property
    def queries_(self) -> dict[str, str]:
        """The Prometheus queries behind the training data, if it came from `Prometheus.metrics`."""
        return dict(self._fitted().queries)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `fp.load` reads it."""
        name = next(c.__name__ for c in type(self).__mro__ if "_state" in vars(c))
        write_archive(path, name, self.get_params(deep=False), self._fitted())

    @classmethod
    def _from_archive(cls, archive: Archive) -> Self:
        try:
            estimator = cls(**archive.params)
        except TypeError as error:
            raise InputError(
                f"{archive.path} is from a later release ({error}). Upgrade."
            ) from None
        estimator.fitted_ = archive.restore(cls._state)
        return estimator


def seed_of(random_state: Any) -> int:
    """Return an integer seed for any `random_state`, without touching numpy's global one."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return int(np.random.default_rng(random_state).integers(2**31))
