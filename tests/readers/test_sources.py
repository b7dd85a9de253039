import gzip
import io
import json
import subprocess
import sys
import tarfile

import networkx as nx
import pytest

import fastpert as fp

READERS = {
    "jaeger": fp.read_jaeger,
    "otlp": fp.read_otlp,
    "zipkin": fp.read_zipkin,
    "csv": fp.read_span_table,
    "parquet": fp.read_span_table,
    "alibaba2021": fp.read_alibaba,
    "alibaba2022": fp.read_alibaba,
}
JSON = ("jaeger", "otlp", "zipkin")


@pytest.fixture(scope="module")
def spans(simulator):
    return simulator.simulate(30)[0]


def written(spans, folder, form, name="spans"):
    path = folder / f"{name}.{'json' if form in JSON else form if form == 'parquet' else 'csv'}"
    fp.datasets.write_spans(spans, path, form)
    return path


def archive(path, members):
    with tarfile.open(path, "w:gz") as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return path


def graphs(spans):
    traces = fp.TracePERTGraph(strict=True).build(spans)
    return [traces.graph(trace_id) for trace_id in traces.frame["trace_id"]]


@pytest.mark.parametrize("form", [*JSON, "csv", "parquet"])
def test_every_format_gives_the_same_graphs(spans, tmp_path, form):
    read = graphs(READERS[form](written(spans, tmp_path, form)))
    assert all(map(nx.utils.graphs_equal, read, graphs(spans)))
    assert len(read) == 30


@pytest.mark.parametrize("form", ["alibaba2021", "alibaba2022"])
def test_alibabas_formats_keep_latency_to_the_millisecond(simulator, tmp_path, form):
    spans, metrics = simulator.simulate(30)
    fp.datasets.write_metrics(metrics, tmp_path / "resources.csv", form)
    read = (
        fp.read_alibaba(written(spans, tmp_path, form)),
        fp.read_alibaba_metrics(tmp_path / "resources.csv"),
    )
    traces = fp.TracePERTGraph().build(*read)
    assert traces.latency == pytest.approx(fp.TracePERTGraph().build(spans).latency, abs=1)
    assert (traces.report.coverage["share"] == 1).all()
    assert traces.report.spans_left_out == 0


@pytest.mark.parametrize("form", [*JSON, "csv", "parquet"])
def test_a_trace_spread_over_files_is_joined_from_any_source(spans, tmp_path, form):
    folder = tmp_path / "parts"
    folder.mkdir()
    first, second = (written(spans[i::2], folder, form, f"part{i}") for i in (0, 1))
    tar = archive(
        tmp_path / "all.tar.gz",
        {p.name: p.read_bytes() for p in (first, second)} | {"README": b"x"},
    )
    packed = second.with_name(second.name + ".gz")
    packed.write_bytes(gzip.compress(second.read_bytes()))
    second.unlink()
    (folder / f"._{first.name}").write_bytes(b"\0macOS")
    for source in (folder, str(folder / "part*"), [first, str(packed)], tar):
        assert all(map(nx.utils.graphs_equal, graphs(READERS[form](source)), graphs(spans)))


@pytest.mark.parametrize("form", JSON)
def test_documents_in_memory_and_json_as_windows_saves_it(spans, tmp_path, form):
    path = written(spans, tmp_path, form)
    document = json.loads(path.read_text())
    windows = tmp_path / "windows.json"
    windows.write_bytes(json.dumps(document, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    for source in (document, [document], path.read_text(), windows):
        assert READERS[form](source).equals(READERS[form](path))


@pytest.mark.parametrize("form", [*JSON, "csv", "alibaba2022"])
@pytest.mark.parametrize("reader", [*JSON, "csv", "alibaba2022"])
def test_a_file_of_another_format_names_its_reader(spans, tmp_path, form, reader):
    if form != reader:
        with pytest.raises(
            fp.InputError,
            match=rf"spans\..*Use .*{READERS[form].__name__}|use {READERS[form].__name__}",
        ):
            READERS[reader](written(spans, tmp_path, form))


def test_broken_json_names_the_line(tmp_path):
    (tmp_path / "a.json").write_text('{"data": [\n  {"traceID": "1"},\n  {"traceID" "2"}]}')
    with pytest.raises(fp.InputError, match=r"a\.json.*line 3, column 1\d"):
        fp.read_jaeger(tmp_path)
    (tmp_path / "a.json").write_text('{"data": [{"spans": [{"spanID": "1", "duration": "x"}]}]}')
    with pytest.raises(fp.InputError, match=r"a\.json.*spans\[0\]\.duration"):
        fp.read_jaeger(tmp_path)


@pytest.mark.parametrize("keep", [0.5, 0.999])
def test_a_cut_off_archive_is_refused(spans, tmp_path, keep):
    content = written(spans, tmp_path, "jaeger").read_bytes()
    path = archive(tmp_path / "all.tar.gz", {f"{i}.json": content for i in range(3)})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * keep)])
    with pytest.raises(fp.InputError, match=r"all\.tar\.gz.*cut off.*byte"):
        fp.read_jaeger(path)


def test_missing_and_empty_sources(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        fp.read_jaeger(tmp_path / "nothing*.json")
    with pytest.raises(fp.InputError, match="Found no"):
        fp.read_jaeger(tmp_path)
    assert len(fp.TracePERTGraph().build(fp.read_jaeger({"data": None}))) == 0


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "deep.json").write_text('{"x":' + "[" * 200_000)
    with pytest.raises(fp.InputError, match=r"deep\.json nests"):
        fp.read_otlp(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_file_that_unpacks_without_end_is_refused_under_a_memory_cap(tmp_path):
    (tmp_path / "bomb.json.gz").write_bytes(gzip.compress(b" " * 2**24) * 512)  # 8 GiB
    cap = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))"
    code = f"import fastpert as fp; read = fp.read_jaeger; {cap}; read({str(tmp_path)!r})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "bomb.json.gz unpacks to over 300 times" in result.stderr


@pytest.mark.parametrize(
    ("form", "reader", "problem"),
    [("csv", fp.read_span_table, "line 20.* is not UTF-8"), ("jaeger", fp.read_jaeger, "column")],
)
def test_a_large_file_is_read_whole_and_its_faults_are_placed(
    tables, tmp_path, form, reader, problem
):
    spans, path = tables[0][:20_000], tmp_path / "large"
    fp.datasets.write_spans(spans, path, form)
    assert path.stat().st_size > 2**20
    assert reader(path)["duration"].sum() == spans["duration"].sum()
    path.write_bytes(path.read_bytes() + b"\xff,,,,,,,")
    with pytest.raises(fp.InputError, match=problem):
        reader(path)
