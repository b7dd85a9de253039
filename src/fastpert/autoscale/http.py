"""What the clients share: authentication, TLS, timeouts and bounded retries."""

import os
import ssl
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import pandas as pd

from fastpert._extras import require
from fastpert.errors import InputError, ServerError

MAX_REPLY_BYTES = 2**30
_PASSING = (429, 502, 503, 504)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


class Reply(NamedTuple):
    """A server's answer."""

    status: int
    body: bytes

    @property
    def excerpt(self) -> str:
        """The start of the body, for a message."""
        return " ".join(self.body[:300].decode(errors="replace").split())


class Client:
    """A connection to one server. Use it in a `with` block, or call `close`.

    Args:
        url: The server's address, with any path prefix.
        token: A bearer token.
        auth: A user name and password.
        tenant: Sent as `X-Scope-OrgID`, as Mimir, Cortex and Tempo take it.
        headers: Further headers.
        verify: Whether to check the server's certificate, or the file of the authority to trust.
        timeout: Seconds to wait for each reply.
        retries: How often to try again after a failure that may pass.
        progress: Show progress on stderr when fetching takes long.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        auth: tuple[str, str] | None = None,
        tenant: str | None = None,
        headers: Mapping[str, str] | None = None,
        verify: bool | str | os.PathLike[str] = True,
        timeout: float = 30.0,
        retries: int = 3,
        progress: bool = True,
    ) -> None:
        self._httpx = httpx = require("httpx", "live")
        address = httpx.URL(url)
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError("A server's url must start with http:// or https://.")
        auth = auth or ((address.username, address.password) if address.username else None)
        self.url = str(address.copy_with(userinfo=b"", query=None)).rstrip("/")
        sent = {
            "Authorization": token and f"Bearer {token.strip()}",
            "X-Scope-OrgID": tenant,
            **(headers or {}),
        }
        if bad := [
            name
            for name, value in sent.items()
            if value and not (value.isascii() and value.isprintable())
        ]:
            raise InputError(f"The {bad[0]} header must be one line of ASCII.")
        self.timeout, self.retries, self.progress = timeout, retries, progress
        self._client = httpx.Client(
            base_url=self.url,
            auth=auth,
            headers={name: value for name, value in sent.items() if value},
            verify=verify
            if isinstance(verify, bool)
            else ssl.create_default_context(cafile=verify),
            timeout=timeout,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._client.close()

    def _request(self, method: str, path: str, **options: Any) -> Reply:
        for attempt in range(self.retries + 1):
            time.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE) if attempt else 0)
            try:
                reply = self._once(method, path, options)
            except self._httpx.RequestError as error:
                problem = f"{type(error).__name__}: {error}"
                if "CERTIFICATE_VERIFY_FAILED" in problem:
                    raise ServerError(
                        f"{self.url} has a certificate that isn't trusted. Give its authority's "
                        "file as verify=."
                    ) from None
                continue
            if reply.status in (401, 403):
                raise ServerError(
                    f"{self.url} refuses the credentials (HTTP {reply.status}). Check the token, "
                    "user and tenant."
                )
            if reply.status not in _PASSING:
                return reply
            problem = f"HTTP {reply.status}: {reply.excerpt}"
        raise ServerError(f"{self.url}{path} failed {self.retries + 1} times ({problem}).")

    def _once(self, method: str, path: str, options: Mapping[str, Any]) -> Reply:
        deadline, body = time.monotonic() + self.timeout, bytearray()
        with self._client.stream(method, path, **options) as response:
            for block in response.iter_bytes():
                body += block
                if len(body) > MAX_REPLY_BYTES:
                    raise ServerError(
                        f"{self.url}{path} sent over the limit of 1 GiB. Ask for less at once."
                    )
                if time.monotonic() > deadline:
                    raise self._httpx.ReadTimeout("the reply is too slow")
        return Reply(response.status_code, bytes(body))


def time_range(start: Any, end: Any) -> tuple[int, int]:
    """Return two times as epoch nanoseconds; without a zone they are UTC, and `end` may be None."""
    if isinstance(start, int | float) or isinstance(end, int | float):
        raise InputError("Give times as dates, such as pd.Timestamp(seconds, unit='s').")
    first, last = (
        pd.Timestamp(start).value,
        time.time_ns() if end is None else pd.Timestamp(end).value,
    )
    if first > last:
        raise InputError(f"start={start} is after end={end}.")
    return first, last
