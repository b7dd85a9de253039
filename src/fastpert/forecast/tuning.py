"""The search for a forecaster's settings, with asynchronous successive halving (ASHA)."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from sklearn.base import clone

from fastpert._estimator import seed_of
from fastpert._extras import require
from fastpert._progress import progress_bar
from fastpert.errors import InputError, check_range
from fastpert.forecast.forecaster import SLOForecaster

_RATES = (0.001, 0.002, 0.004, 0.008)
_TREES = {"units": (15, 31, 48, 96), "learning_rate": (0.03, 0.07, 0.15)}
SPACES: dict[str, Mapping[str, Sequence[Any]]] = {
    "lstm": {
        "units": (16, 32, 64),
        "layers": (1, 2),
        "filters": (0, 16),
        "bidirectional": (False, True),
        "dropout": (0.0, 0.1),
        "learning_rate": _RATES,
    },
    "transformer": {
        "units": (16, 32, 64),
        "layers": (1, 2, 4),
        "decoder_layers": (1, 2),
        "heads": (1, 2, 4),
        "head_size": (None, 3, 8),
        "learning_rate": _RATES,
    },
    "boosting": _TREES,
    "auto": _TREES,
    "linear": {"lookback": (12, 24, 48)},
}
_RUNG_STEPS = 27  # Training is reported in this many parts; a third of the trials pass 3, then 9.


def tune(
    forecaster: SLOForecaster,
    frame: pd.DataFrame,
    n_trials: int = 20,
    space: Mapping[str, Sequence[Any]] | None = None,
) -> tuple[SLOForecaster, pd.DataFrame]:
    """Return the fitted forecaster that does best on `frame`'s latest part, and all the trials.

    Args:
        forecaster: Gives the model and the settings that aren't searched. It is tried first.
        frame: The training data.
        n_trials: How many settings to start. Those that fall behind are stopped early.
        space: The values to choose among, for each parameter.
    """
    optuna = require("optuna", "neural")
    check_range("n_trials", n_trials, 1, whole=True)
    space = SPACES.get(forecaster.model) if space is None else space
    if not space:
        raise InputError(f"model={forecaster.model!r} has nothing to tune. Pass space=.")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=seed_of(forecaster.random_state)),
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=3, reduction_factor=3),
        )
    finally:
        optuna.logging.set_verbosity(verbosity)
    best, rows = None, []
    for number in progress_bar(range(n_trials), "Tuning", forecaster.progress):
        trial = study.ask()
        chosen = (
            {name: trial.suggest_categorical(name, list(values)) for name, values in space.items()}
            if number
            else {}
        )
        candidate = clone(forecaster).set_params(**chosen, progress=False)
        try:
            error = candidate.fit(frame, report=_reporter(optuna, trial)).validation_error_
        except optuna.TrialPruned:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            rows.append(chosen | {"stopped_early": True})
            continue
        study.tell(trial, error)
        rows.append(chosen | {"stopped_early": False, "validation_error": error})
        best = candidate if best is None or error < best.validation_error_ else best
    assert best is not None  # Nothing is ahead of the first trial, so it is never stopped.
    return best.set_params(progress=forecaster.progress), pd.DataFrame(rows).rename_axis("trial")


def _reporter(optuna: Any, trial: Any) -> Any:
    reported: set[int] = set()

    def report(done: float, loss: float) -> None:
        if (step := round(done * _RUNG_STEPS)) not in reported:
            reported.add(step)
            trial.report(loss, step)
            if done < 1 and trial.should_prune():
                raise optuna.TrialPruned

    return report
