import os
from functools import partial

import numpy as np
import pandas as pd
import pytest
from distributed import Client

import fastpert as fp
from fastpert.latency.method import resolve
from fastpert.latency.regressor import _summarised
from fastpert.latency.summary import merge


@pytest.fixture(scope="module")
def scattered(simulator, tmp_path_factory):
    """Alibaba files among which every trace's rows are scattered, and their metrics."""
    folder, (spans, metrics) = tmp_path_factory.mktemp("calls"), simulator.simulate(4000, "1h")
    fp.datasets.write_spans(spans, folder / "all", "alibaba2021")
    rows = pd.read_csv(folder / "all", dtype=str).sample(frac=1, random_state=0)
    for i in range(5):
        rows[i::5].to_csv(folder / f"{i}.csv", index=False)
    return folder, metrics


@pytest.fixture(scope="module")
def in_memory(scattered):
    return fp.TracePERTGraph().build(fp.read_alibaba(scattered[0]), scattered[1])


def summariser(traces):
    method = resolve(fp.FastPERTRegressor().get_params(), traces.metrics)
    return partial(_summarised, method=method, y=None, sample_weight=None)


def assert_same_counts(ours, theirs):
    pd.testing.assert_frame_equal(ours.groups, theirs.groups)
    for mine, other in zip(ours.matrices, theirs.matrices, strict=True):
        np.testing.assert_allclose(mine.toarray(), other.toarray())


def test_shards_give_the_counts_report_and_accuracy_of_memory(scattered, in_memory):
    shards = fp.TraceShards(scattered[0], fp.read_alibaba, scattered[1], partitions=6)
    assert_same_counts(
        shards.reduce(summariser(in_memory), merge), summariser(in_memory)(in_memory)
    )
    assert repr(shards.report) == repr(in_memory.report)
    train, test = in_memory.split(0.75)
    cut = test.frame["start"][0]
    sharded, whole = (
        fp.FastPERTRegressor().fit(shards.between(end=cut)),
        fp.FastPERTRegressor().fit(train),
    )
    np.testing.assert_allclose(sharded.predict(test), whole.predict(test), rtol=0.02)
    assert sharded.score(shards.between(cut)) == pytest.approx(sharded.score(test))
    assert sharded.score(test) == pytest.approx(whole.score(test), abs=0.005)


def test_a_worker_that_dies_midway_changes_nothing(scattered, in_memory, tmp_path):
    summarise = summariser(in_memory)

    def work(traces):
        if len(list(tmp_path.iterdir())) >= 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        (tmp_path / str(traces.start[0])).touch()
        return summarise(traces)

    shards = fp.TraceShards(scattered[0], fp.read_alibaba, scattered[1], partitions=6)
    with Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_port=0,
        silence_logs=50,
    ):
        assert_same_counts(shards.reduce(work, merge), summarise(in_memory))
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize(
    ("form", "reader"), [("parquet", fp.read_span_table), ("json", fp.read_otlp)]
)
def test_sampling_keeps_traces_whole_with_or_without_dask(simulator, tmp_path, form, reader):
    spans, models = simulator.simulate(900)[0], []
    for whole_files, key in ((True, spans["trace_id"]), (False, spans["span_id"])):
        (folder := tmp_path / str(whole_files)).mkdir()
        for i in range(3):
            fp.datasets.write_spans(
                spans[key % 3 == i], folder / f"{i}.{form}", form.replace("json", "otlp")
            )
        shards = fp.TraceShards(
            folder,
            reader,
            share=0.5,
            whole_files=whole_files,
            partitions=3,
            graph=fp.TracePERTGraph(strict=True),
        )
        models.append(fp.FastPERTRegressor().fit(shards))
        assert 400 < shards.report.traces_kept < 500
    np.testing.assert_allclose(*(model.what_if()["mean_ms"] for model in models), rtol=0.01)


def test_min_traces_counts_over_all_shards(scattered, in_memory):
    counts = in_memory.frame["api"].value_counts()
    shards = fp.TraceShards(
        scattered[0],
        fp.read_alibaba,
        graph=fp.TracePERTGraph(min_traces=counts.max()),
        partitions=3,
    )
    assert fp.FastPERTRegressor().fit(shards).apis_ == [counts.idxmax()]
