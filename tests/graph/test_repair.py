"""Faults that real traces have, each on its smallest trigger."""

import pandas as pd
import pytest
from support import (
    assert_paths_sum_to_latency,
    build,
    counted,
    extent,
    nodes,
    span_table,
    weight_of,
)

import fastpert as fp
from fastpert.graph import builder

CLIENT, SERVER = {"kind": "client"}, {"kind": "server"}
SKEWED = [
    (1, None, "a", 0, 100),
    (2, 1, "a", 10, 50, CLIENT),
    (3, 2, "b", 500, 520, SERVER),
    (4, 3, "c", 505, 510),
]


def test_a_skewed_server_moves_into_its_client_with_its_children():
    traces = build(*SKEWED)
    assert (extent(traces, "b"), extent(traces, "c")) == ((20, 40), (25, 30))
    assert counted(traces.report.repaired, "skew") == 1


@pytest.mark.parametrize("max_skew", [None, "100ms"])
def test_the_skew_correction_is_bounded_and_can_be_off(max_skew):
    traces = build(*SKEWED, max_skew=max_skew)
    assert counted(traces.report.repaired, "skew") == 0
    assert weight_of(traces, "b") == 0


def test_a_late_child_that_is_no_server_is_not_taken_for_skew():
    traces = build((1, None, "a", 0, 10), (2, 1, "b", 12, 14))
    assert counted(traces.report.repaired, "skew") == 0
    assert weight_of(traces, "b") == 0


def test_a_third_host_keeps_its_own_good_clock():
    traces = build(*SKEWED[:3], (4, 3, "b", 502, 518, CLIENT), (5, 4, "c", 23, 26, SERVER))
    assert extent(traces, "c") == (23, 26)


@pytest.mark.parametrize("child", [(12, 40), (5, 40)])
def test_a_child_that_outlives_its_parent_has_no_weight(child):
    traces = build((1, None, "a", 0, 10), (2, 1, "b", *child))
    assert traces.latency.tolist() == [10]
    assert weight_of(traces, "b") == 0
    assert counted(traces.report.repaired, "outlives") == 1


@pytest.mark.parametrize(
    ("beside", "wrappers"),
    [
        ([("a", 1, 99)], 1),
        ([("a", 1, 95), ("a", 1.5, 97)], 2),
        ([("a", 1, 60)], 0),  # Work of its own length,
        ([("a", 3, 98)], 0),  # work that starts after the call,
        ([("c", 1, 99)], 0),  # and other calls are all in parallel.
        ([("a", 1, 99, CLIENT)], 0),
    ],
)
def test_a_wrapper_beside_its_call_does_not_hide_a_faster_callee(beside, wrappers):
    call = [(1, None, "a", 0, 100), (2, 1, "a", 2, 98), (3, 2, "b", 3, 97)]
    traces = build(*call, *((4 + i, 1, *row) for i, row in enumerate(beside)), strict=True)
    assert counted(traces.report.repaired, "wrapper") == wrappers
    model = fp.FastPERTRegressor().fit(traces)
    assert model.predict(traces) == pytest.approx([100])
    eased = model.what_if(slowdown={"b": 0.5})["mean_ms"].iloc[0]
    assert eased == pytest.approx(53) if wrappers else eased > 60


def test_a_small_overrun_is_clipped():
    traces = build((1, None, "a", 0, 10), (2, 1, "b", 2, 10.5))
    assert (extent(traces, "b"), weight_of(traces, "b")) == ((2, 10), 0.5)
    assert counted(traces.report.repaired, "clipped") == 1


def test_a_client_that_timed_out_did_wait():
    traces = build((1, None, "a", 0, 50, CLIENT), (2, 1, "b", 5, 900, SERVER))
    assert (extent(traces, "b"), weight_of(traces, "b")) == ((5, 50), 0.5)


def test_a_consumer_is_not_awaited_even_if_it_ends_in_time():
    traces = build(
        (1, None, "a", 0, 50),
        (2, 1, "p", 5, 30, {"kind": "producer"}),
        (3, 2, "b", 8, 20, {"kind": "consumer"}),
    )
    assert (weight_of(traces, "p"), weight_of(traces, "b")) == (0.5, 0)


def test_an_unawaited_sibling_that_happens_to_end_first_can_be_marked():
    rows = [(1, None, "a", 0, 30), (3, 1, "c", 12, 25)]
    inferred = build(*rows, (2, 1, "log", 1, 10))
    marked = build(*rows, (2, 1, "log", 1, 10, {"detached": True}))
    assert (weight_of(inferred, "log"), weight_of(marked, "log")) == (0.5, 0)
    assert "inferred" in fp.Traces.graph.__doc__


def test_a_trace_without_its_root_is_left_out_and_nothing_is_hung_together():
    traces = build(("B", "A", "b", 0, 50), ("C", "A", "c", 10, 20))
    assert len(traces) == 0
    assert counted(traces.report.left_out, "partial") == 2
    with pytest.raises(fp.InputError, match="partial trace"):
        fp.FastPERTRegressor().fit(traces)


def test_partial_traces_can_be_kept():
    assert build(
        ("B", "A", "b", 0, 50), ("C", "B", "c", 10, 20), keep_partial=True
    ).latency.tolist() == [50]


def test_a_lost_inner_span_does_not_cost_the_request():
    traces = build((1, None, "a", 0, 50), (3, 2, "c", 10, 20))
    assert (traces.latency.tolist(), extent(traces, "c")) == ([50], (10, 20))
    assert counted(traces.report.repaired, "missing parent") == 1


@pytest.mark.parametrize("step", [1, -1])
def test_of_several_roots_the_earliest_counts(step):
    traces = build(*[(1, None, "a", 0, 10), (2, None, "b", 3, 90), (3, 2, "c", 4, 5)][::step])
    assert traces.frame[["api", "latency_ms"]].values.tolist() == [["a op", 10]]
    assert counted(traces.report.left_out, "second root") == 2


def test_a_cycle_is_cut_above_its_earliest_span():
    traces = build((1, None, "a", 0, 50), (2, 3, "b", 5, 30), (3, 2, "c", 10, 20))
    assert (weight_of(traces, "b"), weight_of(traces, "c")) == pytest.approx((2 / 3, 1 / 3))
    assert counted(traces.report.repaired, "cycle") == 1


def test_copies_are_dropped_and_retries_that_reuse_an_id_are_kept():
    call = (2, 1, "b", 1, 10)
    traces = build((1, None, "a", 0, 50), call, call, (2, 1, "b", 20, 40), (3, 2, "c", 25, 30))
    assert counted(traces.report.left_out, "copy") == counted(traces.report.repaired, "reused") == 1
    assert [s for (s,) in nodes(traces, "service") if s != "a"] == ["b", "b", "c", "b", "b"]
    assert extent(traces, "c") == (25, 30)


def test_an_inner_span_with_a_negative_duration_hands_its_children_up():
    traces = build((1, None, "a", 0, 50), (2, 1, "b", 30, 5), (3, 2, "c", 10, 20))
    assert (extent(traces, "c"), weight_of(traces, "c")) == ((10, 20), 0.5)
    assert counted(traces.report.left_out, "inner span") == 1


def test_a_zero_duration_is_legal_and_a_negative_root_is_no_label():
    assert build((1, None, "a", 0, 0)).latency.tolist() == [0]
    assert counted(build((1, None, "a", 5, 0)).report.left_out, "whose root has") == 1


@pytest.mark.parametrize(("root", "none"), [(1, 0), (1, -1), ("x", ""), ("x", "0000000000000000")])
def test_placeholders_for_no_parent(root, none):
    assert len(build((root, none, "a", 0, 5))) == 1


def test_ids_match_across_types():
    spans = span_table((1, None, "a", 0, 9), (2, 1, "b", 1, 5))
    for types in ({"span_id": str}, {"span_id": "category", "parent_id": "Int64"}):
        assert fp.TracePERTGraph(strict=True).build(spans.astype(types)).report.spans_kept == 2
    with pytest.raises(fp.InputError, match="Int64"):
        build((2**60, None, "a", 0, 9), (2, 2**60, "b", 1, 5))


def test_an_unknown_kind_is_counted_from_a_frame_or_a_file(tmp_path):
    kinds = ["SPAN_KIND_SERVER", "clinet", "SPAN_KIND_UNSPECIFIED", None]
    spans = span_table(
        *((i + 1, i or None, "a", i, 9 - i, {"kind": k}) for i, k in enumerate(kinds))
    )
    spans.to_parquet(tmp_path / "spans.parquet")
    for table in (spans, fp.read_span_table(tmp_path / "spans.parquet")):
        assert counted(fp.TracePERTGraph().build(table).report.repaired, "unknown span kind") == 1


def test_strict_mode_refuses_faults_but_not_messages():
    with pytest.raises(fp.InputError, match=r"clock skew.*'t'"):
        build(*SKEWED, strict=True)
    assert (
        len(build((1, None, "a", 0, 5), (2, 1, "b", 8, 20, {"kind": "consumer"}), strict=True)) == 1
    )


def test_a_trace_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(builder, "MAX_SPANS_PER_TRACE", 3)
    with pytest.raises(fp.InputError, match="Trace t has 4 spans"):
        build(*SKEWED)


def test_a_request_has_failed_when_its_root_has():
    inner = span_table((1, None, "a", 0, 9), (2, 1, "b", 1, 5, {"error": True}), trace="inner")
    root = span_table((1, None, "a", 10, 11, {"error": True}), trace="root")
    traces = fp.TracePERTGraph().build(pd.concat([inner, root]))
    assert (traces.frame["error"].tolist(), traces.report.failed) == ([False, True], 1)


def test_the_report_accounts_for_spans_and_escapes_names():
    spans = span_table((1, "gone", "a", 0, 9), trace="<script>")
    report = fp.TracePERTGraph().build(spans).report
    assert "1 read = 0 kept + 1 left out" in repr(report)
    assert "&lt;script&gt;" in report._repr_html_()
    assert "<script>" not in report._repr_html_()


@pytest.mark.parametrize(("second", "moved"), [(51, True), (51.2, False), (50, False)])
def test_calls_in_a_row_stay_so_when_starts_are_cut_to_milliseconds(second, moved):
    traces = build(
        (1, None, "web", 0, 110), (2, 1, "a", 1, 51.6), (3, 1, "b", second, second + 50.3)
    )
    begin = 51.6 if moved else second
    assert extent(traces, "b") == pytest.approx((begin, begin + 50.3))
    assert counted(traces.report.repaired, "rounded") == moved
    assert_paths_sum_to_latency(traces)


def test_a_fan_out_after_a_call_moves_together_and_short_parallel_calls_stay():
    calls = [("a", 1, 41.6), ("b", 41, 61.2), ("c", 41, 51.3), ("d", 70, 71.5), ("e", 71, 72.5)]
    traces = build((1, None, "web", 0, 80), *((2 + i, 1, *call) for i, call in enumerate(calls)))
    assert [extent(traces, name)[0] for name in "bce"] == [41.6, 41.6, 71]
