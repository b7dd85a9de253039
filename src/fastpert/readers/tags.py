"""What the tags of Jaeger, OpenTelemetry and Zipkin spans say about them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from fastpert._arrays import Bools, Floats, Ints
from fastpert.tables.frames import categories

METHOD = ("http.request.method", "http.method")
ROUTE = ("http.route",)
STATUS = ("http.response.status_code", "http.status_code")
RATE = ("sampling.probability", "sampling.rate", "sample_rate")
ONE_IN = ("SampleRate", "sampleRate", "sampling.adjusted_count")
TRACE_STATE = "w3c.tracestate"
INSTANCE = ("k8s.pod.name", "service.instance.id", "host.name", "hostname", "ip")
_OTHERS = ("span.kind", "error", "otel.status_code", "sampler.type", "sampler.param")
MEANINGFUL = frozenset((*METHOD, *ROUTE, *STATUS, *RATE, *ONE_IN, TRACE_STATE, *_OTHERS))


class Tags:
    """The tags of many spans: `which` set of tags each has, and (set, key, value) triples."""

    def __init__(self, which: Ints, triples: list[tuple[int, str, Any]]) -> None:
        self._which, self._sets = which, which.max(initial=-1) + 1
        rows, keys, values = (list(map(itemgetter(i), triples)) for i in range(3))
        self._rows = np.array(rows, np.int64)
        self._values = np.fromiter(values, object, len(values))
        self._keys, names = pd.factorize(np.array(keys, object))
        self._codes = {name: code for code, name in enumerate(names)}

    def _column(self, keys: Sequence[str], meaning: Callable[[str], Any], absent: Any) -> Any:
        """Return the meaning of each set's first present key, worked out once per value."""
        column = np.full(self._sets, absent, object if absent is None else None)
        for key in reversed([key for key in keys if key in self._codes]):
            hits = np.flatnonzero(self._keys == self._codes[key])
            codes, values = pd.factorize(np.array(list(map(str, self._values[hits])), object))
            column[self._rows[hits]] = np.array(list(map(meaning, values)), column.dtype)[codes]
        return column

    def numbers(self, key: str, meaning: Callable[[str], int]) -> Any:
        """Return an integer for each span's value of a tag, 0 where it has none."""
        return self._column([key], meaning, 0)[self._which]

    def failed(self) -> Bools:
        """Mark spans that record an error or a server's failure. Zipkin's tag holds a message."""
        return (
            self._column(["error"], lambda value: value.lower() not in ("false", "0"), False)
            | self._column(["otel.status_code"], lambda value: value.upper() == "ERROR", False)
            | self._column(STATUS, lambda value: 500 <= _number(value) < 600, False)
        )[self._which]

    def routes(self, api_tags: Sequence[str]) -> pd.Categorical:
        """Return each span's values of `api_tags`, or else its HTTP method and route."""
        keys: list[Sequence[str]] = [(tag,) for tag in api_tags] or [METHOD, ROUTE]
        parts = [self._column(names, str, None) for names in keys]
        rows = np.flatnonzero(pd.notna(np.array(parts if api_tags else parts[1:])).any(axis=0))
        names = [
            " ".join(filter(None, words)) for words in zip(*(p[rows] for p in parts), strict=True)
        ]
        codes = np.full(self._sets, -1)
        codes[rows], distinct = pd.factorize(np.array(names, object))
        return categories(codes[self._which], distinct)

    def sample_weights(self) -> Floats:
        """Return 1 over each span's recorded probability of being sampled; NaN if unrecorded."""
        # Other Jaeger samplers' parameter is a rate limit or a switch, not a probability.
        random = self._column(["sampler.type"], ("probabilistic", "lowerbound").__contains__, False)
        chance = np.full(self._sets, np.nan)
        for recorded in (
            np.where(random, self._column(["sampler.param"], _number, np.nan), np.nan),
            self._column(RATE, _number, np.nan),
            self._column(ONE_IN, lambda value: 1 / (_number(value) or np.nan), np.nan),
            self._column([TRACE_STATE], _chance_in_trace_state, np.nan),
        ):
            chance = np.where((recorded > 0) & (recorded <= 1), recorded, chance)
        return 1 / chance[self._which]


def _number(value: str) -> float:
    with suppress(ValueError):
        return float(value)
    return np.nan


def _chance_in_trace_state(state: str) -> float:
    """Read OpenTelemetry's rejection threshold, or its older power of two."""
    if found := re.search(r"(?:^|,)\s*ot=(?:[^,]*;)?th:([0-9a-f]{1,14})\b", state):
        return 1 - int(found[1], 16) / 16 ** len(found[1])
    found = re.search(r"(?:^|,)\s*ot=(?:[^,]*;)?p:(\d\d?)\b", state)
    return 2.0 ** -int(found[1]) if found else np.nan
