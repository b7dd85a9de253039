import base64
import gzip
import json
import tarfile

import pandas as pd
import pytest
from support import assert_paths_sum_to_latency, counted, extent, nodes, weight_of

import fastpert as fp

T = 1_700_000_000_000_000


def jaeger(*spans):
    """Spans are (id, start ms, duration ms, extra fields)."""
    return {
        "traceID": "abc",
        "processes": {"p": {"serviceName": "web"}},
        "spans": [
            {"traceID": "abc", "spanID": i, "operationName": "op", "processID": "p"}
            | {"startTime": T + 1000 * start, "duration": 1000 * ms}
            | more
            for i, start, ms, more in spans
        ],
    }


def tags(**values):
    return {
        "tags": [{"key": key.replace("__", "."), "value": value} for key, value in values.items()]
    }


def under(span, trace="abc", how="CHILD_OF"):
    return {"references": [{"refType": how, "traceID": trace, "spanID": span}]}


def otlp(**span):
    span = {
        "traceId": "0" * 29 + "abc",
        "spanId": "1",
        "startTimeUnixNano": T * 1000 + 1,
        "endTimeUnixNano": str(T * 1000 + 8),
    } | span
    resource = {"attributes": [{"key": "service.name", "value": {"stringValue": "web"}}]}
    return [{"resource": resource, "scopeSpans": [{"spans": [span]}]}]


def zipkin(span, service, start=None, ms=None, **more):
    times = {"timestamp": start is not None and T + 1000 * start, "duration": ms and 1000 * ms}
    return (
        {"traceId": "abc", "id": span, "localEndpoint": {"serviceName": service}}
        | {k: v for k, v in times.items() if v}
        | more
    )


def built(spans):
    return fp.TracePERTGraph().build(spans)


def test_a_reference_to_another_trace_is_no_parent():
    assert built(
        fp.read_jaeger(jaeger(("1", 0, 9, under("7", "def", "FOLLOWS_FROM"))))
    ).latency.tolist() == [9]
    assert (
        len(built(fp.read_otlp({"resourceSpans": otlp(links=[{"traceId": "def", "spanId": "7"}])})))
        == 1
    )


def test_follows_from_is_not_awaited():
    child = under("1", how="FOLLOWS_FROM") | {"process": {"serviceName": "mail"}}
    assert (
        weight_of(built(fp.read_jaeger(jaeger(("1", 0, 9, {}), ("2", 1, 3, child)))), "mail") == 0
    )


def test_ids_match_whatever_their_zeros_and_case():
    long = {"traceID": "0" * 29 + "ABC"}
    document = jaeger(
        ("123", 0, 9, {}),
        ("2", 1, 3, under("0000000000000123", "0000000000000abc") | long),
        ("3", 5, 1, {"parentSpanID": "0123"}),
    )
    traces = fp.TracePERTGraph(strict=True).build(fp.read_jaeger(document))
    assert len(traces.graph("ABC")) == 7


@pytest.mark.parametrize("wrapped", [2**64 - 5, (2**64 - 5000) // 1000])
def test_a_wrapped_duration_is_never_a_label(wrapped):
    root = built(fp.read_jaeger(jaeger(("1", 0, 0, {"duration": wrapped}))))
    assert (len(root), counted(root.report.left_out, "wrapped")) == (0, 1)
    inner = built(
        fp.read_jaeger(jaeger(("1", 0, 9, {}), ("2", 1, 0, under("1") | {"duration": wrapped})))
    )
    assert (inner.latency.tolist(), counted(inner.report.left_out, "wrapped")) == ([9], 1)


def test_the_api_comes_from_the_route_or_from_named_tags():
    document = jaeger(
        (
            "1",
            0,
            9,
            tags(http__method="GET", http__route="/u/{name}", http__url="http://x/u/17?q=1"),
        )
    )
    assert built(fp.read_jaeger(document)).frame["api"][0] == "web GET /u/{name}"
    assert (
        built(fp.read_jaeger(document, api_tags=["http.url"])).frame["api"][0]
        == "web http://x/u/{id}"
    )
    with pytest.raises(fp.InputError, match="api_tags"):
        fp.read_jaeger(document, api_tags=["url"])


@pytest.mark.parametrize(
    ("recorded", "weight"),
    [
        (tags(sampler__type="probabilistic", sampler__param=0.05), 20),
        (tags(sampler__type="ratelimiting", sampler__param=0.5), 1),
        (tags(sampler__type="const", sampler__param=True), 1),
        (tags(SampleRate="8"), 8),
        (tags(w3c__tracestate="a=b,ot=rv:1;th:c"), 4),
    ],
)
def test_a_recorded_sampling_rate_becomes_the_weight(recorded, weight):
    assert built(fp.read_jaeger(jaeger(("1", 0, 9, recorded)))).frame["sample_weight"][0] == weight


@pytest.mark.parametrize(
    ("recorded", "failed"),
    [
        (tags(error=True), True),
        (tags(error="false"), False),
        (tags(http__status_code=503), True),
        (tags(http__status_code="404"), False),
    ],
)
def test_errors(recorded, failed):
    assert fp.read_jaeger(jaeger(("1", 0, 9, recorded)))["error"][0] == failed


def test_errors_in_jaegers_envelope_are_passed_on():
    errors = {"errors": [{"code": 500, "msg": "storage down"}]}
    assert (
        counted(
            built(fp.read_jaeger({"data": [jaeger(("1", 0, 9, {}))]} | errors)).report.repaired,
            "incomplete",
        )
        == 1
    )
    with pytest.raises(fp.InputError, match="storage down"):
        fp.read_jaeger({"data": None} | errors)


def test_otlp_with_tempos_and_jaegers_wrappers_ids_and_enums():
    trace, span = "fbff" + "0" * 25 + "abc", "0123456789abcdef"
    plain = otlp(
        traceId=trace.upper(), spanId=span, kind=2, status={"code": 2}, traceState="ot=th:8"
    )
    encoded = {
        k: base64.b64encode(bytes.fromhex(v)).decode()
        for k, v in {"traceId": trace, "spanId": span}.items()
    }
    tempo = otlp(
        **encoded,
        kind="SPAN_KIND_SERVER",
        status={"code": "STATUS_CODE_ERROR"},
        traceState="ot=p:1",
    )
    documents = [
        {"resourceSpans": plain},
        {"result": {"resourceSpans": plain}},
        {"batches": tempo},
        {"trace": {"resourceSpans": tempo}},
    ]
    spans = fp.read_otlp("\n".join(map(json.dumps, documents)))
    columns = ["trace_id", "span_id", "kind", "error", "duration", "sample_weight"]
    assert (
        spans[columns].values.tolist()
        == [[trace, span, "server", True, pd.Timedelta(7, "ns"), 2]] * 4
    )


def test_zipkins_server_goes_under_the_client_whose_id_it_shares():
    spans = [
        zipkin("1", "web", 0, 50, kind="SERVER"),
        zipkin("2", "web", 5, 40, kind="CLIENT", parentId="1"),
        zipkin("2", "cart", 10, 30, shared=True, parentId="1"),
        zipkin("3", "db", 15, 5, parentId="2"),
    ]
    traces = fp.TracePERTGraph(strict=True).build(fp.read_zipkin(spans))
    assert [name for (name,) in nodes(traces, "service")][:4] == ["web", "web", "cart", "db"]
    assert (extent(traces, "cart"), weight_of(traces, "db")) == ((10, 40), 0.25)


@pytest.mark.parametrize("step", [1, -1])
def test_zipkins_fragments_are_merged(step):
    parts = [
        zipkin("1", "web", start=3, name="get"),
        zipkin("1", "web", ms=9),
        zipkin("1", "web", tags={"error": "boom"}),
    ]
    frame = built(fp.read_zipkin(parts[::step])).frame
    assert frame[["api", "latency_ms", "error"]].values.tolist() == [["web get", 9, True]]


@pytest.mark.parametrize(
    ("name", "traces", "spans"),
    [
        ("hotel.tar.gz", 6000, None),
        ("hotrod.tar.gz", 1886, 48_242),
        ("social-network-ui-download.json.gz", 20, 660),
    ],
)
def test_real_jaeger_files(data, name, traces, spans):
    if spans is None:
        with tarfile.open(data / "jaeger" / name) as tar:
            spans = sum(tar.extractfile(member).read().count(b'"operationName"') for member in tar)
    result = built(fp.read_jaeger(data / "jaeger" / name))
    assert (len(result), result.report.spans_read) == (traces, spans)
    assert_paths_sum_to_latency(result)


def test_real_otlp_files(data):
    traces = built(fp.read_otlp(data / "otlp/boutique.jsonl.gz"))
    assert (traces.report.spans_read, traces.report.traces_read, len(traces)) == (
        86_583,
        9047,
        9047 - 35,
    )
    assert_paths_sum_to_latency(traces)
    folder = data / "otlp/jaeger-ui"
    columns = ["trace_id", "span_id", "parent_id", "service", "operation"]
    for theirs, ours in [
        ("otlp2jaeger-out.json", "otlp2jaeger-in.json"),
        ("oltp2jaeger-multi-out.json", "otlp2jaeger-multi-in.json.txt"),
        ("oltp2jaeger-multi-out.json", "otlp2jaeger-multi-in-combined.json"),
    ]:
        pd.testing.assert_frame_equal(
            fp.read_otlp(folder / ours)[columns], fp.read_jaeger(folder / theirs)[columns]
        )
    with pytest.raises(fp.InputError, match=r"in-error\.json.*service\.name"):
        fp.read_otlp(folder / "otlp2jaeger-in-error.json")


def test_real_zipkin_files(data):
    paths = sorted((data / "zipkin").iterdir())
    assert len(paths) == 10
    for path in paths:
        traces = built(fp.read_zipkin(path))
        merged = counted(traces.report.repaired, "fragment")
        assert traces.report.spans_read + merged == len(
            json.loads(gzip.decompress(path.read_bytes()))
        )
        assert len(traces) == 1
        assert_paths_sum_to_latency(traces)
