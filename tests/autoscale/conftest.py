import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest


@pytest.fixture(scope="session")
def binaries():
    missing = [
        name for name in ("prometheus", "promtool", "jaeger-all-in-one") if not shutil.which(name)
    ]
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"not on PATH: {', '.join(missing)}")


@pytest.fixture(scope="session")
def preload(binaries):
    """Writes {series: {seconds: value}} into a folder's Prometheus database."""

    def preload(folder, series):
        lines = [
            f"{name} {value} {time}"
            for name in sorted(series)
            for time, value in series[name].items()
        ]
        (folder / "history").write_text("\n".join([*lines, "# EOF\n"]))
        command = [
            "promtool",
            "tsdb",
            "create-blocks-from",
            "openmetrics",
            folder / "history",
            folder / "tsdb",
        ]
        subprocess.run(command, check=True, capture_output=True)

    return preload


@pytest.fixture
def mock_server():
    """Serves `answer(path, parameters, headers) -> (status, body)` on loopback."""

    @contextmanager
    def serve(answer, tls=None):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                form = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
                url = urlsplit(self.path)
                status, body = answer(url.path, dict(parse_qsl(url.query or form)), self.headers)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}"
            server.shutdown()

    return serve
