"""Three small HTTP services, traced with OpenTelemetry, whose worker counts can be changed.

A worker stands for a replica: it has its own queue, and requests pick one at random.
"""

import random
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry import propagate, trace
from opentelemetry.exporter.zipkin.json import ZipkinExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry, Counter, Gauge

WORK_SECONDS = {"web": 0.015, "cart": 0.04, "stock": 0.03}
CALLS = {"web": ("cart", "stock")}
REGISTRY = CollectorRegistry()
BUSY = Counter(
    "shop_busy_seconds", "Time that workers spent working.", ["service"], registry=REGISTRY
)
REQUESTS = Counter("shop_requests", "Requests received.", ["service"], registry=REGISTRY)
WORKERS = Gauge("shop_workers", "Workers taking requests.", ["service"], registry=REGISTRY)


class Service(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, name: str, shop: dict[str, "Service"], zipkin: str) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.shop, self.url = name, shop, f"http://127.0.0.1:{self.server_port}/{name}"
        self.provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self.provider.add_span_processor(
            BatchSpanProcessor(ZipkinExporter(endpoint=zipkin), schedule_delay_millis=500)
        )
        self.tracer = self.provider.get_tracer("shop")
        self.lock, self.free_at = threading.Lock(), []
        self.scale(2)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def scale(self, workers: int) -> None:
        with self.lock:
            self.free_at = (self.free_at + [0.0] * workers)[:workers]
        WORKERS.labels(self.name).set(workers)

    def work(self) -> None:
        seconds = random.gammavariate(4, WORK_SECONDS[self.name] / 4)
        with self.lock:
            worker = random.randrange(len(self.free_at))
            done = self.free_at[worker] = max(self.free_at[worker], time.monotonic()) + seconds
        REQUESTS.labels(self.name).inc()
        BUSY.labels(self.name).inc(seconds)
        time.sleep(max(0, done - time.monotonic()))

    def stop(self) -> None:
        self.shutdown()
        self.provider.shutdown()


class Handler(BaseHTTPRequestHandler):
    server: Service

    def do_GET(self) -> None:
        service, context = self.server, propagate.extract(self.headers)
        with service.tracer.start_as_current_span(
            f"GET {self.path}", context, trace.SpanKind.SERVER
        ):
            service.work()
            for name in CALLS.get(service.name, ()):
                headers: dict[str, str] = {}
                propagate.inject(headers)
                urllib.request.urlopen(
                    urllib.request.Request(service.shop[name].url, headers=headers)
                ).close()
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def open_shop(zipkin: str) -> dict[str, Service]:
    shop: dict[str, Service] = {}
    shop.update({name: Service(name, shop, zipkin) for name in WORK_SECONDS})
    return shop
