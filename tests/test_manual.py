"""The README, the manual, the examples and the notebooks, run as a user would."""

import re
import subprocess
import sys

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

import fastpert as fp

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


@pytest.fixture
def files(simulator, tmp_path, monkeypatch):
    """A working folder with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    spans, metrics = simulator.simulate(600, "30min")
    for folder, name, form in (("traces", "a.json", "jaeger"), ("calls", "a.csv", "alibaba2022")):
        (tmp_path / folder).mkdir()
        fp.datasets.write_spans(spans, tmp_path / folder / name, form)
    fp.datasets.write_metrics(metrics, "resources.csv", "alibaba2022")
    metrics.assign(cpu=100 * metrics["cpu"]).rename(columns={"cpu": "CPU %"}).to_csv(
        "usage.csv", index=False
    )


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_code_in_the_manual_runs(page, files):
    matplotlib.use("agg")
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})
    plt.close("all")


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    ]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_quickstart_beats_the_baseline(files):
    row = next(
        line
        for line in python(ROOT / "examples/quickstart.py").splitlines()
        if line.startswith("(all)")
    )
    mae, baseline_mae, pinball, baseline_pinball = map(float, row.split()[2:])
    assert mae < 0.9 * baseline_mae
    assert pinball < 0.8 * baseline_pinball


def test_the_example_for_own_files(files):
    output = python(
        ROOT / "examples/own_files.py",
        "jaeger",
        "traces",
        "--metrics",
        "usage.csv",
        "--column",
        "CPU %=cpu",
        "--save",
        "model",
    )
    assert "600 read = 600 kept" in output
    assert fp.load("model").features_ == ["cpu", "memory"]


@pytest.mark.parametrize("name", ["traces_to_plan", "usage_to_forecast"])
def test_notebooks_end_in_a_picture(name, files):
    notebook = NotebookClient(nbformat.read(ROOT / f"examples/{name}.ipynb", 4)).execute()
    assert "image/png" in notebook.cells[-1].outputs[-1].data


def test_the_latency_benchmark_runs_on_alibabas_layout(files):
    output = python(
        ROOT / "examples/benchmarks/latency.py",
        "--alibaba",
        "calls",
        "resources.csv",
        "--gnn-epochs",
        1,
    )
    assert re.search(r"these files +600 +3\n", output)
    assert all(part in output for part in ("PERT-GNN", "table 3", "lambda", "t-test"))


def test_the_reference_has_every_public_name(files):
    python("-m", "pdoc", "--docformat", "google", "fastpert", "--output-directory", "reference")
    with open("reference/fastpert.html") as page:  # noqa: PTH123
        html = page.read()
    assert [name for name in fp.__all__ if name != "datasets" and f'id="{name}"' not in html] == []


def test_importing_is_light_and_a_first_answer_compiles_nothing(model, tmp_path):
    model.save(tmp_path / "model")
    code = (
        "import sys, fastpert as fp; print('numpy' in sys.modules);"
        f"fp.load({str(tmp_path / 'model')!r}).what_if(); print('numba' in sys.modules)"
    )
    assert python("-c", code).split() == ["False", "False"]
