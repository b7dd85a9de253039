import numpy as np
import pandas as pd
import pytest
from support import T0

import fastpert as fp


def usage(**columns):
    return pd.DataFrame(
        {"time": T0, "cpu_used": [1, 3], "cpu_allocated": 4, "gpu_used": [1, 0], "gpu_allocated": 1}
        | columns
    )


def test_equations_1_and_2_and_weights():
    assert fp.efficiency(usage())["efficiency"].tolist() == [(0.25 + 1 + 0.75 + 0) / 4]
    assert fp.efficiency(usage(gpu_used=1), {"cpu": 3, "gpu": 1})["efficiency"].tolist() == [0.625]


@pytest.mark.parametrize("allocation", [0, np.nan])
def test_a_resource_without_an_allocation_is_left_out_and_counted(allocation):
    with pytest.warns(fp.FastPERTWarning, match="gpu in 1"):
        assert fp.efficiency(usage(gpu_allocated=[allocation, 1]))["efficiency"].tolist() == [
            (0.25 + 0.375) / 2
        ]


def test_task_statistics_equal_numpys():
    rng = np.random.default_rng(0)
    tasks = pd.DataFrame(
        {
            "series": rng.choice(["a", "b"], 60),
            "time": T0 + pd.to_timedelta(rng.integers(5, size=60), unit="min"),
            "x": rng.random(60),
        }
    )
    table = fp.aggregate_tasks(tasks).set_index(["series", "time"])
    for key, x in tasks.groupby(["series", "time"])["x"]:
        expected = [x.mean(), len(x), *np.quantile(x, [0, 0.25, 0.5, 0.75, 0.95, 1])]
        assert table.loc[key].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("job", [6318371744, 6435157515])
def test_efficiency_agrees_with_the_papers_files(data, job):
    path = data / f"google/task-usage_job-ID-{job}_total.csv"
    frame, theirs = fp.efficiency(fp.read_google(path)), pd.read_csv(path).sort_values("start time")
    np.testing.assert_allclose(frame["efficiency"], theirs["Efficiency"])
    assert set(frame["series"]) == {job}


def test_google_usage_meets_the_request_in_force(tmp_path):
    events = [
        "0,,7,0,1,0,u,3,9,0.5,0.2,0.1,0",
        "1000,,7,0,1,1,u,3,9,,,,0",
        "900000000,,7,0,1,8,u,3,9,0.25,0.2,0.1,0",
        "0,,8,0,1,0,u,1,9,1,1,1,0",
    ]
    rows = [
        f"{t}00000000,{t + 3}00000000,{job},0,1,0.25,0.1,0,0,0,0,,0.05,0,,,,0,1,0"
        for job, t in ((7, 6), (7, 9), (8, 6))
    ]
    (tmp_path / "events.csv").write_text("\n".join(events))
    (tmp_path / "usage.csv").write_text("\n".join(rows))
    frame = fp.efficiency(
        fp.read_google(tmp_path / "usage.csv", tmp_path / "events.csv", scheduling_class=3)
    )
    assert frame[["series", "cpu_efficiency", "efficiency"]].values.tolist() == [
        [7, 0.5, 0.5],
        [7, 1, pytest.approx(2 / 3)],
    ]
    with pytest.raises(fp.InputError, match="events="):
        fp.read_google(tmp_path / "usage.csv")
    with pytest.raises(fp.InputError, match="usage first"):
        fp.read_google(tmp_path / "events.csv", tmp_path / "events.csv")


def test_real_google_events(data, tmp_path):
    path = data / "google/task-events-head.csv.gz"
    event = pd.read_csv(path, header=None).dropna(subset=9).iloc[-1]
    (tmp_path / "usage.csv").write_text(
        f"900000000,1200000000,{event[2]},{event[3]},1" + ",0.01" * 15
    )
    assert fp.read_google(tmp_path / "usage.csv", path)["cpu_allocated"].tolist() == [event[9]]


def test_a_real_bitbrains_file_equals_its_table(data):
    ours, theirs = (
        fp.read_bitbrains(data / "bitbrains/raw-vm1.csv.gz"),
        pd.read_parquet(data / "bitbrains/usage.parquet").query("series == 'vm1'"),
    )
    assert ours["time"].tolist() == theirs["time"].tolist()
    np.testing.assert_allclose(ours[theirs.columns[2:]], theirs[theirs.columns[2:]], rtol=1e-6)
