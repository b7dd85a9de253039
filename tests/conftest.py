import pytest
from hypothesis import HealthCheck, settings
from support import DATA

import fastpert as fp

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=60,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the public data is not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def real_traces(data):
    return {
        name: fp.TracePERTGraph().build(
            fp.read_span_table(data / name / "spans.parquet"),
            fp.read_metrics(data / name / "metrics.parquet"),
        )
        for name in ("boutique", "trainticket")
    }


@pytest.fixture(scope="session")
def simulator():
    return fp.datasets.Simulator(10, 3, calls_per_api=8, random_state=11)


@pytest.fixture(scope="session")
def tables(simulator):
    return simulator.simulate(20_000)


@pytest.fixture(scope="session")
def traces(tables):
    return fp.TracePERTGraph().build(*tables)


@pytest.fixture(scope="session")
def model(traces):
    return fp.FastPERTRegressor().fit(traces)


@pytest.fixture
def usual(simulator):
    return simulator.utilization.to_dict()
