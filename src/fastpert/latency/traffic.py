"""What each API's requests consist of, with the slowdown that they met divided out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastpert._arrays import Floats, Ints, ratio, split_by
from fastpert._kernels import side_by_side
from fastpert._sparse import entry_rows, renumbered, summing, values_at, with_data
from fastpert.graph.tasks import Tasks, join_tasks
from fastpert.latency.bursts import Bursts
from fastpert.latency.draws import draw
from fastpert.latency.method import Method
from fastpert.latency.rows import Rows
from fastpert.latency.stalls import find_stalls, with_stalls
from fastpert.latency.summary import Sample, Summary, own_work

_REPLAYED, _REPLAYED_OF_MANY = 18_432, 2**16  # Traces in all; the next three are per API.
_LEAST_REPLAYED, _ENOUGH_REPLAYED = 128, 1024
MOST_REPLAYED = 2048
_LEAST_SLOWDOWN = 0.05  # The paper's trees can predict a negative delay.


@dataclass(frozen=True)
class Traffic:
    """Sums over each API's requests, and a sample of them to replay. Recent ones count for more.

    Attributes:
        apis: Indexed by name: the sums of `weight`, `square` weight, `traces`, `intervals` and
            `latency`.
        count, work, path_count, path_work: APIs by kinds: tasks and their milliseconds at
            slowdown 1, plain and with path weights.
        tasks: The sampled traces, with their recorded delays.
        met: The slowdown that each of those tasks met, outside stalls.
        drawn: APIs by draws: equally likely traces, from the fastest to the slowest.
        shapes: Sorted hashes of the graphs seen.
        stalled: The share of each task's delay that was a stall.
        floor: The share of each kind's mean that stalls make up, which no metric moves.
        shortfall: What each task takes beyond its scaled delay, per unit of response above usual.
        bursts: The tasks whose delay follows the response in another way than by scaling.
        recorded: Like `work`, at the slowdowns that each API met.
    """

    apis: pd.DataFrame
    count: sparse.csr_array
    work: sparse.csr_array
    path_count: sparse.csr_array
    path_work: sparse.csr_array
    tasks: Tasks
    met: Floats
    drawn: Ints
    shapes: Ints
    stalled: Floats = field(default_factory=lambda: np.zeros(0))
    floor: Floats = field(default_factory=lambda: np.zeros(0))
    shortfall: Floats = field(default_factory=lambda: np.zeros(0))
    bursts: Bursts = field(default_factory=Bursts)
    recorded: sparse.csr_array = field(default_factory=lambda: sparse.csr_array((0, 0)))

    def __post_init__(self) -> None:
        if not len(self.floor):  # Saved in format version 1, which set no stalls apart.
            vars(self).update(stalled=np.zeros_like(self.met), floor=np.zeros(self.count.shape[1]))
        if not len(self.shortfall):
            vars(self).update(shortfall=np.zeros_like(self.met))
        if not self.recorded.shape[0]:
            vars(self).update(recorded=self.work.copy())

    def __setstate__(self, state: dict[str, Any]) -> None:
        Traffic.__init__(self, **state)

    @property
    def matrices(self) -> tuple[sparse.csr_array, ...]:
        """The five matrices, in the order of the fields."""
        return (self.count, self.work, self.path_count, self.path_work, self.recorded)


@dataclass(frozen=True)
class Met:
    """What the `rows` of a summary's part `learned` met: a response to metrics, and stalls."""

    learned: Summary
    rows: Rows
    weight: pd.Series  # Of each interval, within that part.
    response: Floats
    floor: Floats
    stalled: Floats

    @classmethod
    def of(
        cls,
        learned: Summary,
        rows: Rows,
        response: Floats,
        usual: Floats,
        weight: pd.Series,
        method: Method,
    ) -> "Met":
        """Set the stalls apart, given each interval's weight. The paper's method knows none."""
        if method.loss == "squared":
            if (response <= 0).any():
                response = np.maximum(response, _LEAST_SLOWDOWN)
            return cls(learned, rows, weight, response, np.zeros(rows.kinds), np.zeros(len(rows)))
        # Judged against recent times, a release that slowed a task for good is no stall.
        stalls = find_stalls(rows.weighted(weight), response, usual)
        return cls(learned, rows, weight, response, *stalls)

    @property
    def slowdown(self) -> Floats:
        """Each row's mean slowdown."""
        return with_stalls(self.response, self.floor[self.rows.kind])


def usual_delays(tasks: Tasks, met: Floats, stalled: Floats) -> Floats:
    """Return each task's own work with the slowdown that it met divided out."""
    return tasks.delay * own_work(tasks) * ((1 - stalled) / met + stalled)


def shares_of(drawn: Ints) -> tuple[Ints, Floats]:
    """Return each trace's API, and its share of that API's draws, given APIs by draws."""
    share = np.bincount(drawn.ravel()) / drawn.shape[1]
    api = np.empty(len(share), np.int64)
    api[drawn] = np.arange(len(drawn))[:, None]
    return api, share


def describe(
    summary: Summary, weight: pd.Series, met: Met, most_draws: int = MOST_REPLAYED
) -> Traffic:
    """Describe a summary's traffic, given each interval's weight."""
    groups, names = summary.groups, summary.groups["api"].cat.categories
    recent = weight.loc[groups["interval"]].to_numpy()
    by_api = summing(groups["api"].array.codes, len(names), recent)
    count, delay, path_count, path_delay = (by_api @ matrix for matrix in summary.matrices)
    mean_slowdown = _mean_slowdown(met)

    def relieved(matrix: sparse.csr_array) -> sparse.csr_array:
        mean = values_at(mean_slowdown, entry_rows(matrix), matrix.indices)
        return with_data(matrix, matrix.data / np.where(mean > 0, mean, 1))

    apis = pd.DataFrame(
        {
            "weight": by_api @ groups["weight"].to_numpy(),
            "square": by_api @ (groups["square"].to_numpy() * recent),
            "traces": np.bincount(groups["api"].array.codes, groups["traces"], len(names)),
            "intervals": groups.groupby("api", observed=False)["interval"]
            .nunique()
            .to_numpy(float),
            "latency": by_api @ groups["latency"].to_numpy(),
        },
        pd.Index(names, dtype=object, name="api"),
    )
    sample = _candidates(summary.sample, met.rows, len(names), most_draws)
    frame, tasks = sample.frame, sample.tasks
    row = met.rows.find(frame["interval"].to_numpy(), tasks.sizes, tasks.kind)
    conditions = (np.append(met.response, 1)[row], np.append(met.stalled, 0)[row])
    chance = (
        frame["weight"].to_numpy()
        * met.weight.reindex(frame["interval"], method="nearest").to_numpy()
    )
    drawn, shapes = side_by_side(
        lambda: _draw(tasks, conditions, frame["api"].array.codes, chance, len(names), most_draws),
        tasks.shapes,
    )
    return Traffic(
        apis,
        count,
        relieved(delay),
        path_count,
        relieved(path_delay),
        shapes=np.unique(shapes),
        floor=met.floor,
        recorded=delay,
        **drawn,
    )


def blend(old: Traffic, new: Traffic, decay: float, slowdown: Floats) -> Traffic:
    """Add new traffic, whose table of kinds continues the old one's, to old traffic that fades.

    As in a fit, new tasks bear on their kind's delay by the mean `slowdown` that they met. So a
    quiet hour doesn't unlearn what a busy service adds.
    """
    names = old.apis.index.union(new.apis.index)
    # An API that has had no requests since keeps its sums whole, to fade when it gets some.
    fade = np.where(old.apis.index.isin(new.apis.index), decay, 1.0)
    places = [names.get_indexer(part.apis.index) for part in (old, new)]
    into = [summing(places[0], len(names), fade), summing(places[1], len(names))]
    kinds = new.tasks.kinds
    before = [into[0] @ renumbered(m, np.arange(m.shape[1]), len(kinds)) for m in old.matrices]
    after = [into[1] @ matrix for matrix in new.matrices]
    count, work = _pooled(before[:2], after[:2], slowdown)
    path_count, path_work = _pooled(before[2:4], after[2:4], slowdown)
    faded = old.apis.assign(square=old.apis["square"] * fade)
    apis = pd.DataFrame(
        into[0] @ faded.to_numpy() + into[1] @ new.apis.to_numpy(), names, new.apis.columns
    )
    api, chance = [], []
    for part, place, kept in zip((old, new), places, (fade, 1), strict=True):
        owner, share = shares_of(part.drawn)
        api.append(place[owner])
        chance.append(share * (part.apis["weight"].to_numpy() * kept)[owner])
    tasks = join_tasks([old.tasks, new.tasks]).with_kinds(kinds)
    drawn = _draw(
        tasks,
        (np.append(old.met, new.met), np.append(old.stalled, new.stalled)),
        np.concatenate(api),
        np.concatenate(chance),
        len(names),
        MOST_REPLAYED,
    )
    shapes = np.union1d(old.shapes, new.shapes)
    spent = before[1].sum(axis=0), after[1].sum(axis=0) * slowdown
    old_floor = np.pad(old.floor, (0, len(kinds) - len(old.floor)))
    floor = ratio(spent[0] * old_floor + spent[1] * new.floor, spent[0] + spent[1])
    sums, recorded = (count, work, path_count, path_work), before[4] + after[4]
    return Traffic(apis, *sums, shapes=shapes, floor=floor, recorded=recorded, **drawn)


def _pooled(
    old: list[sparse.csr_array], new: list[sparse.csr_array], weight: Floats
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Add two pairs of counts and their work, weighting the new mean work of each kind."""
    count = old[0] + new[0]
    at, scale = (entry_rows(count), count.indices), sparse.diags_array(weight)
    tasks, work = (values_at(a + b @ scale, *at) for a, b in zip(old, new, strict=True))
    return count, with_data(count, count.data * ratio(work, tasks))


def _mean_slowdown(met: Met) -> sparse.csr_array:
    """Return APIs by kinds. Dividing total delay by this leaves the fitted mean without bias."""
    groups, count = met.learned.groups, met.learned.count
    interval = groups["interval"].to_numpy()
    by_api = summing(
        groups["api"].array.codes,
        len(groups["api"].cat.categories),
        met.weight.loc[interval].to_numpy(),
    )
    slowdown = met.slowdown[met.rows.of_entries(count, interval)]
    total = by_api @ with_data(count, count.data * slowdown)
    return with_data(
        total, total.data / values_at(by_api @ count, entry_rows(total), total.indices)
    )


def _draws(apis: int, most: int) -> int:
    of_many = min(_REPLAYED_OF_MANY // apis, _ENOUGH_REPLAYED)
    return min(max(_REPLAYED // apis, of_many, _LEAST_REPLAYED), most)


def _candidates(sample: Sample, rows: Rows, apis: int, most_draws: int) -> Sample:
    """Keep a few traces per draw, first those from intervals whose slowdowns are known."""
    frame = sample.frame
    unknown = ~np.isin(frame["interval"].to_numpy(), rows.times)
    order = np.lexsort((frame["lot"].to_numpy(), unknown))
    kept = []
    for mine in split_by(frame["api"].array.codes[order], apis):
        known = np.count_nonzero(~unknown[order[mine]])
        kept.append(order[mine[: min(max(known, _LEAST_REPLAYED), 8 * _draws(apis, most_draws))]])
    return sample.take(np.sort(np.concatenate(kept)))


def _draw(
    tasks: Tasks, conditions: tuple[Floats, Floats], api: Ints, chance: Floats, apis: int, most: int
) -> dict[str, Any]:
    """Return the fields of `Traffic` that hold the sample."""
    drawn = draw(tasks, usual_delays(tasks, *conditions), api, chance, (apis, _draws(apis, most)))
    kept, place = np.unique(drawn, return_inverse=True)
    met, stalled = (values[tasks.positions(kept)].astype(np.float32) for values in conditions)
    return {
        "tasks": tasks.take(kept),
        "met": met,
        "stalled": stalled,
        "drawn": place.reshape(drawn.shape),
    }
