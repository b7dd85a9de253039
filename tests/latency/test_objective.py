from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import fastpert as fp
from fastpert._arrays import owners
from fastpert.latency import summary as summaries
from fastpert.latency.circuit import Circuit
from fastpert.latency.losses import make_loss
from fastpert.latency.method import resolve
from fastpert.latency.objective import DevianceLoss, SquaredLoss
from fastpert.latency.rows import make_rows, metric_sources
from fastpert.latency.summary import merge, own_work, summarise


def random_loss(kind):
    rng = np.random.default_rng(0)
    paths = sparse.csr_array(rng.random((7, 12)) * (rng.random((7, 12)) < 0.6))
    return kind(
        paths, 1 + rng.random(7), 5 * rng.random(7), 1 + rng.random(12), rng.random(12), 0.3
    ), rng.normal(size=12)


def total(loss, score):
    if isinstance(loss, SquaredLoss):
        end_to_end, tasks = (loss.paths @ score - loss.latency) ** 2, (score - loss.delay) ** 2
    else:
        predicted = loss.paths @ np.exp(score)
        end_to_end, tasks = (
            predicted - loss.latency * np.log(predicted),
            np.exp(score) - loss.delay * score,
        )
    return loss.requests @ end_to_end + loss.task_weight * loss.tasks @ tasks


@pytest.mark.parametrize("kind", [SquaredLoss, DevianceLoss])
def test_the_gradient_equals_finite_differences(kind):
    loss, score = random_loss(kind)
    numeric = [
        (total(loss, score + step) - total(loss, score - step)) / 2e-6 for step in 1e-6 * np.eye(12)
    ]
    np.testing.assert_allclose(loss.derivatives(score)[0], numeric, rtol=1e-5)


def test_beyond_its_bound_a_stall_pulls_as_if_it_were_at_the_bound():
    loss, score = random_loss(DevianceLoss)
    slowdown = np.exp(score)
    capped = replace(
        loss,
        latency=np.minimum(loss.latency, 1.1 * loss.paths @ slowdown),
        delay=np.minimum(loss.delay, 1.2 * slowdown),
    )
    assert (capped.latency < loss.latency).any() and (capped.delay < loss.delay).any()
    bounded = replace(loss, group_bound=1.1, row_bound=1.2)
    np.testing.assert_allclose(bounded.derivatives(score)[0], capped.derivatives(score)[0], 1e-6)


def test_the_squared_losss_curvature_bounds_its_hessian():
    loss, score = random_loss(SquaredLoss)
    gradient, diagonal = loss.derivatives(score)
    hessian = np.array([loss.derivatives(score + step)[0] - gradient for step in np.eye(12)])
    assert np.linalg.eigvalsh(np.diag(diagonal) - hessian).min() > -1e-9


@pytest.mark.parametrize("paths", ["all", "entry", "longest"])
def test_grouped_and_row_by_row_gradients_agree(simulator, paths):
    traces = fp.TracePERTGraph().build(*simulator.simulate(400, "5min"))
    rng, tasks = np.random.default_rng(0), traces.tasks
    weight = rng.uniform(0.5, 3, len(traces))
    method = resolve(
        fp.FastPERTRegressor.from_paper(paths=paths, task_weight=0.2).get_params(), traces.metrics
    )
    summary = summarise(traces, method, weight)
    rows = make_rows(
        summary, traces.metrics, method, metric_sources(summary, traces.metrics, method)
    )
    assert len(rows) < len(tasks.kind) / 5
    score = rng.uniform(0, 9, len(rows))
    row = rows.find(traces.metrics.intervals(traces.start, method.join), tasks.sizes, tasks.kind)
    trace, predicted = owners(tasks.offsets), score[row]
    w = tasks.longest_path(predicted) if paths == "longest" else tasks.weights(paths)
    error = tasks.total(w * predicted) - traces.latency
    equation_13 = weight[trace] * (2 * error[trace] * w + 2 * 0.2 * (predicted - tasks.delay))
    grouped = make_loss(summary, rows, np.ones(rows.kinds), method).derivatives(score)[0]
    np.testing.assert_allclose(grouped, np.bincount(row, equation_13), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("idle_waits", [True, False])
def test_a_circuit_gives_each_traces_longest_path(traces, idle_waits):
    tasks = traces[:300].tasks
    delay = tasks.delay * (own_work(tasks) if idle_waits else 1)
    slowdown = np.random.default_rng(0).lognormal(size=len(tasks.kinds))
    circuit = Circuit.of(tasks, idle_waits)
    finish = circuit.finish(circuit.lengths(tasks.kind, len(slowdown), delay) @ slowdown)
    slowed = delay * slowdown[tasks.kind]
    np.testing.assert_allclose(
        finish[circuit.sinks], tasks.total(tasks.longest_path(slowed) * slowed)
    )


def test_merged_summaries_equal_the_summary_of_the_whole(tables, traces, monkeypatch):
    for name, value in {"SAMPLE_TRACES": 900, "GROUPS": 300, "LEAST_PER_API": 10}.items():
        monkeypatch.setattr(summaries, name, value)
    spans, metrics = tables
    method = resolve(fp.FastPERTRegressor().get_params(), traces.metrics)
    shards = [
        fp.TracePERTGraph().build(spans[spans["trace_id"] % 3 == i], metrics) for i in range(3)
    ]
    whole, *parts = (summarise(part, method, np.ones(len(part))) for part in (traces, *shards))
    merged = merge([parts[2], merge(parts[:2])])
    assert (len(whole.groups), len(whole.sample.frame)) == (300, 900)
    np.testing.assert_allclose(
        merged.groups[["interval", "traces", "latency"]],
        whole.groups[["interval", "traces", "latency"]],
    )
    for ours, theirs in zip(merged.matrices, whole.matrices, strict=True):
        np.testing.assert_allclose(ours.toarray(), theirs.toarray())
    assert set(merged.sample.frame["lot"]) == set(whole.sample.frame["lot"])
