"""More traces than fit in memory, built and reduced a part at a time."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fastpert._arrays import split_by
from fastpert._extras import require
from fastpert._progress import progress_bar
from fastpert.errors import InputError, check_range
from fastpert.graph.builder import TracePERTGraph
from fastpert.graph.coverage import require_a_match
from fastpert.graph.parcels import Reader, pack, partition_of, unpack
from fastpert.graph.report import Report, merge_reports
from fastpert.graph.traces import Traces
from fastpert.readers.documents import JSON_SUFFIXES
from fastpert.tables.metrics import Metrics
from fastpert.tables.sheets import TABLE_SUFFIXES
from fastpert.tables.sources import Source, list_paths
from fastpert.tables.spans import id_array

T = TypeVar("T")

_PART_BYTES = 100 * 2**20  # Unpacked; about a million rows of CSV.
_USUAL_PACKING = 8
_MERGED_AT_ONCE = 4


class TraceShards:
    """Files of traces that `FastPERTRegressor.fit` and `score` take in place of `Traces`.

    Dask brings each trace's rows together, on the current `dask.distributed` client if there is
    one, and otherwise in this process through temporary files.

    Args:
        source: The files, as for any reader.
        reader: Such as `fp.read_alibaba`, or any function from a list of paths to a span table.
        metrics: The metric table, which stays in memory.
        graph: The settings of the build.
        share: Keep this share of the traces, whole, by a hash of their ids.
        whole_files: Promise that no trace is spread over files. This needs no Dask.
        partitions: How many parts to work in. Default: one per 100 MiB of unpacked input.

    Attributes:
        report: That of the last pass over the files.
    """

    def __init__(
        self,
        source: Source,
        reader: Reader,
        metrics: pd.DataFrame | None = None,
        *,
        graph: TracePERTGraph | None = None,
        share: float = 1.0,
        whole_files: bool = False,
        partitions: int | None = None,
    ) -> None:
        check_range("share", share, 1e-9, 1)
        check_range("partitions", 1 if partitions is None else partitions, 1, whole=True)
        self.paths = list_paths(source, TABLE_SUFFIXES + JSON_SUFFIXES)
        if not self.paths:
            raise InputError(f"Found no file of traces in {source}.")
        self.reader, self.graph, self.share, self.whole_files = (
            reader,
            graph or TracePERTGraph(),
            share,
            whole_files,
        )
        self.metrics = self.graph.check_metrics(metrics)
        packed = (".gz", ".tgz", ".parquet")
        self._sizes = np.array(
            [
                Path(p).stat().st_size * (_USUAL_PACKING if p.endswith(packed) else 1)
                for p in self.paths
            ]
        )
        self.partitions = partitions or max(1, math.ceil(self._sizes.sum() * share / _PART_BYTES))
        self.report: Report | None = None
        self._window = (np.iinfo(np.int64).min, np.iinfo(np.int64).max)

    def __repr__(self) -> str:
        return f"<TraceShards: {len(self.paths):,} files in {self.partitions:,} partitions>"

    def between(self, start: Any = None, end: Any = None) -> "TraceShards":
        """Return the requests that start from `start` and before `end`; times default to UTC."""
        shards = copy.copy(self)
        first, last = (
            old if new is None else pd.Timestamp(new).value
            for old, new in zip(self._window, (start, end), strict=True)
        )
        shards._window = (max(first, self._window[0]), min(last, self._window[1]))
        return shards

    def reduce(self, work: Callable[[Traces], T], merge: Callable[[list[T]], T]) -> T | None:
        """Return the merged results of `work` on every part that has requests, or None."""
        build = partial(
            _build,
            graph=replace(self.graph, min_traces=1, progress=False),
            window=self._window,
            work=work,
        )
        combine = partial(_combine, merge=merge)
        result, self.report, start = (self._in_turn if self.whole_files else self._on_dask)(
            build, combine
        )
        require_a_match(self.report.coverage, start, self.metrics)
        return result

    def _reads(self) -> list[list[str]]:
        """Group small files, so that each read is worth a task."""
        group = (
            (self._sizes.cumsum() - self._sizes)
            * self.partitions
            // max(1, self._sizes.sum() * self.share)
        )
        group = pd.factorize(group)[0]
        return [[self.paths[i] for i in rows] for rows in split_by(group, group.max() + 1)]

    def _in_turn(self, build: Any, combine: Any) -> Any:
        results: list[Any] = []
        for paths in progress_bar(self._reads(), "Reducing", self.graph.progress):
            spans = self.reader(paths)
            if self.share < 1:
                spans = spans[partition_of(id_array(spans["trace_id"]), 1, self.share) == 0]
            results = [combine([*results, build(spans, self.metrics)])]
        return results[0]

    def _on_dask(self, build: Any, combine: Any) -> Any:
        dask, frames = require("dask", "dask"), require("dask.dataframe", "dask")
        distributed = require("distributed", "dask")
        try:
            client = distributed.get_client()
        except ValueError:
            client = None
        meta = pd.DataFrame({"partition": np.zeros(0, np.int64), "parcel": np.zeros(0, object)})
        packing = partial(pack, reader=self.reader, partitions=self.partitions, share=self.share)
        metrics = dask.delayed(self.metrics, traverse=False, name=f"metrics-{id(self.metrics)}")
        # Parcels are bytes, which Dask would otherwise take for text.
        with dask.config.set({"dataframe.convert-string": False}):
            parcels = frames.from_map(packing, self._reads(), meta=meta, enforce_metadata=False)
            method = "disk" if client is None else "p2p"
            shuffled = parcels.set_index(
                "partition", divisions=list(range(self.partitions + 1)), shuffle_method=method
            )
            parts = [
                dask.delayed(_open)(part, self.reader, build, metrics)
                for part in shuffled.to_delayed()
            ]
            while len(parts) > 1:
                parts = [
                    dask.delayed(combine)(parts[i : i + _MERGED_AT_ONCE])
                    for i in range(0, len(parts), _MERGED_AT_ONCE)
                ]
            with progress_bar(None, "Reducing", self.graph.progress) as bar:
                if client is None:
                    return parts[0].compute(
                        scheduler="sync",
                        callbacks=[(None, None, None, lambda *_: bar.update(), None)],
                    )
                future = client.compute(parts[0])
                while True:
                    with suppress(TimeoutError):
                        # Large arrays arrive read-only, which scipy's indexing refuses.
                        return copy.deepcopy(future.result(timeout=1))
                    bar.update()


def _open(parcels: pd.DataFrame, reader: Reader, build: Any, metrics: Metrics) -> Any:
    return build(unpack(parcels, reader), metrics)


def _build(
    spans: pd.DataFrame, metrics: Metrics, graph: TracePERTGraph, window: tuple[int, int], work: Any
) -> Any:
    """Return a part's result, its report, and its first and last start."""
    everything = graph.build_part(spans, metrics)
    start = everything.start
    traces = everything[slice(*np.searchsorted(start, window))]
    return (
        work(traces) if len(traces) else None,
        everything.report,
        np.append(start[:1], start[-1:]),
    )


def _combine(parts: list[Any], merge: Any) -> Any:
    results, reports, starts = zip(*parts, strict=True)
    found = [result for result in results if result is not None]
    return merge(found) if found else None, merge_reports(reports), np.concatenate(starts)
