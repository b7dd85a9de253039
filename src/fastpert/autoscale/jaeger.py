"""Span tables from Jaeger's search."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pandas as pd

from fastpert._arrays import NS_PER_SECOND
from fastpert._progress import progress_bar
from fastpert.autoscale.http import Client, Reply, time_range
from fastpert.errors import InputError, ServerError, check_choice, check_range, warn
from fastpert.readers.jaeger import read_jaeger
from fastpert.readers.otlp import read_otlp
from fastpert.tables.frames import join_frames
from fastpert.tables.notes import add_note, notes_of

_FINEST_WINDOW = 1_000_000  # Nanoseconds; Elasticsearch searches by the millisecond.
_SLICE = 61 * NS_PER_SECOND  # Not a minute, so that samples don't keep step with scheduled jobs.


class Jaeger(Client):
    """A client of Jaeger's query service. For the arguments, see `Client`."""

    def services(self) -> list[str]:
        """Return the names of the traced services."""
        for path, key in (("/api/v3/services", "services"), ("/api/services", "data")):
            reply = self._request("GET", path)
            if reply.status == 200 and reply.body.lstrip().startswith(b"{"):
                return sorted(msgspec.json.decode(reply.body).get(key) or ())
        raise self._unexpected(reply)

    def spans(
        self,
        start: Any,
        end: Any = None,
        services: str | Sequence[str] | None = None,
        *,
        share: float = 1.0,
        page: int = 500,
        api: str = "auto",
        api_tags: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Return the span table of the traces in a window.

        A full page holds only the newest traces, so its window is split until none is full.

        Args:
            start: The first time.
            end: The last. Default: now.
            services: Those to search by; naming where requests enter is fastest. Default: all.
            share: Fetch only this share of each minute, for a busy system.
            page: Traces to ask for at once.
            api: "v3", the older search "v1", or "auto", which tries them in that order.
            api_tags: As for `read_jaeger`.
        """
        check_choice("api", api, ("auto", "v3", "v1"))
        check_range("share", share, 1e-6, 1)
        check_range("page", page, 2, whole=True)
        first, last = time_range(start, end)
        names = (
            self.services()
            if services is None
            else [services]
            if isinstance(services, str)
            else services
        )
        slices = (
            [(a, min(a + int(share * _SLICE), last)) for a in range(first, last, _SLICE)]
            if share < 1
            else [(first, last)]
        )
        waiting = [(name, *window) for name in names for window in slices][::-1]
        frames, seen, cut_short = [read_jaeger([])], set[str](), []
        with progress_bar(None, "Fetching traces", self.progress) as bar:
            while waiting:
                name, begin, stop = waiting.pop()
                spans, api = self._search(api, name, begin, stop, page, api_tags)
                ids = set(spans["trace_id"].unique())
                if len(ids) >= page and stop - begin > _FINEST_WINDOW:
                    waiting += [
                        (name, (begin + stop) // 2, stop),
                        (name, begin, (begin + stop) // 2),
                    ]
                    continue
                cut_short += [f"{name} at {pd.Timestamp(begin, tz='UTC')}"] * (len(ids) >= page)
                frames.append(spans[spans["trace_id"].isin(ids - seen)])
                bar.update(len(ids - seen))
                seen |= ids
        table = join_frames(frames).reset_index(drop=True)
        add_note(
            table,
            "repaired",
            "search that was cut short, with a full page in one millisecond",
            cut_short,
        )
        if cut_short:
            warn(
                f"Over {page} traces start at once, for {cut_short[0]}, so some are missing. "
                "Raise page=."
            )
        return table

    def _search(
        self, api: str, service: str, begin: int, end: int, page: int, tags: Sequence[str]
    ) -> tuple[pd.DataFrame, str]:
        """Return one page, and the API that answered."""
        if api != "v1":
            times = [pd.Timestamp(t).isoformat() + "Z" for t in (begin, end)]
            query = {
                "service_name": service,
                "start_time_min": times[0],
                "start_time_max": times[1],
                "num_traces": page,
            }
            reply = self._request(
                "GET", "/api/v3/traces", params={f"query.{k}": v for k, v in query.items()}
            )
            is_json = reply.body.lstrip().startswith(b"{")
            if (reply.status == 404 and is_json and b'"error"' in reply.body) or (
                reply.status == 200 and not reply.body.strip()
            ):
                return read_jaeger([]), "v3"  # That is how it says "no match".
            if reply.status == 200 and is_json:
                return self._read(read_otlp, reply, tags), "v3"
            if api == "v3" or reply.status not in (200, 404, 405, 501):
                raise self._unexpected(reply)
        query = {"service": service, "start": begin // 1000, "end": end // 1000, "limit": page}
        reply = self._request("GET", "/api/traces", params=query)
        if reply.status not in (200, 404) or not reply.body.lstrip().startswith(b"{"):
            raise self._unexpected(reply)
        return (
            self._read(read_jaeger, reply, tags) if reply.status == 200 else read_jaeger([])
        ), "v1"

    def _read(self, reader: Any, reply: Reply, tags: Sequence[str]) -> pd.DataFrame:
        try:
            spans = reader(reply.body, api_tags=tags)
        except InputError as error:
            raise ServerError(f"{self.url}: {error}") from None
        for note in notes_of(spans):  # Errors can come with HTTP 200 and part of the data.
            raise ServerError(f"{self.url} answered only in part: {note['examples'][0]}")
        return spans

    def _unexpected(self, reply: Reply) -> ServerError:
        return ServerError(
            f"{self.url} doesn't answer as Jaeger does (HTTP {reply.status}: {reply.excerpt})."
        )
