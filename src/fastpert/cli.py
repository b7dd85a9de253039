"""The `fastpert` command."""

import argparse
import logging
import signal
import sys
import threading
from collections.abc import Sequence

from fastpert import __version__
from fastpert.errors import InputError

_COMMANDS = {
    "train": "query Prometheus and Jaeger, fit the models and save them",
    "serve": "publish forecasts and desired replicas for Prometheus to scrape",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="fastpert")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("config", metavar="CONFIG.toml")
        command.add_argument("--quiet", action="store_true", help="show only warnings and errors")
    parsed = parser.parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fastpert").setLevel(logging.WARNING if parsed.quiet else logging.INFO)
    logging.captureWarnings(True)
    try:
        (_train if parsed.command == "train" else _serve)(parsed.config, parsed.quiet)
    except (InputError, OSError, ImportError) as error:
        print(f"fastpert: {error}", file=sys.stderr)  # noqa: T201
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _train(path: str, quiet: bool) -> None:
    from fastpert.autoscale.config import read_config
    from fastpert.autoscale.training import train

    config = read_config(path)
    report = train(config, progress=not quiet)
    logging.getLogger("fastpert").info(
        "Saved %s and %s.\n%s", config.latency_model, config.forecast_model, report
    )


def _serve(path: str, quiet: bool) -> None:
    from fastpert.autoscale.controller import Controller

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    with Controller(path) as controller:
        logging.getLogger("fastpert").info(
            "Serving on http://%s:%d/metrics", controller.config.serve.host, controller.port
        )
        stop.wait()
