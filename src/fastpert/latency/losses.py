"""From a summary and its rows to the loss that LightGBM minimises."""

import numpy as np
from scipy import sparse

from fastpert._arrays import Floats, ratio
from fastpert._sparse import entry_rows, summing, with_data
from fastpert.latency.method import Method
from fastpert.latency.objective import DevianceLoss, Loss, SquaredLoss
from fastpert.latency.rows import Rows, spaced_sample
from fastpert.latency.stalls import stall_bound
from fastpert.latency.summary import Summary


def make_loss(summary: Summary, rows: Rows, usual: Floats, method: Method) -> Loss:
    """Return the loss over a summary's groups.

    `usual` is each kind's mean delay, which a log slowdown is relative to.
    """
    groups = summary.groups
    api, interval = groups["api"].array.codes, groups["interval"].to_numpy()
    size = groups["weight"].to_numpy()
    latency = groups["latency"].to_numpy() / size
    path_count = summary.path_count
    per_request = path_count.data / size[entry_rows(path_count)]
    loss: Loss
    if method.loss == "squared":
        paths = rows.spread(with_data(path_count, per_request), interval)
        loss = SquaredLoss(paths, size, latency, rows.count, rows.delay, method.task_weight)
        scale = np.ones(len(groups["api"].cat.categories))
    else:
        # On an API's paths a kind can be slower than it is overall.
        on_path = summary.per_api(summary.path_delay, path_count)
        paths = rows.spread(with_data(path_count, per_request * on_path), interval)
        # Measured against its own mean, a fast API matters as much as a slow one.
        by_api = summing(api, len(groups["api"].cat.categories))
        scale = ratio(by_api @ size, by_api @ (size * latency))
        share = rows.spread(summary.count, interval).T @ scale[api] * usual[rows.kind]
        relative = rows.delay / usual[rows.kind]
        traces = np.ones(1) if method.paths == "longest" else summary.sizes
        terms = (paths, size * scale[api], latency, share, relative, method.task_weight)
        loss = DevianceLoss(
            *terms,
            group_bound=stall_bound(traces),
            row_bound=stall_bound(rows.size),
            row_size=rows.size,
        )
    if method.paths == "longest":
        _take_longest_paths(
            loss, summary, rows, scale, 1 if method.loss == "squared" else usual[rows.kind]
        )
    return loss


def _take_longest_paths(
    loss: Loss, summary: Summary, rows: Rows, scale: Floats, unit: Floats | int
) -> None:
    """Put the end-to-end term on sampled traces, whose longest paths are found anew each round."""
    sample = spaced_sample(summary.sample, rows.times)
    tasks, frame = sample.tasks, sample.frame
    row = rows.find(frame["interval"].to_numpy(), tasks.sizes, tasks.kind)
    length = np.broadcast_to(unit, len(rows))[row] * (row >= 0)

    def reroute(predicted: Floats) -> sparse.csr_array:
        weights = tasks.longest_path(length * predicted[row]) * length
        return sparse.csr_array((weights, row.clip(0), tasks.offsets), (len(tasks), len(rows)))

    requests = frame["weight"].to_numpy() * scale[frame["api"].array.codes]
    loss.requests = requests * ratio(loss.requests.sum(), requests.sum())
    loss.latency, loss.reroute = frame["latency"].to_numpy(), reroute
