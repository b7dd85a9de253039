"""A file's rows packed by the hash of their trace, for Dask to shuffle, and unpacked again.

Dask moves one compressed parcel per file and partition far faster than it moves rows of text.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fastpert._arrays import Ints, scramble, split_by
from fastpert.readers.alibaba import CallRows, link_calls, read_alibaba, read_call_rows
from fastpert.tables.frames import join_frames
from fastpert.tables.notes import add_notes, notes_of
from fastpert.tables.sheets import CODED_TEXT
from fastpert.tables.sources import read_files
from fastpert.tables.spans import hash_ids

Reader = Callable[..., pd.DataFrame]


def partition_of(ids: pa.ChunkedArray, partitions: int, share: float) -> Ints:
    """Return each row's partition, or -1 if its trace is not in the sampled `share`."""
    lot = scramble(hash_ids(ids))
    sampled = (lot >> np.uint64(11)) < share * 2.0**53
    return np.where(sampled, (lot % np.uint64(partitions)).astype(np.int32), -1)


def pack(paths: list[str], reader: Reader, partitions: int, share: float) -> pd.DataFrame:
    """Read some files into rows of `partition` and `parcel`. The reader's notes go to the first."""
    parcels = []
    for table, key, notes in _tables(paths, reader):
        table = _without_long_dictionaries(table.combine_chunks(), len(table) // partitions)
        places = split_by(partition_of(table[key], partitions, share), partitions)
        for partition, rows in enumerate(places):
            parcel = (_compressed(table.take(rows)), None if partition else notes)
            parcels.append((partition, pickle.dumps(parcel)))
    frame = pd.DataFrame(parcels, columns=["partition", "parcel"])
    return frame.astype({"partition": np.int64, "parcel": object})


def _tables(paths: list[str], reader: Reader) -> Iterator[tuple[pa.Table, str, Any]]:
    """Yield tables of rows, each with the name of its trace ids and its reader's notes."""
    if reader is read_alibaba:  # Its rows can be related only once their trace is together.
        for rows in map(read_call_rows, read_files(paths, (".csv",), progress=False)):
            yield rows.table, "traceid", rows[1:]
    else:
        spans = reader(paths)
        yield pa.Table.from_pandas(spans, preserve_index=False), "trace_id", notes_of(spans)


def unpack(parcels: pd.DataFrame, reader: Reader) -> pd.DataFrame:
    """Return the span table of one partition."""
    opened = [
        (pa.ipc.open_stream(data).read_all(), notes)
        for data, notes in map(pickle.loads, parcels["parcel"])
    ]
    if reader is read_alibaba:
        return link_calls(CallRows(_coded(table), *(notes or ([], []))) for table, notes in opened)
    spans = join_frames([table.to_pandas() for table, _ in opened])
    spans.attrs = {}
    add_notes(spans, [note for _, notes in opened for note in notes or ()])
    return spans


def _without_long_dictionaries(table: pa.Table, rows: int) -> pa.Table:
    """Spell out columns whose dictionary would outweigh a parcel's rows."""
    for i, column in enumerate(table.columns):
        if (
            pa.types.is_dictionary(column.type)
            and column.num_chunks
            and len(column.chunk(0).dictionary) > rows
        ):
            table = table.set_column(i, table.column_names[i], column.cast(column.type.value_type))
    return table


def _coded(table: pa.Table) -> pa.Table:
    return table.cast(
        pa.schema(
            f.with_type(CODED_TEXT) if pa.types.is_string(f.type) else f for f in table.schema
        )
    )


def _compressed(table: pa.Table) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    ) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()
