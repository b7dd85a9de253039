import numpy as np
import pandas as pd
import pytest

import fastpert as fp

METRICS = "time,service,cpu\n2024-03-13 12:00:00,cart,0.25\n2024-03-13 12:01:00,web,1.5\n"
SPANS = (
    "trace_id,span_id,parent_id,service,operation,start,duration_ms\n"
    "t,1,,web,get,1710331200000,12.5\nt,2,1,cart,add,1710331200002,4\n"
)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


WAYS = {
    "plain": lambda t: t,
    "windows": lambda t: "\ufeff" + t.replace("\n", "\r\n"),
    "old mac": lambda t: t.replace("\n", "\r"),
    "tabs": lambda t: t.replace(",", "\t"),
    "decimal commas": lambda t: t.replace(",", ";").replace(".", ","),
    "separator hint": lambda t: "sep=|\n" + t.replace(",", "|"),
    "title and empty rows": lambda t: "Export, March\n\n" + t.replace("\n", "\n\n,,\n"),
    "capitals": lambda t: t[: t.index("\n")].upper().replace("_", " ") + t[t.index("\n") :],
    "spaces": lambda t: t.replace(",", " , "),
    "quotes": lambda t: '"' + t[:-1].replace(",", '","').replace("\n", '"\n"') + '"',
    "trailing separators": lambda t: t.replace("\n", ",\n"),
    "repeated header": lambda t: t + t[: t.index("\n") + 1],
}


@pytest.mark.parametrize("way", WAYS)
def test_a_file_reads_the_same_however_it_was_saved(saved, way):
    metrics = fp.read_metrics(saved(WAYS[way](METRICS)))
    assert metrics.to_dict("list") == {
        "time": [pd.Timestamp(f"2024-03-13 12:0{m}", tz="UTC") for m in (0, 1)],
        "service": ["cart", "web"],
        "cpu": [0.25, 1.5],
    }
    traces = fp.TracePERTGraph(strict=True).build(fp.read_span_table(saved(WAYS[way](SPANS))))
    assert traces.tasks.delay.tolist() == [2, 4, 4, 6.5]
    assert traces.frame["api"][0] == "web get"


@pytest.mark.parametrize(
    "spelling",
    [
        "2024-03-13T12:00:00Z",
        "2024-03-13 14:00:00+02:00",
        "2024-03-13 12:00:00.000000000 +0000 UTC m=+0.305",
        "2024/03/13 12:00",
        "13/03/2024 12:00",
        "3/13/24 12:00 PM",
        "13.03.2024 12:00:00",
        "13-Mar-2024 12:00:00",
        '"Mar 13, 2024 @ 12:00:00.000"',
        "1710331200",
        "1710331200.0",
        "1710331200000",
        "1710331200000000000",
    ],
)
def test_spellings_of_a_time(saved, spelling):
    metrics = fp.read_metrics(saved(f"time,service,cpu\n{spelling},a,1\n"))
    assert metrics["time"][0] == pd.Timestamp("2024-03-13 12:00", tz="UTC")


@pytest.mark.parametrize(
    ("row", "message", "remedy", "column", "expected"),
    [
        (
            "01/02/2024 12:00,a,1",
            "dayfirst=",
            {"dayfirst": True},
            "time",
            pd.Timestamp("2024-02-01 12:00Z"),
        ),
        (
            "30000,a,1",
            "units=",
            {"units": {"time": "ms"}},
            "time",
            pd.Timestamp("1970-01-01 00:00:30Z"),
        ),
        (
            "45364.5,a,1",
            "units=",
            {"units": {"time": "days"}},
            "time",
            pd.Timestamp("2024-03-13 12:00Z"),
        ),
        ('1710331200,a,"1,234"', "decimal=", {"decimal": ","}, "cpu", 1.234),
    ],
)
def test_an_ambiguous_value_gets_a_message_whose_remedy_works(
    saved, row, message, remedy, column, expected
):
    path = saved(f"time,service,cpu\n\n{row}\n")
    with pytest.raises(fp.InputError, match=rf"table.csv, line 3.*{message}"):
        fp.read_metrics(path)
    assert fp.read_metrics(path, **remedy)[column][0] == expected


def test_a_duration_needs_a_unit(saved):
    path = saved(SPANS.replace("duration_ms", "duration"))
    with pytest.raises(fp.InputError, match=r"line 2, column 'duration'.*units="):
        fp.read_span_table(path)
    assert fp.read_span_table(path, units={"duration": "us"})["duration"][0] == pd.Timedelta(
        "12500ns"
    )
    typed = saved(
        SPANS.replace("duration_ms", "duration")
        .replace("12.5", "1.5s")
        .replace(",4\n", ",4 \u00b5s\n")
    )
    assert fp.read_span_table(typed)["duration"].tolist() == [
        pd.Timedelta("1.5s"),
        pd.Timedelta("4us"),
    ]


@pytest.mark.parametrize(
    "columns", [{"Svc": "service", "Load": "cpu"}, {"service": "svc", "cpu": "Load"}]
)
def test_own_column_names_go_either_way_round(saved, columns):
    path = saved("time,Svc,Load,note\n2024-03-13 13:00,a,25,fine\n")
    metrics = fp.read_metrics(path, columns, units={"cpu": "%"}, timezone="Europe/Paris")
    assert metrics.iloc[0].to_dict() == {
        "time": pd.Timestamp("2024-03-13 12:00Z"),
        "service": "a",
        "cpu": 0.25,
    }


def test_missing_values_are_nan_and_percent_signs_count(saved):
    rows = "".join(f"1710331200,a,{value}\n" for value in ("", "N/A", "26%", "0.5"))
    np.testing.assert_equal(
        fp.read_metrics(saved("time,service,cpu\n" + rows))["cpu"].tolist(),
        [np.nan, np.nan, 0.26, 0.5],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (METRICS.replace("1.5", "high"), "line 3, column 'cpu': 'high' is not a number"),
        (METRICS.replace("1.5", "1,5"), "line 3: 4 cells"),
        (METRICS.replace("service", "who"), "no column for 'service'.*columns="),
        (METRICS.replace("13 12:01", "43 12:01"), "line 3.*is not a date"),
        (METRICS.replace("2024-03-13 12:01", "3024-03-13 12:01"), "line 3.*is not a date"),
        (METRICS[:-9], "line 3: the file ends in the middle"),
        (METRICS.replace("web", "w\xe9b").encode("latin-1"), "line 3 is not UTF-8"),
        (METRICS.replace("web", "w,\xe9b").encode("latin-1"), "line 3 is not UTF-8"),
        ('{"data": []}', "read_jaeger"),
        ("", "is empty"),
        (b"PAR1 and no more", "damaged Parquet"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_broken_table_names_the_file_and_place(saved, text, message):
    with pytest.raises(fp.InputError, match=rf"table.csv.*{message}"):
        fp.read_metrics(saved(text))


def test_the_raw_boutique_files(data):
    spans = fp.read_span_table(data / "boutique/raw/one-minute-of-spans.csv.gz")
    raw = pd.read_csv(data / "boutique/raw/one-minute-of-spans.csv.gz")
    assert spans["parent_id"].isna().tolist() == (raw["ParentID"] == "root").tolist()
    assert np.abs(spans["duration"] / pd.Timedelta("1us") - raw["Duration"]).max() <= 1
    path = data / "boutique/raw/frontend-metrics.csv.gz"
    with pytest.raises(fp.InputError, match=r"none of the usual names.*CpuUsageRate"):
        fp.FastPERTRegressor().fit(fp.TracePERTGraph().build(spans, fp.read_metrics(path)))
    traces = fp.TracePERTGraph().build(spans, fp.read_metrics(path, {"CpuUsageRate(%)": "cpu"}))
    assert fp.FastPERTRegressor().fit(traces).features_ == ["cpu"]
