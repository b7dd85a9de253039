import json
import ssl
import time

import httpx
import numpy as np
import pandas as pd
import pytest
import servers
import trustme

import fastpert as fp
from fastpert.autoscale import http

END = int(time.time()) // 60 * 60 - 4 * 3600
NAMESPACE = 'sh"op\\'


def at(seconds):
    return pd.Timestamp(seconds, unit="s", tz="UTC")


def kubernetes_series():
    """`cart` has two warm pods at 0.2 and 0.6 of their requests, and one that has just started."""
    times, series = np.arange(END - 600, END + 1, 15), {}

    def add(name, values, when=times, **labels):
        text = ",".join(
            f"{k}={json.dumps(v)}" for k, v in ({"namespace": NAMESPACE} | labels).items()
        )
        series[f"{name}{{{text}}}"] = dict(
            zip(when, np.broadcast_to(values, len(when)), strict=True)
        )

    add("kube_replicaset_owner", 1, replicaset="cart-1", owner_kind="Deployment", owner_name="cart")
    for pod, cores, when in (
        ("a", 0.1, times),
        ("b", 0.3, times),
        ("new", 0.5, times[-3:]),
        ("db-0", 0.05, times),
    ):
        owner = ("StatefulSet", "db") if pod == "db-0" else ("ReplicaSet", "cart-1")
        for copy in "12":  # Two copies of kube-state-metrics.
            add(
                "kube_pod_owner",
                1,
                when,
                pod=pod,
                owner_kind=owner[0],
                owner_name=owner[1],
                instance=copy,
            )
        add("kube_pod_status_ready", 1, when, pod=pod, condition="true")
        add("kube_pod_status_phase", 1, when, pod=pod, phase="Running")
        add("http_server_request_duration_seconds_count", 7 * (when - when[0]), when, pod=pod)
        for container, used in (
            ("app", cores),
            ("istio-proxy", 0.9),
            ("POD", 0.01),
            ("", cores + 0.91),
        ):
            add(
                "container_cpu_usage_seconds_total",
                used * (when - when[0]),
                when,
                pod=pod,
                container=container,
            )
        for container in ("app", "istio-proxy"):
            add(
                "kube_pod_container_resource_requests",
                0.5,
                when,
                pod=pod,
                container=container,
                resource="cpu",
            )
    return series


@pytest.fixture(scope="module")
def prometheus(preload, tmp_path_factory):
    folder, seconds = tmp_path_factory.mktemp("prometheus"), range(END - 12_000, END + 1)
    gappy = {
        t: "NaN" if t == END else 1
        for t in range(END - 3600, END + 1, 60)
        if not -3000 < t - END < -1000
    }
    preload(
        folder,
        {'ramp{service="a"}': {t: t - END for t in seconds}, 'gappy{service="a"}': gappy}
        | kubernetes_series(),
    )
    with servers.prometheus(folder, *servers.free_ports(1)) as url, fp.Prometheus(url) as client:
        yield client


def test_a_range_beyond_11000_points_comes_back_whole(prometheus):
    table = prometheus.metrics({"cpu": "ramp"}, at(END - 12_000), at(END), "1s")
    assert table["cpu"].tolist() == list(range(-12_000, 1))
    assert (table["time"].iloc[-1], table.attrs["queries"]) == (at(END), {"cpu": "ramp"})


def test_gaps_and_nan_are_missing_not_zero(prometheus):
    table = prometheus.metrics({"cpu": "gappy", "rate": "ramp"}, at(END - 3600), at(END)).set_index(
        "time"
    )
    np.testing.assert_equal(
        table["cpu"][[at(END - s) for s in (3600, 1800, 60, 0)]].tolist(), [1, np.nan, 1, np.nan]
    )


def test_bad_and_empty_queries_are_named(prometheus):
    window = at(END - 60), at(END)
    with pytest.raises(fp.InputError, match=r"rejects 'sum\('"):
        prometheus.query_range("sum(", *window)
    with pytest.raises(fp.InputError, match=r"sum by \(service\)"):
        prometheus.metrics({"cpu": "kube_pod_owner"}, *window)
    with pytest.warns(fp.FastPERTWarning, match="'rate' has no samples.*nothing"):
        assert prometheus.metrics({"cpu": "ramp", "rate": "nothing"}, *window)["rate"].isna().all()


def test_kubernetes_queries_leave_out_sidecars_and_warming_pods(prometheus):
    table = prometheus.metrics(fp.kubernetes_queries(NAMESPACE), at(END), at(END)).set_index(
        "service"
    )
    assert table.loc["cart", ["cpu", "replicas", "pending"]].tolist() == pytest.approx([0.4, 2, 1])
    assert table.loc["db", ["cpu", "rate", "replicas", "pending"]].tolist() == pytest.approx(
        [0.1, 7, 1, 0]
    )


@pytest.fixture(scope="module")
def jaeger(binaries, simulator, tmp_path_factory):
    path, spans = (
        tmp_path_factory.mktemp("jaeger") / "spans.json",
        simulator.simulate(230, "1h", start=str(at(END)))[0],
    )
    fp.datasets.write_spans(spans, path, "zipkin")
    with servers.jaeger() as (url, zipkin), fp.Jaeger(url) as client:
        for trace in np.array_split(np.array(json.loads(path.read_text()), object), 10):
            httpx.post(zipkin, json=[span for spans in trace for span in spans]).raise_for_status()
            time.sleep(0.05)
        time.sleep(1)
        yield client, fp.TracePERTGraph().build(spans)


@pytest.mark.parametrize(
    ("api", "services"), [("v1", "frontend"), ("v3", "frontend"), ("auto", None)]
)
def test_more_traces_than_a_page_come_back_whole(jaeger, api, services):
    client, expected = jaeger
    traces = fp.TracePERTGraph().build(
        client.spans(at(END), at(END + 3600), services, page=50, api=api)
    )
    np.testing.assert_allclose(traces.latency, expected.latency)
    assert traces.report.spans_read == expected.report.spans_read
    assert client.spans(at(END - 900), at(END - 600), services, api=api).empty


def test_a_share_of_the_time_is_spread_over_the_window(jaeger):
    starts = (
        fp.TracePERTGraph()
        .build(jaeger[0].spans(at(END), at(END + 3600), "frontend", share=0.3))
        .frame["start"]
    )
    assert 45 < len(starts) < 100
    assert starts.max() - starts.min() > pd.Timedelta("50min")


def test_todays_v3_api_with_404_for_no_match(mock_server, simulator, tmp_path):
    spans = simulator.simulate(40, "1h")[0]
    roots = spans[spans["parent_id"].isna()].sort_values("start")

    def answer(path, query, _):
        assert (path, query["query.service_name"]) == ("/api/v3/traces", "frontend")
        found = roots[
            roots["start"].between(query["query.start_time_min"], query["query.start_time_max"])
        ]
        if found.empty:
            return 404, '{"error": {"httpCode": 404, "message": "No traces found"}}'
        newest = found["trace_id"].tail(int(query["query.num_traces"]))
        fp.datasets.write_spans(spans[spans["trace_id"].isin(newest)], tmp_path / "page", "otlp")
        return 200, f'{{"result": {(tmp_path / "page").read_text()}}}'

    with mock_server(answer) as url, fp.Jaeger(url) as client:
        assert len(client.spans("2023-12-31 20:00", "2024-01-01 01:00", "frontend", page=8)) == len(
            spans
        )


def test_the_old_search_is_the_fallback_and_its_errors_count(mock_server):
    reply = json.dumps({"data": [], "errors": [{"msg": "shard down"}]})
    with (
        mock_server(
            lambda path, *_: (404, "404 page not found") if "v3" in path else (200, reply)
        ) as url,
        pytest.raises(fp.ServerError, match="shard down"),
    ):
        fp.Jaeger(url).spans(at(0), at(60), "a")


def matrix(**more):
    return json.dumps(
        {
            "status": "success",
            "data": {"result": [{"metric": {}, "values": [[0, "+Inf"], [60, "2"]]}]},
        }
        | more
    )


def ask(url, **options):
    with fp.Prometheus(url, **options) as client:
        return client.query_range("up", at(0), at(60))["value"].tolist()


def test_warnings_are_passed_on_and_partial_replies_refused(mock_server):
    with (
        mock_server(lambda *_: (200, matrix(warnings=["store is slow"]))) as url,
        pytest.warns(fp.FastPERTWarning, match="store is slow"),
    ):
        np.testing.assert_equal(ask(url), [np.nan, 2])
    with (
        mock_server(lambda *_: (200, matrix(isPartial=True))) as url,
        pytest.raises(fp.ServerError, match="only part"),
    ):
        ask(url)
    with (
        mock_server(lambda *_: (200, "<html>Sign in</html>")) as url,
        pytest.raises(fp.ServerError, match="Sign in"),
    ):
        ask(url)


def test_retries_are_bounded_and_slow_servers_time_out(mock_server, monkeypatch):
    monkeypatch.setattr(http, "_FIRST_PAUSE", 0)
    statuses = [503, 502, 200, 503, 503, 200]
    with mock_server(lambda *_: (statuses.pop(0), matrix())) as url:
        assert ask(url)[1] == 2
        with pytest.raises(fp.ServerError, match="failed 2 times"):
            ask(url, retries=1)
    with (
        mock_server(lambda *_: (time.sleep(0.5) or 200, "")) as url,
        pytest.raises(fp.ServerError, match="Timeout"),
    ):
        ask(url, timeout=0.05, retries=0)


def test_credentials_are_sent_but_never_shown(mock_server):
    seen = []

    def answer(path, query, headers):
        seen.append((headers["Authorization"], headers["X-Scope-OrgID"]))
        return 401, ""

    with mock_server(answer) as url:
        for address, options in (
            (url, {"token": "hunter2", "tenant": "shop"}),
            (url.replace("//", "//me:hunter2@"), {}),
        ):
            with pytest.raises(fp.ServerError, match="refuses the credentials") as error:
                ask(address, **options)
            assert "hunter2" not in f"{error.value} {fp.Prometheus(address, **options)!r}"
        with pytest.raises(fp.InputError, match="one line"):
            ask(url, tenant="a\r\nX-Admin: 1")
    assert seen == [("Bearer hunter2", "shop"), ("Basic bWU6aHVudGVyMg==", None)]


def test_certificates_are_verified(mock_server, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with mock_server(lambda *_: (200, matrix()), tls) as url:
        assert ask(url, verify=tmp_path / "ca.pem")[1] == 2
        with pytest.raises(fp.ServerError, match="isn't trusted"):
            ask(url)
