"""Metric tables from Prometheus' range queries."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fastpert._arrays import NS_PER_MS
from fastpert._progress import progress_bar
from fastpert.autoscale.http import Client, time_range
from fastpert.errors import InputError, ServerError, listed, warn
from fastpert.tables.checks import duration_of
from fastpert.tables.times import moments

_CHUNK_POINTS = 2000  # Prometheus refuses over 11,000, and long ranges can exhaust its memory.


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    histograms: msgspec.Raw = msgspec.Raw()


class _Data(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []
    infos: list[str] = []
    isPartial: bool = False


class Prometheus(Client):
    """A client of Prometheus, or of a server with its API. For the arguments, see `Client`."""

    def query_range(
        self, query: str, start: Any, end: Any = None, step: str = "60s"
    ) -> pd.DataFrame:
        """Return a row per sample: `time`, `value`, and a column per label.

        Times are multiples of `step`. NaN and infinite values are NaN. The server's warnings are
        passed on, and a reply that it calls partial is an error.
        """
        stride = duration_of("step", step).value // NS_PER_MS
        if not stride:
            raise InputError(f"step={step!r} must be at least a millisecond.")
        first, last = (moment // NS_PER_MS for moment in time_range(start, end))
        first, last = -(-first // stride) * stride, last // stride * stride
        chunks = progress_bar(
            range(first, last + 1, stride * _CHUNK_POINTS), "Querying", self.progress
        )
        # Both ends of a range are included, so a chunk stops one step before the next.
        found = [
            s
            for a in chunks
            for s in self._range(query, a, min(a + stride * (_CHUNK_POINTS - 1), last), stride)
        ]
        samples = [sample for series in found for sample in series.values]
        times = np.rint(np.array([t for t, _ in samples]) * 1000).astype(np.int64) * NS_PER_MS
        values = np.array([float(value) for _, value in samples])
        labels = pd.DataFrame([s.metric for s in found]).rename(
            columns={"time": "time_label", "value": "value_label"}
        )
        labels = labels.take(
            np.repeat(np.arange(len(found)), [len(s.values) for s in found]).astype(int)
        )
        table = pd.DataFrame(
            {"time": moments(times), "value": np.where(np.isfinite(values), values, np.nan)}
        )
        return pd.concat([table, labels.reset_index(drop=True)], axis=1)

    def metrics(
        self,
        queries: Mapping[str, str],
        start: Any,
        end: Any = None,
        step: str = "60s",
        *,
        label: str = "service",
        instance: str | None = None,
    ) -> pd.DataFrame:
        """Return a metric table with a column per query. Models fitted on it remember the queries.

        Args:
            queries: PromQL by column name, such as `kubernetes_queries` gives.
            start: The first time.
            end: The last. Default: now.
            step: The time between rows. A step that a query has no sample for is NaN.
            label: The label that names the service.
            instance: The label that names its instances, if the queries keep them apart.
        """
        end = pd.Timestamp.now("UTC") if end is None else end
        keys, columns = (
            {"time": "time", label: "service"} | ({instance: "instance"} if instance else {}),
            {},
        )
        for name, query in queries.items():
            rows = self.query_range(query, start, end, step)
            if rows.empty:
                warn(f"The query for {name!r} has no samples from {start} to {end}: {query}")
                continue
            if not set(keys) <= set(rows.columns) or rows.duplicated(list(keys)).any():
                raise InputError(
                    f"The query for {name!r} must give one series for each "
                    f"{listed(list(keys)[1:])}, but "
                    f"its labels are {listed(rows.columns[2:])}. Wrap it in sum by ({label}) (...)."
                )
            columns[name] = rows.set_index(list(keys))["value"]
        if not columns:
            raise ServerError(
                f"{self.url} has no samples for any of {listed(queries)} from {start} to {end}."
            )
        table = (
            pd.DataFrame(columns)
            .reindex(columns=list(queries))
            .sort_index()
            .rename_axis(list(keys.values()))
            .reset_index()
        )
        table.attrs["queries"] = dict(queries)
        return table

    def _range(self, query: str, first: int, last: int, stride: int) -> list[_Series]:
        seconds = {
            name: f"{ms / 1000:.3f}"
            for name, ms in {"start": first, "end": last, "step": stride}.items()
        }
        # Thanos would otherwise leave out a store that is down.
        reply = self._request(
            "POST",
            "/api/v1/query_range",
            data=seconds | {"query": query, "partial_response": "false"},
        )
        try:
            answer = msgspec.json.decode(reply.body, type=_Answer)
        except msgspec.DecodeError:
            raise ServerError(
                f"{self.url} doesn't answer as Prometheus does (HTTP {reply.status}: "
                f"{reply.excerpt})."
            ) from None
        if "too many samples" in answer.error and last > first:
            middle = first + (last - first) // stride // 2 * stride
            return self._range(query, first, middle, stride) + self._range(
                query, middle + stride, last, stride
            )
        if answer.data is None or answer.status != "success":
            raise (InputError if reply.status == 400 else ServerError)(
                f"{self.url} rejects {query!r}: {answer.error}"
            )
        if answer.isPartial:
            raise ServerError(
                f"{self.url} has only part of the data for {query!r}. Try again later."
            )
        if any(series.histograms for series in answer.data.result):
            raise InputError(
                f"{query!r} gives histograms. Wrap it in histogram_quantile or histogram_count."
            )
        for remark in answer.warnings + answer.infos:
            warn(f"{self.url} says of {query!r}: {remark}")
        return answer.data.result
