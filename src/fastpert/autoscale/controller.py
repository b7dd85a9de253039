"""`Controller`: reads Prometheus, asks an `Advisor`, and publishes the answer for scraping."""

import logging
import os
import threading
import time
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fastpert._arrays import NS_PER_SECOND
from fastpert._extras import require
from fastpert.autoscale.advisor import Advice, Advisor
from fastpert.autoscale.config import Config, read_config
from fastpert.autoscale.gauges import Collector, Gauge, advice_gauges, replica_gauges
from fastpert.autoscale.prometheus import Prometheus
from fastpert.autoscale.training import fetch_metrics, make_planner
from fastpert.errors import InputError, listed
from fastpert.forecast.fitted import RECORD_STEPS
from fastpert.forecast.forecaster import SLOForecaster
from fastpert.latency.regressor import FastPERTRegressor
from fastpert.loading import load
from fastpert.tables.checks import duration_of

logger = logging.getLogger("fastpert")
_REREAD_STEPS = 10  # Samples can arrive late, so the newest steps are asked for again.


class Controller:
    """Publishes forecasts and desired replicas as gauges. It never scales anything itself.

    In a `with` block it serves them and works in the background; `step` does one round by hand.

    Args:
        config: The path of a configuration file.
    """

    def __init__(self, config: str | os.PathLike[str] | Config) -> None:
        self.config = config if isinstance(config, Config) else read_config(config)
        self._client, self._collector = require("prometheus_client", "live"), Collector()
        self.registry = self._client.CollectorRegistry()
        self.registry.register(self._collector)
        folder = Path(self.config.folder)
        self._paths = (folder / self.config.latency_model, folder / self.config.forecast_model)
        self._loaded = self._versions()
        self.advisor = Advisor(*self._load(), **self.config.guards.given())
        self._history: pd.DataFrame | None = None
        self._advised_at, self._models_healthy = float("nan"), True
        self._stop = threading.Event()

    def step(self, now: Any = None) -> Advice | None:
        """Do one round. On any failure, log it, keep the last advice and return None."""
        now = pd.Timestamp(time.time_ns() if now is None else pd.Timestamp(now).value, tz="UTC")
        self._reload()
        try:
            advice = self._advise(now)
            gauges = [
                *replica_gauges(advice.desired, advice.holds),
                *advice_gauges(advice, self.advisor, self.config.serve),
            ]
        except Exception as error:
            logger.warning(
                "No advice this round: %s",
                error,
                exc_info=not isinstance(error, OSError | InputError),
            )
            advice, held = None, self.advisor.hold()
            gauges = replica_gauges(held, dict.fromkeys(held, "stale input"))
        if fresh := advice is not None and advice.plan is not None:
            self._advised_at = now.timestamp()
        self._collector.gauges = [
            *gauges,
            Gauge("fastpert_advice_timestamp_seconds", self._advised_at),
            Gauge(
                "fastpert_model_timestamp_seconds",
                self.advisor.planner.model.fitted_.until / NS_PER_SECOND,
            ),
            Gauge("fastpert_healthy", fresh, {"part": "input"}),
            Gauge("fastpert_healthy", self._models_healthy, {"part": "model files"}),
        ]
        return advice

    def __enter__(self) -> Self:
        serving = self.config.serve
        try:
            self._server, _ = self._client.start_http_server(
                serving.port, serving.host, self.registry
            )
        except OSError as error:
            raise OSError(
                f"Can't listen on {serving.host}:{serving.port} ({error}). Change [serve]."
            ) from None
        self.port: int = self._server.server_port
        self._stop.clear()
        self._worker = threading.Thread(target=self._work, name="fastpert", daemon=True)
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._server.shutdown()
        self._server.server_close()
        self._worker.join(5)  # A round that waits on a dead server has nothing to lose.

    def _work(self) -> None:
        every = duration_of("every", self.config.serve.every or self.config.step).total_seconds()
        self.step()
        # A quarter of a period after each step's end, its samples are in.
        while not self._stop.wait(every - (time.time() - every / 4) % every):
            self.step()

    def _advise(self, now: pd.Timestamp) -> Advice:
        config, step = self.config, self.advisor.forecaster.step_
        first = now - step * (self.advisor.forecaster.fitted_.lengths.context + RECORD_STEPS)
        since = (
            first
            if self._history is None
            else max(first, min(self._history["time"].max(), now) - _REREAD_STEPS * step)
        )
        with Prometheus(
            **config.prometheus.arguments(Path(config.folder)), progress=False
        ) as prometheus:
            history = fetch_metrics(config, prometheus, since, now)
            measured = {}
            for api, query in (
                (api, slo.measured_ms) for api, slo in config.slo.items() if slo.measured_ms
            ):
                rows = prometheus.query_range(query, now - step, now, config.step)
                measured[api] = rows["value"][rows["time"] == rows["time"].max()].max()
        if self._history is not None:
            times = self._history["time"]
            history = pd.concat(
                [self._history[(times >= first) & (times < since)], history], ignore_index=True
            )
        self._history = history
        return self.advisor.advise(history, now, measured)

    def _versions(self) -> list[tuple[int, int, int] | None]:
        stats = (path.stat() if path.exists() else None for path in self._paths)
        return [stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]

    def _load(self) -> tuple[Any, SLOForecaster]:
        models, asked = list[Any](), self.config.all_queries
        for path, kind in zip(self._paths, (FastPERTRegressor, SLOForecaster), strict=True):
            model: Any = load(path) if path.exists() else None
            if type(model).__name__ != kind.__name__:
                raise InputError(
                    f"{path} holds no {kind.__name__}. Run: fastpert train CONFIG.toml"
                )
            used = model.features_ + ["rate"] * (kind is SLOForecaster)
            if other := [
                name
                for name in used
                if "".join(model.queries_.get(name, "?").split())
                != "".join(asked.get(name, "").split())
            ]:
                raise InputError(
                    f"{path} was not trained on the configured queries for {listed(other)}, so its "
                    "answers wouldn't apply. Restore them, or run: fastpert train CONFIG.toml"
                )
            models.append(model)
        if models[1].step_ != duration_of("step", self.config.step):
            raise InputError(
                f"{self._paths[1]} was trained with a step of {models[1].step_}. Train it again."
            )
        return make_planner(self.config, models[0]), models[1]

    def _reload(self) -> None:
        try:
            if self._loaded != (versions := self._versions()):
                self._loaded = versions
                self.advisor.planner, self.advisor.forecaster = self._load()
                self.advisor.latency_error.clear()
                self._models_healthy = True
                logger.info("Took up new models.")
        except Exception as error:
            self._models_healthy = False
            logger.warning("Keeping the models in use: %s", error)
