"""A real Prometheus and a real Jaeger on loopback, for the live example and the tests."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_JAEGER_LISTENERS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
    "collector.zipkin.host-port",
)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


@contextmanager
def running(*command: str, ready: str | None = None) -> Iterator[subprocess.Popen]:
    """Run a program until the block ends; `ready` is a URL that answers once it has started."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(600 if ready else 0):
            with suppress(OSError), urllib.request.urlopen(ready, timeout=2):
                break
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
            time.sleep(0.1)
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def prometheus(folder: Path, port: int, scrape: Sequence[int] = ()) -> Iterator[str]:
    """Yield the URL of a Prometheus that scrapes some ports every second."""
    targets = [{"targets": [f"127.0.0.1:{target}" for target in scrape]}]
    jobs = [{"job_name": "local", "scrape_interval": "1s", "static_configs": targets}]
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": jobs}))
    options = (
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
    )
    url = f"http://127.0.0.1:{port}"
    with running(
        "prometheus", *options, f"--web.listen-address=127.0.0.1:{port}", ready=f"{url}/-/ready"
    ):
        yield url


@contextmanager
def jaeger() -> Iterator[tuple[str, str]]:
    """Yield the URLs of a Jaeger's query service and of its endpoint for Zipkin spans."""
    ports = free_ports(len(_JAEGER_LISTENERS))
    options = [
        f"--{name}=127.0.0.1:{port}" for name, port in zip(_JAEGER_LISTENERS, ports, strict=True)
    ]
    query, zipkin = (f"http://127.0.0.1:{port}" for port in ports[-2:])
    with running("jaeger-all-in-one", *options, ready=f"{query}/api/services"):
        yield query, f"{zipkin}/api/v2/spans"
