import numpy as np
import pandas as pd
import pytest
from support import T0, build, counted, nodes, span_table

import fastpert as fp
from fastpert.graph.names import without_ids

GATEWAY = [
    (1, None, "gateway", 0, 100, {"operation": "ingress"}),
    (2, 1, "auth", 1, 5),
    (3, 1, "gateway", 6, 95, {"operation": "egress"}),
    (4, 3, "shop", 10, 90, {"operation": "checkout"}),
]


def test_an_inner_span_can_be_the_request():
    traces = build(*GATEWAY, root="checkout")
    assert traces.frame[["api", "latency_ms"]].values.tolist() == [["shop checkout", 80]]
    assert counted(traces.report.left_out, "outside") == 3


def test_the_span_below_a_gateway_can_name_the_api():
    assert build(*GATEWAY, gateways="gate*").frame[["api", "latency_ms"]].values.tolist() == [
        ["shop checkout", 100]
    ]


def test_no_match_lists_the_roots_seen():
    with pytest.raises(fp.InputError, match="roots seen are 'gateway ingress'"):
        build(*GATEWAY, root="pay")


def test_one_fit_serves_many_apis():
    parts = [
        span_table((1, None, "a", 0, ms, {"operation": op}), trace=op)
        for op, ms in (("x", 5), ("y", 70))
    ]
    traces = fp.TracePERTGraph().build(pd.concat(parts))
    assert fp.FastPERTRegressor().fit(traces).what_if()["mean_ms"].to_dict() == pytest.approx(
        {"a x": 5, "a y": 70}
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/user/123", "/user/{id}"),
        ("GET /o/3f2b8c1e-9a4d-4e21-b7aa-0c5d6e7f8a9b/items?x=1", "GET /o/{id}/items"),
        ("/product/OLJCESPC7Z", "/product/{id}"),
        ("/blob/5f3a9c0d12ef", "/blob/{id}"),
        ("/api/v1/travel2service/trips", None),
        ("/oauth2/token", None),
        ("/hipstershop.Cart/GetCart", None),
        ("6184be0ba70baacff49730440a616c75", None),
    ],
)
def test_ids_leave_operation_names(name, expected):
    assert without_ids(name) == (expected or name)


def test_ids_make_no_apis_but_an_api_column_stands():
    row = (1, None, "a", 0, 5)
    assert build((*row, {"operation": "/user/1"})).frame["api"][0] == "a /user/{id}"
    assert build((*row, {"operation": "/user/1"}), keep_ids=True).frame["api"][0] == "a /user/1"
    assert build((*row, {"api": " /user/1"})).frame["api"][0] == " /user/1"


@pytest.mark.parametrize("names", [fp.workload_name, {"cart-*": "cart"}])
def test_pods_map_to_services(names):
    spans = span_table((1, None, "cart", 0, 5))
    pods = ["cart-7d9f5c6b8-x2k4z", "cart-7d9f5c6b8-qq9bc"]
    metrics = pd.DataFrame({"time": T0 + pd.Timedelta("10s"), "service": pods, "cpu": [0.2, 0.4]})
    with pytest.raises(fp.InputError, match=r"'cart'.*'cart-7d9f5c6b8-qq9bc'.*service_names="):
        fp.TracePERTGraph().build(spans, metrics)
    traces = fp.TracePERTGraph(service_names=names).build(spans, metrics)
    assert traces.report.coverage["share"].to_dict() == {"cart": 1}
    state = pd.DataFrame({"service": ["cart-66bb7c9d4-zzzzz"], "cpu": [0.3]})
    assert "no fresh" not in fp.FastPERTRegressor().fit(traces).what_if(state)["reason"].iloc[0]


def test_metrics_from_another_time_are_refused():
    metrics = pd.DataFrame({"time": [T0 + pd.Timedelta("2h")], "service": "a", "cpu": 0.5})
    with pytest.raises(fp.InputError, match="time zones"):
        fp.TracePERTGraph().build(span_table((1, None, "a", 0, 5)), metrics)


def test_the_papers_filters():
    covered = [span_table((1, None, "a", 0, 9), trace=i) for i in range(2)]
    rare = span_table((1, None, "a", 0, 9, {"operation": "rare"}), trace=2)
    bare = span_table((1, None, "a", 0, 9), (2, 1, "db", 1, 2), trace=3)
    metrics = pd.DataFrame({"time": [T0], "service": "a", "cpu": 0.5})
    traces = fp.TracePERTGraph(min_coverage=0.6, min_traces=2).build(
        pd.concat([*covered, rare, bare]), metrics
    )
    assert traces.frame["trace_id"].tolist() == [0, 1]
    assert [counted(traces.report.left_out, why) for why in ("min_coverage", "min_traces")] == [
        2,
        1,
    ]


def test_indexing_keeps_each_request_with_its_graph(traces):
    mask = traces.latency > np.median(traces.latency)
    for key in (mask, [7, 3, 3], (np.array([5, 900]), ...), slice(10, 20), -1):
        part = traces[key]
        np.testing.assert_array_equal(part.latency, np.atleast_1d(traces.latency[key]))
        np.testing.assert_allclose(
            part.tasks.total(part.tasks.weights() * part.tasks.delay), part.latency
        )
    assert len(traces[[]]) == 0
    train, test = traces.split(0.75)
    assert (train.shape, len(test)) == ((15_000,), 5000)
    assert train.start.max() <= test.start.min()


def test_inputs_are_not_modified(tables):
    before = [table.copy() for table in tables]
    fp.TracePERTGraph().build(*tables)
    for table, copy in zip(tables, before, strict=True):
        pd.testing.assert_frame_equal(table, copy)


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_times_come_in_any_resolution_and_zone(unit):
    spans = span_table((1, None, "a", 0, 9000), (2, 1, "b", 1000, 5000))
    spans["start"] = spans["start"].dt.as_unit(unit).dt.tz_convert("Asia/Tokyo")
    spans["duration"] = spans["duration"].dt.as_unit(unit)
    traces = fp.TracePERTGraph().build(spans)
    assert nodes(traces, "delay_ms") == [(1000,), (4000,), (4000,), (4000,)]
    assert traces.frame["start"][0] == T0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.drop(columns="service"), "no column 'service'"),
        (lambda s: s.assign(duration=5), "true unit"),
        (lambda s: s.assign(sample_weight=-1), "sample_weight -1"),
        (lambda s: "spans.csv", "must be a DataFrame"),
    ],
)
def test_a_bad_span_table_is_explained(change, message):
    with pytest.raises(fp.InputError, match=message):
        fp.TracePERTGraph().build(change(span_table((1, None, "a", 0, 9))))


def test_an_empty_table_gives_empty_traces(tables):
    traces = fp.TracePERTGraph().build(tables[0][:0], tables[1])
    assert (len(traces), traces.report.spans_read) == (0, 0)
    assert "no requests" in repr(traces)
