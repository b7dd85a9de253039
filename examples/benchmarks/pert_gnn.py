"""PERT-GNN (Tam et al., KDD 2023), written from its published protocol, as a baseline.

Kept from the protocol: cleaned service-level PERT graphs; the frequency-weighted union of an API's
patterns; eight resource summaries and a missing flag; service, interface and API embeddings; two
single-head transformer convolutions of width 32; pinball loss on milliseconds; Adam on batches of
170 requests for up to 100 epochs.

Changed in its favour: every stage of a service gets its resources, which are those of the interval
that contains the request; outputs start at each API's own quantiles; it learns the median and p95
at once; and it keeps its best epoch on the latest training data. Requests that share an API and an
interval have equal inputs, so a batch holds such groups and computes each once.
"""

import copy
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import torch
from latency_models import LEVELS
from torch import nn
from torch_geometric.nn import TransformerConv
from torch_geometric.utils import scatter

import fastpert as fp
from fastpert.latency.evaluation import per_api_baseline

WIDTH, BATCH, EPOCHS, PATIENCE, RATE = 32, 170, 100, 15, 3e-4
PATTERNS = 32  # An API's most frequent, after cleaning.
PATTERN_TRACES = 300


def cleaned_calls(traces: fp.Traces, row: int) -> tuple:
    """Return a trace's events in order of time: (caller, callee, interface, is an end)."""
    tasks = traces.tasks.take(np.array([row]))
    kinds = tasks.kinds.iloc[tasks.kind]
    service, operation = kinds["service"].tolist(), kinds["operation"].tolist()
    begin, first, calls, ends = np.zeros(len(service)), list(range(len(service))), {}, {}
    for v in range(1, len(service)):
        before = v - tasks.after[v]
        begin[v] = begin[before] + tasks.delay[before]
        opens = tasks.after[v] == 1 and kinds["stage"].iat[before] == 0
        first[v] = v if opens else first[before]
        # No self-calls or calls into the root, and the last call of each pair.
        if opens and service[v] not in (service[before], service[0]):
            calls[service[before], service[v]] = v
        ends[first[v]] = begin[v] + tasks.delay[v]
    events, pairs = [], set()
    for (caller, callee), v in sorted(calls.items(), key=lambda item: item[1]):
        if frozenset((caller, callee)) not in pairs:
            pairs.add(frozenset((caller, callee)))
            events += [
                (time, caller, callee, operation[v], end)
                for end, time in enumerate((begin[v], ends[v]))
            ]
    return service[0], tuple(event[1:] for event in sorted(events, key=lambda event: event[0]))


def union_of_patterns(patterns: Counter, services: pd.Index, interfaces: dict) -> dict:
    nodes, share, edges = [], [], []
    common = patterns.most_common(PATTERNS)
    for (root, events), count in common:
        cuts, start = Counter(caller for caller, *_ in events), {}
        before = len(nodes)
        for name in dict.fromkeys([root, *(name for event in events for name in event[:2])]):
            start[name] = len(nodes)
            nodes += [services.get_loc(name)] * (cuts[name] + 1)
            edges += [(start[name] + i, start[name] + i + 1, 0) for i in range(cuts[name])]
        stage = defaultdict(int)
        for caller, callee, interface, is_end in events:
            here, stage[caller] = start[caller] + stage[caller], stage[caller] + 1
            call = (here, start[callee], interfaces.setdefault(interface, len(interfaces) + 2))
            edges.append((start[callee] + cuts[callee], here + 1, 1) if is_end else call)
        size = len(nodes) - before
        share += [count / sum(n for _, n in common) / size] * size
    edges = torch.tensor(edges, dtype=torch.long).reshape(-1, 3)
    return {"nodes": torch.tensor(nodes), "share": torch.tensor(share), "edges": edges}


class Network(nn.Module):
    def __init__(self, services: int, interfaces: int, apis: int, resources: int) -> None:
        super().__init__()
        self.service, self.interface = (
            nn.Embedding(services, WIDTH),
            nn.Embedding(interfaces, WIDTH),
        )
        self.api = nn.Embedding(apis, WIDTH)
        self.layers = nn.ModuleList(
            TransformerConv(size, WIDTH, edge_dim=WIDTH) for size in (WIDTH + resources, WIDTH)
        )
        self.head = nn.Sequential(
            nn.Linear(2 * WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, len(LEVELS))
        )

    def forward(
        self, graphs: list[dict], resources: list[torch.Tensor], api: torch.Tensor
    ) -> torch.Tensor:
        sizes = torch.tensor([len(graph["nodes"]) for graph in graphs])
        starts = sizes.cumsum(0) - sizes
        edges = torch.cat(
            [
                g["edges"] + torch.tensor([s, s, 0])
                for g, s in zip(graphs, starts.tolist(), strict=True)
            ]
        )
        x = torch.cat(
            [self.service(torch.cat([g["nodes"] for g in graphs])), torch.cat(resources)], 1
        )
        for layer in self.layers:
            x = layer(x, edges[:, :2].T, self.interface(edges[:, 2])).relu()
        share = torch.cat([graph["share"] for graph in graphs])
        pooled = scatter(x * share[:, None], torch.repeat_interleave(sizes), dim_size=len(graphs))
        return self.head(torch.cat([pooled, self.api(api)], 1))


class PERTGNN:
    def __init__(self, epochs: int = EPOCHS) -> None:
        self.epochs = epochs

    def groups(self, traces: fp.Traces) -> list[tuple]:
        """Return (API, its nodes' resources, rows) for each known API and interval, by time."""
        metrics, api = traces.metrics, self.apis.get_indexer(traces.frame["api"])
        keys = pd.DataFrame({"time": metrics.intervals(traces.start, "containing"), "api": api})
        measured, groups = metrics.services.get_indexer(self.services), []
        for (time, i), rows in sorted(keys.groupby(["time", "api"]).indices.items()):
            if i >= 0:
                services, node = np.unique(self.graphs[i]["nodes"], return_inverse=True)
                summaries = ("max", "min", "mean", "median")
                values = metrics.at(
                    measured[services],
                    np.full(len(services), time),
                    ["cpu", "memory"],
                    "containing",
                    summaries,
                )
                values = np.column_stack([np.nan_to_num(values), np.isnan(values).all(axis=1)])
                groups.append((i, torch.tensor(values[node], dtype=torch.float32), rows))
        return groups

    def run(self, batch: list[tuple]) -> torch.Tensor:
        """Return a row of quantiles for each request of some groups."""
        apis, resources, rows = zip(*batch, strict=True)
        api = torch.tensor(apis)
        output = self.network([self.graphs[i] for i in apis], list(resources), api)
        return (self.start[api] * output.clamp(max=8).exp()).repeat_interleave(
            torch.tensor(list(map(len, rows))), 0
        )

    def loss(self, batch: list[tuple], latency: np.ndarray) -> torch.Tensor:
        error = torch.tensor(np.concatenate([latency[rows] for *_, rows in batch]))[
            :, None
        ] - self.run(batch)
        levels = torch.tensor(LEVELS)
        return torch.maximum(levels * error, (levels - 1) * error).sum()

    def fit(self, train: fp.Traces) -> None:
        torch.manual_seed(0)
        rng, interfaces = np.random.default_rng(0), {}
        by_api = train.frame.groupby("api", observed=True).indices
        self.apis, self.services = pd.Index(by_api), pd.Index(train.tasks.kinds["service"].unique())
        self.graphs = [
            union_of_patterns(
                Counter(
                    cleaned_calls(train, row) for row in rng.permutation(rows)[:PATTERN_TRACES]
                ),
                self.services,
                interfaces,
            )
            for rows in by_api.values()
        ]
        starts = per_api_baseline(train.frame, pd.Series([*self.apis, ""]), LEVELS)[:, 1:]
        self.start = torch.tensor(np.maximum(starts, 0.1), dtype=torch.float32)
        self.network = Network(len(self.services), len(interfaces) + 2, len(self.apis), 9)
        optimiser = torch.optim.Adam(self.network.parameters(), RATE)
        groups = self.groups(train)
        cut, best, kept, waited = int(0.88 * len(groups)), np.inf, None, 0
        for _ in range(self.epochs):
            for batch in batches([groups[i] for i in rng.permutation(cut)]):
                optimiser.zero_grad()
                (self.loss(batch, train.latency) / BATCH).backward()
                optimiser.step()
            with torch.no_grad():
                loss = sum(
                    float(self.loss(batch, train.latency)) for batch in batches(groups[cut:])
                )
            waited += 1
            if loss < best:
                best, kept, waited = loss, copy.deepcopy(self.network.state_dict()), 0
            if waited >= PATIENCE:
                break
        self.network.load_state_dict(kept)

    @torch.no_grad()
    def predict(self, test: fp.Traces) -> np.ndarray:
        result = np.tile(self.start[-1].numpy(), (len(test), 1))
        for batch in batches(self.groups(test)):
            result[np.concatenate([rows for *_, rows in batch])] = self.run(batch)
        return result[:, [0, 0, 1]].astype(float)


def batches(groups: list[tuple]) -> list[list[tuple]]:
    number = np.cumsum([len(rows) for *_, rows in groups]) // BATCH
    return [
        [groups[i] for i in part] for part in pd.Series(number).groupby(number).indices.values()
    ]
