"""`FastPERTRegressor`: the latency model behind scikit-learn's interface."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin

from fastpert._arrays import Floats
from fastpert._estimator import Estimator
from fastpert._quantiles import check_quantiles
from fastpert.errors import InputError
from fastpert.graph.shards import TraceShards
from fastpert.graph.traces import Traces
from fastpert.latency import requests, scenarios
from fastpert.latency.fitted import Fitted
from fastpert.latency.fitting import fit_summary
from fastpert.latency.method import Method, resolve
from fastpert.latency.refreshing import refreshed
from fastpert.latency.requests import check_traces
from fastpert.latency.states import Slowdown, State
from fastpert.latency.summary import Summary, counted, merge, summarise
from fastpert.tables.times import moments

_PAPER: dict[str, Any] = {
    "loss": "squared",
    "paths": "all",
    "task_weight": 4e-4,
    "load": (),
    "summaries": ("max", "min", "mean", "median"),
    "join": "previous",
    "callee_metrics": False,
    "half_life": None,
    "n_estimators": 500,
    "learning_rate": 0.1,
    "num_leaves": 31,
    "validation_fraction": 10 / 85,
}


class FastPERTRegressor(RegressorMixin, Estimator):
    """Predicts each API's latency, in milliseconds, from the metrics of its services.

    LightGBM learns each task's delay from a loss on both the tasks and their path-weighted sum.
    Replaying sampled traces under those delays gives the mean, quantiles and explanations.

    Args:
        features: The metrics to use. Default: those of `cpu`, `memory`, `node_cpu`, `node_memory`
            and `rate` that the table has. Never name a response time.
        load: The features whose rise can't make anything faster. Default: `cpu`, `node_cpu` and
            `rate`. `cpu`, or else the first of your own, is taken as utilisation.
        paths: How tasks add up. "critical" trains on the recorded critical path and lets it move
            when predicting. The paper's are "all", "entry" and "longest" (ProjectPERT).
        loss: "deviance" learns a slowdown of each task's usual delay; "squared" is the paper's.
        task_weight: The paper's λ, the weight of the task term against the end-to-end term.
        callee_metrics: Let a client span's tasks see the metrics of the service that it calls.
        summaries: How metrics are summarised over instances: "mean", "median", "min", "max".
        join: Use the metric interval "containing" a request, or the "previous", finished one.
        half_life: The share of the training requests over which older ones' weight halves. None
            weighs all alike. "auto" does so unless the training data drifts, and first scales
            the delays from before a release to those since.
        failed: "exclude" fits and scores on successful requests, as fast failures flatter
            latency; "include" uses all.
        n_estimators: The most trees.
        learning_rate: LightGBM's.
        num_leaves: LightGBM's.
        validation_fraction: The latest share of the requests on which to stop early and
            calibrate, before the final fit on all of them. 0 does neither.
        random_state: Seeds the sample of traces.
        progress: Show progress on stderr when fitting takes long.

    Attributes:
        apis_: The names of the APIs seen.
        services_: The names of their services.
        features_: The metrics chosen.
        n_estimators_: The trees that the model uses.
        releases_: Lasting changes of speed in the training data: `service`, `operation`, the `time`
            by which it had changed, and the `factor` by which earlier delays were scaled.
    """

    _state = Fitted

    def __init__(
        self,
        *,
        features: Sequence[str] | None = None,
        load: Sequence[str] | None = None,
        paths: str = "critical",
        loss: str = "deviance",
        task_weight: float = 10.0,
        callee_metrics: bool = True,
        summaries: Sequence[str] = ("mean",),
        join: str = "containing",
        half_life: float | str | None = "auto",
        failed: str = "exclude",
        n_estimators: int = 100,
        learning_rate: float = 0.33,
        num_leaves: int = 15,
        validation_fraction: float = 0.2,
        random_state: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.features = features
        self.load = load
        self.paths = paths
        self.loss = loss
        self.task_weight = task_weight
        self.callee_metrics = callee_metrics
        self.summaries = summaries
        self.join = join
        self.half_life = half_life
        self.failed = failed
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.num_leaves = num_leaves
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.progress = progress

    @classmethod
    def from_paper(cls, **changes: Any) -> Self:
        """Return the paper's method: its loss, path weights, λ, features and metric join."""
        return cls(**(_PAPER | changes))

    @property
    def apis_(self) -> list[str]:
        return list(self._fitted().apis)

    @property
    def services_(self) -> list[str]:
        fitted = self._fitted()
        return sorted(set(fitted.kinds["service"].iloc[np.unique(fitted.traffic.count.indices)]))

    @property
    def features_(self) -> list[str]:
        return list(self._fitted().method.features)

    @property
    def n_estimators_(self) -> int:
        return self._fitted().rounds

    @property
    def releases_(self) -> pd.DataFrame:
        table = pd.DataFrame(
            self._fitted().releases, columns=["service", "operation", "time", "factor"]
        )
        return table.assign(time=moments(table["time"].to_numpy(np.int64)))

    def fit(self, X: Traces | TraceShards, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit on traces.

        Args:
            X: The traces, or `TraceShards` of more than fit in memory.
            y: Latencies in milliseconds, to use instead of the recorded ones.
            sample_weight: Multiplies each trace's own `sample_weight`.
        """
        method = resolve(self.get_params(), _checked(X).metrics)
        self.fitted_ = fit_summary(
            _summary(X, method, y, sample_weight), X.metrics, method, self.progress
        )
        return self

    def refresh(self, X: Traces | TraceShards) -> Self:
        """Take in later traces at a fraction of a fit's cost.

        This learns new APIs, graphs and levels of delay. How delay responds to the metrics, and
        the evidence for that, change only with `fit`. Requests without fresh metrics, or under far
        more load than training had, are left out with a warning.
        """
        fitted = self._fitted()
        self.fitted_ = refreshed(fitted, _summary(_checked(X), fitted.method), X.metrics)
        return self

    def predict(self, X: Traces, *, own_graph: bool = False) -> Floats:
        """Return each request's expected latency, from its API and the metrics alone.

        With `own_graph`, from the calls that it really made, though not their durations.
        """
        return (requests.own_graph_means if own_graph else requests.means)(self._fitted(), X)

    def predict_quantiles(
        self, X: Traces, quantiles: float | Sequence[float] = (0.5, 0.95)
    ) -> Floats:
        """Return an array of requests by quantiles. Quantiles never cross."""
        return requests.quantiles(self._fitted(), X, check_quantiles(quantiles))

    def predict_exceedance(self, X: Traces, limit_ms: float | Mapping[str, float]) -> Floats:
        """Return each request's chance of exceeding a limit, or its API's; NaN if it has none."""
        fitted, api = self._fitted(), check_traces(X).frame["api"].array
        limit = scenarios.limits_for(api.categories, limit_ms, fitted.apis)[api.codes]
        return requests.exceedances(fitted, X, limit) + 0 * limit

    def what_if(
        self,
        state: State | Sequence[State] = None,
        quantiles: float | Sequence[float] = (0.95,),
        slowdown: Slowdown = None,
        *,
        limit_ms: float | Mapping[str, float] | None = None,
    ) -> pd.DataFrame:
        """Return each API's latency under some conditions.

        Args:
            state: A metric table, of which each service's or instance's newest row counts; a dict
                such as `{"cart": 0.8}`; or None for the conditions of training. A service that is
                missing or stale keeps those conditions. A list of states, or a dict of named
                ones, gives a row per state and API.
            quantiles: Any, strictly between 0 and 1.
            slowdown: Factors on the own work of services, or of `(service, operation)` pairs.
            limit_ms: A limit, or one per API, for the column `exceedance`: its chance of being
                passed.

        Returns:
            By API: `mean_ms`; for each quantile, such as 0.95, `p95_ms` and its 95% upper bound
            `p95_upper_ms`; `effective_n`, the independent requests behind them; and
            `extrapolated`, with its `reason`, where training has little evidence.
        """
        return scenarios.what_if(
            self._fitted(), state, check_quantiles(quantiles), slowdown, limit_ms
        )

    def explain(
        self, state: State = None, slowdown: Slowdown = None, *, by: str = "service"
    ) -> pd.DataFrame:
        """Return APIs by services (or by "operation"): milliseconds that add up to the mean."""
        return scenarios.explain(self._fitted(), state, slowdown, by)

    def relief(
        self, state: State = None, *, factor: float = 0.5, by: str = "service"
    ) -> pd.DataFrame:
        """Return what each API would gain from each service (or "operation") being relieved.

        `ms` is its part of the mean. `gain_ms` is the fall in the mean when its own work is
        multiplied by `factor`, which is less where a parallel branch takes over. `quiet_gain_ms`
        is the fall when the service's load is the lowest seen, its callers' waiting included.
        """
        return scenarios.relief(self._fitted(), state, factor, by)

    def score(self, X: Traces | TraceShards, y: Any = None, sample_weight: Any = None) -> float:
        """Return R² over the requests, weighted as in `fit`."""
        work = partial(_squares, fitted=self._fitted(), y=y, sample_weight=sample_weight)
        count, total, squares, errors = _reduce(_checked(X), work, sum, y, sample_weight)
        variation = squares - total**2 / count
        return float(
            1 - errors / variation if variation > 1e-12 * squares else errors <= 1e-12 * squares
        )


def _checked(traces: Any) -> Traces | TraceShards:
    return traces if isinstance(traces, TraceShards) else check_traces(traces)


def _per_request(name: str, values: Any, traces: Traces) -> Floats:
    array = np.asarray(values)
    if (
        array.shape != traces.shape
        or array.dtype.kind not in "biuf"
        or not (np.isfinite(array) & (array >= 0)).all()
    ):
        raise InputError(
            f"{name} must hold {len(traces):,} finite, non-negative numbers, one per request."
        )
    return array.astype(np.float64)


def _targets(
    traces: Traces, method: Method, y: Any, sample_weight: Any
) -> tuple[Floats, Floats | None]:
    """Return each request's weight, and the latencies given in place of the recorded ones."""
    given, y = (
        None if v is None else _per_request(n, v, traces)
        for n, v in (("sample_weight", sample_weight), ("y", y))
    )
    return counted(traces, method, given), y


def _summarised(traces: Traces, method: Method, y: Any, sample_weight: Any) -> Summary | None:
    weight, latency = _targets(traces, method, y, sample_weight)
    return summarise(traces, method, weight, latency) if weight.any() else None


def _squares(traces: Traces, fitted: Fitted, y: Any, sample_weight: Any) -> Floats | None:
    weight, latency = _targets(traces, fitted.method, y, sample_weight)
    latency = traces.latency if latency is None else latency
    terms = (latency**0, latency, latency**2, (latency - requests.means(fitted, traces)) ** 2)
    return np.stack(terms) @ weight if weight.any() else None


def _reduce(
    traces: Traces | TraceShards, work: Any, combine: Any, y: Any, sample_weight: Any
) -> Any:
    """Run one reduction over traces in memory or in shards, and refuse an empty result."""
    if isinstance(traces, Traces):
        result = work(traces) if len(traces) else None
    elif y is None and sample_weight is None:
        result = traces.reduce(work, combine)
    else:
        raise InputError("TraceShards take no y or sample_weight. Put weights in the span table.")
    if result is None:
        raise InputError(
            "There are no requests to work on. Those that failed count only with "
            f"failed='include'. The build reported:\n{traces.report}"
        )
    return result


def _summary(
    traces: Traces | TraceShards, method: Method, y: Any = None, sample_weight: Any = None
) -> Summary:
    work = partial(_summarised, method=method, y=y, sample_weight=sample_weight)
    summary = _reduce(traces, work, merge, y, sample_weight)
    least = traces.graph.min_traces if isinstance(traces, TraceShards) else 1
    if (summary := summary.without_rare_apis(least)) is None:
        raise InputError(f"No API has min_traces={least} traces. Lower it.")
    return summary
