"""A cluster in which delay comes from queues: every replica serves one call at a time, in order.

Calls pick a replica at random. New replicas take a minute to start, and queues carry over.
"""

import numpy as np
import pandas as pd

START = pd.Timestamp("2024-01-01", tz="UTC")
SERVICES, APIS, USUAL_RATE = 10, 4, 150  # Requests a second.
TRACED = 0.02


class Cluster:
    """A random application. An API calls the gateway, then some later services in turn."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.names = [f"service-{i}" for i in range(SERVICES)]
        self.apis = [f"api-{i}" for i in range(APIS)]
        self.work = rng.lognormal(np.log(0.05), 0.5, SERVICES)
        self.calls = rng.random((APIS, SERVICES)) < 0.25
        self.calls[rng.permutation(SERVICES) % APIS, np.arange(SERVICES)] = self.calls[:, 0] = True
        self.mix = 0.5 ** np.arange(APIS) / (0.5 ** np.arange(APIS)).sum()
        # As teams set them: each SLO is some multiple of the API's own work.
        self.slo_ms = 1000 * (self.calls @ self.work) * rng.uniform(3, 6, APIS)
        self.demand = USUAL_RATE * (self.mix @ self.calls) * self.work

    def run(self, loads: np.ndarray, policy, seed: int, trace: bool = False) -> dict:
        """Run a minute per load. `policy(metrics, replicas)` sees metrics that lag by a minute."""
        rng = np.random.default_rng(seed)
        ready = starting = np.ceil(self.demand * loads[0] / 0.5).astype(int)
        free_at, spans = [np.zeros(0)] * SERVICES, []
        rows, cost, breaches = np.zeros((len(loads), SERVICES, 4)), 0, 0
        for minute, load in enumerate(loads):
            count = rng.poisson(60 * USUAL_RATE * load)
            arrival, api = (
                60 * minute + np.sort(rng.uniform(0, 60, count)),
                rng.choice(APIS, count, p=self.mix),
            )
            now = arrival.copy()
            for s in range(SERVICES):
                mine = np.flatnonzero(self.calls[api, s])
                work = rng.gamma(2, self.work[s] / 2, len(mine))
                free_at[s] = np.append(free_at[s], np.zeros(ready[s]))[: ready[s]]
                done = serve(now[mine], work, rng.integers(ready[s], size=len(mine)), free_at[s])
                rows[minute, s] = (
                    min(work.sum() / 60 / ready[s], 1),
                    len(mine) / 60,
                    ready[s],
                    starting[s] - ready[s],
                )
                if trace:
                    kept = mine % round(1 / TRACED) == 0
                    spans.append(
                        span_rows(
                            minute, mine[kept], s + 1, self.names[s], now[mine][kept], done[kept]
                        )
                    )
                now[mine] = done
            if trace:
                kept = np.arange(0, count, round(1 / TRACED))
                roots = span_rows(minute, kept, 0, "edge", arrival[kept], now[kept])
                spans.append(roots.assign(parent_id=np.nan, api=np.array(self.apis)[api[kept]]))
            p95 = [1000 * np.quantile((now - arrival)[api == a], 0.95) for a in range(APIS)]
            breaches, cost = breaches + (p95 > self.slo_ms).any(), cost + starting.sum()
            wanted = policy(self.table(rows[:minute]), starting) if minute else starting
            ready, starting = np.minimum(starting, wanted), wanted
        result = {
            "replica-minutes": cost,
            "minutes in breach": breaches,
            "metrics": self.table(rows),
        }
        return result | ({"spans": pd.concat(spans, ignore_index=True)} if trace else {})

    def table(self, rows: np.ndarray) -> pd.DataFrame:
        time = START + pd.to_timedelta(np.arange(1, len(rows) + 1).repeat(SERVICES), unit="min")
        table = pd.DataFrame(rows.reshape(-1, 4), columns=["cpu", "rate", "replicas", "pending"])
        return table.assign(
            time=time,
            service=pd.Categorical.from_codes(np.tile(np.arange(SERVICES), len(rows)), self.names),
        )


def serve(
    arrival: np.ndarray, work: np.ndarray, replica: np.ndarray, free_at: np.ndarray
) -> np.ndarray:
    """Return when each call is done, by Lindley's recursion, and update when replicas are free."""
    order = np.argsort(replica * 1e6 + arrival)
    replica, total = replica[order], work[order].cumsum()
    earliest = np.maximum(arrival[order], free_at[replica]) - (total - work[order])
    done = np.empty(len(order))
    done[order] = np.maximum.accumulate(earliest + replica * 1e6) - replica * 1e6 + total
    free_at[replica] = done[order]
    return done


def span_rows(
    minute: int, request: np.ndarray, span: int, service: str, begin: np.ndarray, end: np.ndarray
) -> pd.DataFrame:
    begin, end = (pd.to_timedelta((x * 1e6).astype(int), unit="us") for x in (begin, end))
    ids = {
        "trace_id": minute * 10**6 + request,
        "span_id": span,
        "parent_id": 0.0,
        "kind": "server",
    }
    return pd.DataFrame(
        ids
        | {"service": service, "operation": "call", "start": START + begin, "duration": end - begin}
    )
