"""The names of operations and APIs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from fastpert._arrays import Array, Bools, Ints
from fastpert.graph.cutting import NAME_BITS
from fastpert.graph.tasks import kind_table
from fastpert.tables.checks import recode
from fastpert.tables.spans import Spans

UNKNOWN_SERVICE, UNKNOWN_OPERATION = "unknown_service", "unnamed"
_UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_ID = re.compile(
    r"""(?<=/)(?:
        \d[\d.,:-]*                                  # 123, 2024-01-31
      | (?=[a-fA-F]*\d)[0-9a-fA-F]{8,}               # a hash
      | (?=[A-Z]*\d)[0-9A-Z]{8,}                     # OLJCESPC7Z
      | [A-Za-z]+[_-]?\d{4,}                         # order-10293
      | (?=(?:[A-Za-z_-]*\d){3})[\w-]{16,}           # a token
      | [^/@\s]+(?:@|%40)[^/\s]+                     # an address
    )(?=[/\s]|$)|(?<=\W)"""
    + _UUID,
    re.VERBOSE,
)


def without_ids(name: str) -> str:
    """Replace the ids in a name's path, and drop its query.

    >>> without_ids("GET /v2/user/123/orders?page=4")
    'GET /v2/user/{id}/orders'
    """
    if "/" not in name and "-" not in name:
        return name
    return _ID.sub("{id}", re.sub(r"(/[^\s?]*)\?\S+", r"\1", name))


def matching(names: Sequence[str], patterns: str | Sequence[str]) -> Bools:
    """Mark the names that equal a pattern or fit its `*`."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return np.array(
        [any(n == p or ("*" in p and fnmatchcase(n, p)) for p in patterns) for n in names], bool
    )


@dataclass(frozen=True)
class Names:
    """Every span's names, as codes into sorted texts, so that no code depends on row order."""

    service: Ints  # -1 where missing.
    operation: Ints
    route: Ints  # -1 where missing.
    services: Array  # Ends with the name for a missing one, as `operations` does.
    operations: Array
    routes: Array

    @classmethod
    def of(cls, spans: Spans, rename: Callable[[str], str], tidy: Callable[[str], str]) -> "Names":
        """Return the spans' names with services renamed, and operations and routes tidied."""
        service, services = recode(spans.service[0], [rename(n) for n in spans.service[1]])
        operation, operations = recode(spans.operation[0], [tidy(n) for n in spans.operation[1]])
        route, routes = recode(spans.route[0], [tidy(n) for n in spans.route[1]])
        texts = ([*services, UNKNOWN_SERVICE], [*operations, UNKNOWN_OPERATION], [*routes, ""])
        return cls(service, operation, route, *(np.array(names, object) for names in texts))

    def pairs(self, service: Ints, operation: Ints) -> tuple[Ints, Array, Array]:
        """Return codes of (service, operation) pairs, and each pair's two texts."""
        width = len(self.operations)
        keys = (service % len(self.services)).astype(np.int64) * width + operation % width
        codes, distinct = pd.factorize(keys)
        return codes, self.services[distinct // width], self.operations[distinct % width]

    def labels(self, rows: Ints) -> tuple[Ints, list[str]]:
        """Return what the spans in `rows` would call a request: service, and route or operation."""
        pair, services, operations = self.pairs(self.service[rows], self.operation[rows])
        codes, distinct = pd.factorize(
            pair * len(self.routes) + self.route[rows] % len(self.routes)
        )
        pair, route = np.divmod(distinct, len(self.routes))
        texts = zip(services[pair], self.routes[route], operations[pair], strict=True)
        return codes, [f"{service} {route or operation}" for service, route, operation in texts]

    def selects(self, patterns: str | Sequence[str]) -> Bools:
        """Mark the spans whose service, operation, route or label is among `patterns`."""
        codes, labels = self.labels(np.arange(len(self.service)))
        return (
            matching(labels, patterns)[codes]
            | matching(list(self.services), patterns)[self.service]
            | matching(list(self.operations), patterns)[self.operation]
            | matching(list(self.routes), patterns)[self.route]
        )


def name_kinds(keys: Ints, services: Array, operations: Array) -> pd.DataFrame:
    """Return the kinds of task that keys stand for, given the texts of the spans' names."""
    own, target = keys >> (NAME_BITS + 3), (keys >> 3 & (1 << NAME_BITS) - 1) - 1
    return kind_table(
        {
            "service": services[own],
            "operation": operations[own],
            "stage": (keys >> 1 & 3).astype(np.int8),
            "target": np.append(services + " " + operations, "").astype(object)[target],
            "callee": np.where(keys & 1, services[target], "").astype(object),
        }
    )
