import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_paths_sum_to_latency, build, first_graph, nodes, span_table

import fastpert as fp
from fastpert import _kernels


@st.composite
def trees(draw, most=7):
    """Rows of a trace on a coarse clock, so that ties and overruns are common."""
    rows = [(0, None, "s0", 0, 12)]
    for span in range(1, draw(st.integers(1, most))):
        parent = rows[draw(st.integers(0, span - 1))]
        start = draw(st.integers(parent[3], parent[4]))
        kind = {"kind": draw(st.sampled_from([None, "client", "server", "consumer"]))}
        rows.append(
            (span, parent[0], f"s{span}", start, draw(st.integers(start, parent[4] + 3)), kind)
        )
    return rows


def test_figure_4_of_the_paper():
    graph = first_graph(build((1, None, "A", 0, 10), (2, 1, "B", 1, 4), (3, 1, "C", 3, 9)))
    order = sorted(graph, key=lambda v: graph.nodes[v]["service"])  # A1 to A5, B1, C1
    weights = np.array([graph.nodes[v]["weight"] for v in order])
    np.testing.assert_allclose(weights, np.array([3, 2, 1, 2, 3, 1, 1]) / 3)
    assert weights @ [1, 2, 1, 5, 1, 4, 3] == pytest.approx(28 / 3)
    edges = {(order.index(u), order.index(v)) for u, v in graph.edges}
    assert edges == {(0, 1), (1, 2), (2, 3), (3, 4), (0, 5), (5, 3), (1, 6), (6, 4)}


@given(trees())
def test_weights_equal_path_enumeration_and_matrix_powers(rows):
    graph = first_graph(build(*rows))
    source, sink = graph.graph["source"], graph.graph["sink"]
    weights = [graph.nodes[v]["weight"] for v in graph]
    paths = list(nx.all_simple_paths(graph, source, sink)) or [[source]]
    np.testing.assert_allclose(weights, [np.mean([v in p for p in paths]) for v in graph])
    adjacency = nx.to_numpy_array(graph)
    powers = sum(np.linalg.matrix_power(adjacency, k) for k in range(len(graph)))
    np.testing.assert_allclose(weights, powers[source] * powers[:, sink] / powers[source, sink])
    for path in paths:
        assert sum(graph.nodes[v]["delay_ms"] for v in path) == pytest.approx(12)


@given(trees(), st.randoms(use_true_random=False))
def test_longest_path_equals_networkx(rows, random):
    traces = build(*rows)
    graph = first_graph(traces)
    delay = np.array([random.random() for _ in graph])
    paths = list(nx.all_simple_paths(graph, 0, len(graph) - 1)) or [[0]]
    assert traces.tasks.longest_path(delay) @ delay == pytest.approx(
        max(delay[p].sum() for p in paths)
    )


def test_5000_calls_in_a_row():
    traces = build(
        (0, None, "a", 0, 10_001), *((i, 0, "b", 2 * i - 1, 2 * i) for i in range(1, 5001))
    )
    expected = np.append(np.tile([1, 0.5, 0.5], 5000), 1)
    np.testing.assert_allclose(traces.tasks.weights("all"), expected, rtol=1e-8)
    assert fp.FastPERTRegressor().fit(traces).predict(traces) == pytest.approx([10_001])


def test_a_nesting_depth_of_5000():
    depth = 5000
    traces = build(
        *((i, i - 1 if i else None, f"s{i % 7}", i, 2 * depth - i) for i in range(depth))
    )
    # Span i has one path through its own wait, and each deeper span adds another.
    np.testing.assert_allclose(
        traces.tasks.weights("all")[:depth], 1 - np.arange(depth) / depth, rtol=1e-8
    )
    assert_paths_sum_to_latency(traces)
    assert fp.FastPERTRegressor().fit(traces).predict(traces) == pytest.approx([2 * depth])


def test_at_equal_times_an_end_comes_before_the_next_start():
    traces = build((1, None, "a", 0, 9), (2, 1, "b", 1, 4), (3, 1, "c", 4, 4), (4, 1, "d", 4, 8))
    critical = [name for name, on in nodes(traces, "service", "critical") if on and name != "a"]
    assert critical == ["b", "c", "d"]


@pytest.mark.parametrize("name", ["boutique", "trainticket"])
def test_weighted_delays_sum_to_latency_in_real_tables(real_traces, name):
    assert len(real_traces[name]) == {"boutique": 46_372, "trainticket": 4483}[name]
    assert_paths_sum_to_latency(real_traces[name])


@given(st.lists(trees(), min_size=1, max_size=3), st.data())
def test_broken_traces_still_give_sound_graphs_in_any_order(forest, data):
    spans = pd.concat(
        [span_table(*rows, trace=i) for i, rows in enumerate(forest)], ignore_index=True
    )

    def some(values):
        return data.draw(
            st.lists(st.sampled_from(values), min_size=len(spans), max_size=len(spans))
        )

    spans["start"] += pd.to_timedelta(some([0, 0, 0, -30, 7, 100_000]), unit="ms")
    spans["duration"] *= some([1, 1, 1, 1, 0, -1])
    spans["span_id"] += some([0, 0, 0, 0, 1])
    spans["parent_id"] = spans["parent_id"].astype(float) + some([0, 0, 0, 0, 2, 50])
    spans = spans.loc[spans.index.repeat(some([1, 1, 1, 0, 2]))]
    traces = fp.TracePERTGraph().build(spans)
    report = traces.report
    assert report.spans_read == len(spans) == report.spans_kept + report.spans_left_out
    assert report.traces_read == spans["trace_id"].nunique()
    assert_paths_sum_to_latency(traces)
    shuffled = fp.TracePERTGraph().build(spans.iloc[data.draw(st.permutations(range(len(spans))))])
    pd.testing.assert_frame_equal(shuffled.frame, traces.frame)
    assert repr(shuffled.report) == repr(report)
    for trace_id, latency in zip(traces.frame["trace_id"], traces.latency, strict=True):
        graph = traces.graph(trace_id)
        assert nx.is_directed_acyclic_graph(graph)
        assert nx.utils.graphs_equal(graph, shuffled.graph(trace_id))
        assert pd.Timedelta(milliseconds=latency) in set(
            spans["duration"][spans["trace_id"] == trace_id]
        )


def test_interpreted_and_compiled_kernels_agree(simulator, monkeypatch):
    spans = simulator.simulate(60)[0].astype({"span_id": "string", "parent_id": "string"})
    results = []
    for budget in (float("inf"), 0):
        monkeypatch.setattr(_kernels, "INTERPRETED_ELEMENTS", budget)
        tasks = fp.TracePERTGraph().build(spans).tasks
        results.append([tasks.shapes(), tasks.delay, tasks.weights("all")])
    for interpreted, compiled in zip(*results, strict=True):
        np.testing.assert_allclose(interpreted, compiled)
