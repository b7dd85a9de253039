import numpy as np
import pandas as pd
import pytest

from fastpert.tables.metrics import check_metrics

SECOND = 10**9


def table(seconds, cpu, **more):
    return pd.DataFrame(
        {"time": pd.to_datetime(seconds, unit="s", utc=True), "service": "a", "cpu": cpu} | more
    )


def joined(frame, seconds, join="containing", summaries=("mean",), **options):
    metrics = check_metrics(frame, **options)
    times = metrics.intervals(np.array(seconds) * SECOND, join)
    return metrics.at(np.zeros(len(times), int), times, ["cpu"], join, summaries).ravel().tolist()


def test_a_sample_describes_the_interval_that_ends_at_it():
    frame = table([30, 60, 90], [0.1, 0.2, 0.3])
    assert joined(frame, [31, 45, 60, 61]) == [0.2, 0.2, 0.2, 0.3]
    assert joined(frame, [30, 45, 59, 60], "previous") == [0.1, 0.1, 0.1, 0.2]


def test_a_stale_sample_is_missing_not_zero():
    frame = table([10, 20, 30, 40, 1000], [0.1, 0.2, 0.3, 0.4, 0.9])
    np.testing.assert_equal(joined(frame, [60, 80, 500, 995]), [0.4, np.nan, np.nan, 0.9])
    assert joined(frame, [500], max_age=pd.Timedelta("10min")) == [0.4]


def test_instances_are_summarised_and_a_stale_one_is_left_out():
    frame = pd.concat(
        [table(range(10, 200, 10), 0.2, instance="x"), table([10, 20], 0.8, instance="y")]
    )
    assert joined(frame, [15, 150], summaries=("mean", "max")) == pytest.approx(
        [0.5, 0.8, 0.2, 0.2]
    )


@pytest.mark.parametrize(
    ("join", "direction"), [("containing", "forward"), ("previous", "backward")]
)
def test_the_join_equals_merge_asof_for_services_out_of_phase(join, direction):
    rng = np.random.default_rng(0)
    mine = table(np.arange(7, 3000, 60), rng.random(50))
    frame = pd.concat([mine, table(np.arange(31, 3000, 60), 0.5, service="b")]).sample(
        frac=1, random_state=0
    )
    seconds = np.sort(rng.integers(10, 2900, 300))
    asked = table(seconds, 0)[["time"]]
    assert (
        joined(frame, seconds, join)
        == pd.merge_asof(asked, mine, on="time", direction=direction)["cpu"].tolist()
    )


def test_what_the_check_changes_is_counted():
    metrics = check_metrics(table([10, 10, 20, None], [0.2, 0.4, np.inf, 0.5]))
    np.testing.assert_allclose(metrics.values["cpu"], [0.3, np.nan])
    assert list(metrics.notes.values()) == [1, 1, 1]


@pytest.mark.parametrize("fine_first", [False, True])
def test_each_part_of_a_series_is_joined_at_its_own_step(fine_first):
    stamps = np.cumsum(np.repeat([10, 300], [100, 12])[:: 1 if fine_first else -1])
    values = np.random.default_rng(0).random(len(stamps))
    moments = np.arange(stamps[0] + 3, stamps[-1], 7)
    np.testing.assert_array_equal(
        joined(table(stamps, values), moments), values[np.searchsorted(stamps, moments)]
    )
