"""Fit on your own traces, and print each API's latency now and its errors on later requests.

python examples/own_files.py jaeger traces/ --metrics usage.csv --column "CPU %=cpu"
"""

import argparse
import sys

import fastpert as fp

READERS = {
    "jaeger": fp.read_jaeger,
    "otlp": fp.read_otlp,
    "zipkin": fp.read_zipkin,
    "table": fp.read_span_table,
    "alibaba": fp.read_alibaba,
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("format", choices=READERS)
parser.add_argument("traces", nargs="+", help="files, folders or globs")
parser.add_argument("--metrics", nargs="+", help="CSV or Parquet files")
parser.add_argument(
    "--column", action="append", default=[], metavar="YOURS=OURS", help="renames a metric column"
)
parser.add_argument("--save", metavar="FILE", help="where to write the model")
arguments = parser.parse_args()

try:
    columns = dict(pair.rpartition("=")[::2] for pair in arguments.column)
    metrics = fp.read_metrics(arguments.metrics, columns) if arguments.metrics else None
    spans = READERS[arguments.format](arguments.traces)
    traces = fp.TracePERTGraph().build(spans, metrics)
    print(traces.report, end="\n\n")
    model = fp.FastPERTRegressor().fit(traces)
    print(model.what_if(metrics, quantiles=[0.5, 0.95]).round(1).to_string(), end="\n\n")
    if arguments.save:
        model.save(arguments.save)
    errors = fp.evaluate_rolling(model, traces)
    print(errors.filter(regex="requests|mae|p95").round(2).to_string())
except (fp.InputError, OSError) as error:
    sys.exit(str(error))
