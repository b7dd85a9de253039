"""The TOML file that `fastpert train` and `fastpert serve` share."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

import msgspec

from fastpert.autoscale.kubernetes import kubernetes_queries
from fastpert.errors import InputError, listed
from fastpert.tables.checks import duration_of


class _Section(msgspec.Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    def given(self) -> dict[str, Any]:
        """Return the values that were set, so that the class they are for keeps its defaults."""
        return {
            name: value for name, value in msgspec.structs.asdict(self).items() if value is not None
        }


class Server(_Section, frozen=True):
    """Secrets are named, not written: `token_env` and `password_env` are environment variables."""

    url: str
    token_env: str | None = None
    token_file: str | None = None
    username: str | None = None
    password_env: str | None = None
    tenant: str | None = None
    headers: dict[str, str] | None = None
    verify: bool | str = True
    timeout: float = 20.0
    retries: int = 2

    def __repr__(self) -> str:
        return "Server(...)"  # The url and headers may hold secrets.

    def arguments(self, folder: Path) -> dict[str, Any]:
        """Return a client's arguments, with the secrets as they are now."""
        if unset := [
            name for name in (self.token_env, self.password_env) if name and name not in os.environ
        ]:
            raise InputError(f"The environment variable {listed(unset)} is not set.")
        token = (
            (folder / self.token_file).read_text()
            if self.token_file
            else os.environ.get(self.token_env or "")
        )
        return {
            name: getattr(self, name) for name in ("url", "tenant", "headers", "timeout", "retries")
        } | {
            "token": token,
            "auth": self.username and (self.username, os.environ.get(self.password_env or "", "")),
            "verify": folder / self.verify if isinstance(self.verify, str) else self.verify,
        }


class Kubernetes(_Section, frozen=True):
    namespace: str
    requests: str | None = None
    window: str | None = None
    sidecars: list[str] | None = None


class Objective(_Section, frozen=True):
    ms: float
    quantile: float = 0.95
    measured_ms: str | None = None  # PromQL for that quantile, as one series.


class Planning(_Section, frozen=True):
    min_replicas: int | dict[str, int] | None = None
    max_replicas: int | dict[str, int] | None = None
    costs: dict[str, float] | None = None
    margin: float = 0.05  # A minute's p95 is noisy.
    max_decrease: float = 0.2


class Guards(_Section, frozen=True):
    quantile: float | None = None
    max_increase: float | None = None
    calm: str | None = None
    max_model_age: str | None = None
    tolerance: float | None = None


class Training(_Section, frozen=True):
    metrics: str = "7D"
    traces: str = "1D"
    services: list[str] | None = None
    share: float = 1.0
    api_tags: list[str] = []
    gateways: list[str] = []
    forecaster: Literal["auto", "boosting", "linear", "last", "lstm", "transformer"] = "auto"
    horizon: int = 3


class Serving(_Section, frozen=True):
    host: str = "127.0.0.1"
    port: int = 9464
    every: str | None = None  # Default: the step.
    polaris_namespace: str | None = None
    polaris_gvk: str = "apps/v1/Deployment"


class Config(_Section, frozen=True):
    """A checked configuration. Paths in it are relative to its `folder`."""

    prometheus: Server
    slo: dict[str, Objective]
    jaeger: Server | None = None
    kubernetes: Kubernetes | None = None
    queries: dict[str, str] = {}
    label: str = "service"
    service_names: dict[str, str] = {}
    step: str = "60s"
    latency_model: str = "latency.fastpert"
    forecast_model: str = "forecast.fastpert"
    planner: Planning = Planning()
    guards: Guards = Guards()
    train: Training = Training()
    serve: Serving = Serving()
    folder: str = "."

    @property
    def all_queries(self) -> dict[str, str]:
        """The ready-made queries, overridden by those given."""
        return (
            kubernetes_queries(**self.kubernetes.given()) if self.kubernetes else {}
        ) | self.queries


def read_config(path: str | os.PathLike[str]) -> Config:
    """Read and check a configuration file."""
    path = Path(path)
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        config = msgspec.convert({"folder": str(path.resolve().parent)} | table, Config)
        for name, value in {"step": config.step, "every": config.serve.every or "1s"}.items():
            if not duration_of(name, value):
                raise InputError(f"{name} must be above 0.")
        if missing := [
            name for name in ("cpu", "rate", "replicas") if name not in config.all_queries
        ]:
            raise InputError(
                f"[queries] lacks {listed(missing)}. Add them, or a [kubernetes] section."
            )
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path}: {error}") from None
    return config
