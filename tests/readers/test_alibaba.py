import numpy as np
import pandas as pd
import pytest
from support import assert_paths_sum_to_latency, counted, extent, nodes, weight_of

import fastpert as fp

HEADER_2022 = (
    "timestamp,traceid,service,rpc_id,rpctype,um,uminstanceid,interface,dm,dminstanceid,rt"
)
ROOT = "0,0,,http,A,-100"


@pytest.fixture
def read(tmp_path):
    """Reads rows of `timestamp,rpcid,um,rpctype,dm,rt`, each list a file, in a year's layout."""

    def read(*files, year=2021):
        for i, rows in enumerate(files):
            lines = [
                ",traceid,timestamp,rpcid,um,rpctype,dm,interface,rt"
                if year == 2021
                else HEADER_2022
            ]
            for n, (time, *ids, um, style, dm, rt) in enumerate(row.split(",") for row in rows):
                rpcid = ",".join(ids)
                old, new = (
                    f"{n},T,{time},{rpcid},{um},{style},{dm},i,{rt}",
                    f"{time},T,S_1,{rpcid},{style},{um},u,i,{dm},d,{rt}",
                )
                lines.append(old if year == 2021 else new)
            (tmp_path / f"{i}.csv").write_text("\n".join(lines) + "\n")
        return fp.TracePERTGraph().build(fp.read_alibaba(tmp_path))

    return read


def services(traces):
    return [name for (name,) in nodes(traces, "service")]


def test_rows_that_repeat_an_rpcid_are_siblings(read):
    traces = read([ROOT, "10,0.1,A,mc,M,1", "20,0.1,A,mc,M,2", "30,0.1,A,mc,M,1"])
    assert [n for n in nodes(traces, "service", "delay_ms", "weight") if n[0] == "M"] == [
        ("M", ms, 0.5) for ms in (1, 2, 1)
    ]


def test_rpcids_are_text_and_give_the_tree(read):
    traces = read(
        [
            "0,0.1,(?),http,A,-100",
            "10,0.1.1,A,rpc,B,-20",
            "40,0.1.10,A,rpc,C,-20",
            "45,0.1.10.1,C,db,D,5",
        ]
    )
    assert [weight_of(traces, name) for name in "BCD"] == pytest.approx([1 / 2, 2 / 3, 1 / 3])


@pytest.mark.parametrize("top", ["0", "0.1", "0.1.1", "9.3.17.1"])
def test_the_root_is_not_a_fixed_id(read, top):
    assert read([f"0,{top},X,rpc,A,-50", f"5,{top}.1,A,mc,M,1"]).latency.tolist() == [50]


def test_siblings_without_their_parent_are_a_partial_trace(read):
    assert (
        counted(read(["0,0.1.1,A,rpc,B,-50", "5,0.1.2,A,rpc,C,-9"]).report.left_out, "partial") == 2
    )


def test_the_two_rows_of_a_call_are_a_client_and_its_server(read):
    traces = read([ROOT, "10,0.1,A,rpc,B,13", "11,0.1,A,rpc,B,-11", "12,0.1.1,B,db,D,2"])
    assert services(traces) == list("AABDBBAAAA")
    assert (extent(traces, "B"), traces.report.repaired.empty) == ((11, 22), True)


def test_two_rows_of_no_duration_are_still_one_call(read):
    assert services(read([ROOT, "10,0.1,A,rpc,(?),0", "10,0.1,A,rpc,B,0"])).count("B") == 1


def test_in_2022_the_longer_row_is_the_callers(read):
    rows = ["0,0,USER,http,A,50.0", "1,0.1,A,rpc,B,8.0", "2,0.1,A,rpc,B,6.0", "30,0.1,A,rpc,B,5.0"]
    traces = read(rows, year=2022)
    assert traces.frame[["api", "latency_ms"]].values.tolist() == [["S_1", 50]]
    assert services(traces) == list("ABBBBAABAA")


def test_a_server_only_root_starts_at_its_millisecond(read):
    frame = read(["61234,0,,http,A,-159"]).frame
    assert (frame["start"][0].value, frame["latency_ms"][0]) == (61_234_000_000, 159)


def test_stray_commas_are_repaired_if_the_ids_agree(read):
    rows = ["0,0,USER,http,A,50.0", "1,0.1,0.1,A,mc,M,2.0", "9,0.2,0.3,A,mc,N,2.0"]
    with pytest.warns(fp.FastPERTWarning, match="1 left out: row with stray commas"):
        traces = read(rows, year=2022)
    report = traces.report
    assert extent(traces, "M") == (1, 3)
    assert (
        report.spans_read,
        counted(report.left_out, "stray"),
        counted(report.repaired, "stray"),
    ) == (3, 1, 1)


def test_a_trace_in_distant_files_is_one(read):
    traces = read(["12,0.1.1,B,db,D,2", "10,0.1,A,rpc,B,13"], [], ["11,0.1,A,rpc,B,-11", ROOT])
    assert services(traces) == list("AABDBBAAAA")


def test_a_hole_in_the_chain_is_bridged(read):
    traces = read([ROOT, "10,0.1.1.4,B,db,D,2"])
    assert (weight_of(traces, "D"), counted(traces.report.repaired, "hole")) == (0.5, 1)


def test_a_service_may_call_itself(read):
    assert len(services(read([ROOT, "10,0.1,A,rpc,A,-20"]))) == 4


def test_no_placeholder_becomes_a_service(read):
    rows = [
        "0,0,USER,http,A,50.0",
        "1,0.1,UNAVAILABLE,rpc,UNKNOWN,20.0",
        "2,0.1.1,B,db,D,2.0",
        "30,0.2,UNKNOWN,mc,UNKNOWN,1.0",
    ]
    traces = read(rows, year=2022)
    assert set(services(traces)) == {"A", "B", "D"}
    assert extent(traces, "B") == (1, 21)


def test_metrics_of_both_years(tmp_path):
    files = {
        "2021": [
            ",msname,msinstanceid,nodeid,instance_cpu_usage,instance_memory_usage,timestamp\n0,A,i,n,0.1,0.5,60000\n1,A,i,n,0.2,0.6,90000",
            ",timestamp,msname,msinstanceid,metric,value\n0,60000,A,i,HTTP_MCR,3\n1,60000,A,i,providerRPC_MCR,4\n2,60000,A,i,HTTP_RT,80\n3,60000,A,i,consumerRPC_MCR,50",
            "nodeid,node_cpu_usage,node_memory_usage,timestamp\nn,0.7,0.8,60000",
        ],
        "2022": [
            "timestamp,msname,msinstanceid,nodeid,cpu_utilization,memory_utilization\n60000,A,i,n,0.1,0.5\n90000,A,i,n,0.2,0.6",
            "timestamp,msname,msinstanceid,nodeid,providerrpc_mcr,consumerrpc_mcr,http_mcr,http_rt\n60000,A,i,n,4,50,3,80",
            "timestamp,nodeid,cpu_utilization,memory_utilization\n60000,n,0.7,0.8",
        ],
    }
    for year, texts in files.items():
        for i, text in enumerate(texts):
            (tmp_path / f"{year}-{i}.csv").write_text(text + "\n")
        metrics = fp.read_alibaba_metrics(tmp_path / f"{year}-*")
        columns = ["service", "cpu", "memory", "rate", "node_cpu", "http_rt"]
        assert metrics[columns].values.tolist() == [
            ["A", 0.1, 0.5, 7, 0.7, 80],
            ["A", 0.2, 0.6, 7, 0.7, 80],
        ]
        assert metrics["time"][0] == pd.Timestamp("1970-01-01 00:01Z")
        # 2022's values are scaled, so they say nothing of cores or replicas.
        assert metrics.attrs.get("unitless", False) == (year == "2022")


def test_a_callee_without_resource_rows_has_no_coverage_and_no_zeros(tmp_path, read):
    read([ROOT, "10,0.1,A,db,D,2"])
    metrics = pd.DataFrame(
        {"time": [pd.Timestamp(30, unit="s", tz="UTC")], "service": "A", "cpu": 0.4}
    )
    traces = fp.TracePERTGraph().build(fp.read_alibaba(tmp_path), metrics)
    assert traces.report.coverage["share"].to_dict() == {"A": 1, "D": 0}
    assert np.isnan(traces.metrics.at(np.array([-1]), traces.start, ["cpu"], "containing")).all()


def test_a_missing_column_is_named(tmp_path):
    (tmp_path / "calls.csv").write_text(HEADER_2022.replace(",rt", "") + "\n")
    with pytest.raises(fp.InputError, match=r"calls\.csv, line 1: the header has no 'rt'"):
        fp.read_alibaba(tmp_path)


@pytest.mark.parametrize("name", ["calls-2021", "calls-2021-head", "calls-2022"])
def test_real_call_tables(data, name):
    path = data / "alibaba" / f"{name}.csv.gz"
    spans, raw = fp.read_alibaba(path), pd.read_csv(path)
    traces = fp.TracePERTGraph().build(spans)
    assert (traces.report.spans_read, traces.report.traces_read) == (
        len(raw),
        raw["traceid"].nunique(),
    )
    assert traces.report.traces_left_out <= 1
    assert not {"(?)", "UNKNOWN", "UNAVAILABLE", "USER"} & set(spans["service"])
    assert_paths_sum_to_latency(traces)


def test_the_real_resource_table(data):
    path = data / "alibaba/resources-2021-head.csv.gz"
    np.testing.assert_allclose(
        fp.read_alibaba_metrics(path)["cpu"], pd.read_csv(path)["instance_cpu_usage"]
    )
