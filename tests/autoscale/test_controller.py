import json
import math
import shutil
import signal
import subprocess
import sys
import time

import httpx
import numpy as np
import pandas as pd
import pytest
import servers
import yaml
from prometheus_client import generate_latest
from support import ROOT, T0, two_services

import fastpert as fp
from fastpert.autoscale.config import read_config
from fastpert.cli import main

EXAMPLES = ROOT / "examples/kubernetes"
CONFIG = """
prometheus = {{ url = "http://127.0.0.1:{ports[0]}", retries = 0 }}
jaeger.url = "{jaeger}"
queries = {{ cpu = "cpu", rate = "requests", replicas = "replicas" }}
service_names = {{ cart-v2 = "cart" }}
slo."web get" = {{ ms = 30, measured_ms = "max(cpu) * 0 + 25" }}
train = {{ forecaster = "linear", services = ["web"] }}
serve = {{ port = {ports[1]}, polaris_namespace = "shop" }}
"""


def eventually(get):
    for _ in range(300):
        if found := get():
            return found
        time.sleep(0.1)
    pytest.fail("it didn't happen in 30 seconds")


@pytest.fixture(scope="module")
def trained(preload, tmp_path_factory):
    """A folder in which `fastpert train` has run against both servers, and the ports it uses."""
    folder, ports = tmp_path_factory.mktemp("controller"), servers.free_ports(2)
    cpu = 0.4 + 0.3 * np.sin(np.arange(150) / 7)
    spans, metrics = two_services(cpu, 10 / (1 - cpu), per_interval=8)
    shift = pd.Timestamp.now("UTC").floor("min") - T0 - pd.Timedelta("150min")
    spans = spans.assign(
        start=spans["start"] + shift, service=spans["service"].replace("db", "cart")
    )
    seconds, series = (metrics["time"].unique() + shift).as_unit("s").astype(int), {}
    for service, usage in (("cart-v2", cpu), ("web", cpu / 2)):
        for name, values in (
            ("cpu", usage),
            ("requests", 200 * cpu),
            ("replicas", np.full(150, 10)),
        ):
            series[f'{name}{{service="{service}"}}'] = dict(zip(seconds, values, strict=True))
    preload(folder, series)
    fp.datasets.write_spans(spans, folder / "spans.json", "zipkin")
    with servers.jaeger() as (url, zipkin), servers.prometheus(folder, ports[0]):
        for part in np.array_split(
            np.array(json.loads((folder / "spans.json").read_text())).ravel(), 8
        ):
            httpx.post(zipkin, json=part.tolist()).raise_for_status()
            time.sleep(0.1)
        (folder / "config.toml").write_text(CONFIG.format(ports=ports, jaeger=url))
        assert main(["train", "--quiet", str(folder / "config.toml")]) == 0
    return folder, ports


@pytest.fixture
def setup(trained, tmp_path):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    return tmp_path, trained[1]


def gauge(controller, name, **labels):
    return controller.registry.get_sample_value(name, labels)


def test_prometheus_scrapes_the_controller_and_the_manifests_query_is_one_series(setup):
    folder, ports = setup
    query = yaml.safe_load((EXAMPLES / "keda.yaml").read_text())["spec"]["triggers"][0]["metadata"][
        "query"
    ]
    command = [
        sys.executable,
        "-c",
        "from fastpert.cli import main; exit(main())",
        "serve",
        str(folder / "config.toml"),
    ]
    address = f"http://127.0.0.1:{ports[1]}/metrics"
    with (
        servers.prometheus(folder, ports[0], scrape=ports[1:]) as url,
        servers.running(*command, ready=address) as process,
    ):
        result = eventually(
            lambda: httpx.get(f"{url}/api/v1/query", params={"query": query}).json()["data"][
                "result"
            ]
        )
        page = httpx.get(address).text
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0
    assert len(result) == 1
    assert math.isfinite(value := float(result[0]["value"][1])) and value >= 1
    assert 'fastpert_forecast_rate{horizon="180",service="cart"}' in page
    assert 'metric_prop_key="efficiency",target_gvk="apps/v1/Deployment",target_name="cart"' in page
    assert 'fastpert_latency_error_ratio{api="web get"}' in page
    assert "NaN" not in page


def test_the_controller_survives_prometheus_stopping_and_returning(setup, caplog):
    folder, ports = setup
    controller = fp.Controller(folder / "config.toml")
    assert controller.step() is None
    assert b"fastpert_desired_replicas" not in generate_latest(controller.registry)
    with servers.prometheus(folder, ports[0]):
        advised = controller.step().desired
    stamp = gauge(controller, "fastpert_advice_timestamp_seconds")
    assert controller.step() is None
    assert "No advice this round" in caplog.text
    assert gauge(controller, "fastpert_desired_replicas", service="web") == 10 > advised["web"]
    assert gauge(controller, "fastpert_healthy", part="input") == 0
    assert gauge(controller, "fastpert_advice_timestamp_seconds") == stamp
    with servers.prometheus(folder, ports[0]):
        assert controller.step().desired == advised
    assert gauge(controller, "fastpert_advice_timestamp_seconds") > stamp


def test_a_corrupt_model_file_is_survived_and_a_good_one_taken_up(setup):
    folder, ports = setup
    path, controller = folder / "latency.fastpert", fp.Controller(folder / "config.toml")
    model = controller.advisor.planner.model
    with servers.prometheus(folder, ports[0]):
        path.write_bytes(path.read_bytes()[:500])
        assert controller.step().plan.feasible
        assert (
            gauge(controller, "fastpert_healthy", part="model files"),
            controller.advisor.planner.model,
        ) == (0, model)
        model.save(path)
        controller.step()
    assert gauge(controller, "fastpert_healthy", part="model files") == 1
    assert controller.advisor.planner.model is not model


def test_serve_refuses_other_queries(setup, capsys):
    path = setup[0] / "config.toml"
    path.write_text(path.read_text().replace('cpu = "cpu"', 'cpu = "100 * cpu"'))
    assert main(["serve", str(path)]) == 1
    assert "not trained on the configured queries for 'cpu'" in capsys.readouterr().err


def test_a_mistyped_key_is_named(tmp_path):
    (tmp_path / "c.toml").write_text(
        (EXAMPLES / "fastpert.toml").read_text().replace("min_replicas", "min_replica")
    )
    with pytest.raises(fp.InputError, match=r"c\.toml.*min_replica.*planner"):
        read_config(tmp_path / "c.toml")


def test_the_example_files_are_valid(binaries, trained):
    assert set(read_config(EXAMPLES / "fastpert.toml").all_queries) == {
        "cpu",
        "rate",
        "replicas",
        "pending",
    }
    assert read_config(trained[0] / "config.toml").serve.host == "127.0.0.1"
    subprocess.run(
        ["promtool", "check", "rules", EXAMPLES / "shadow-rules.yaml"],
        check=True,
        capture_output=True,
    )
    assert [
        m["type"] for m in yaml.safe_load((EXAMPLES / "hpa.yaml").read_text())["spec"]["metrics"]
    ] == ["External", "Resource"]
