"""Columns in the types that every reader returns, and the joining of files' tables."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import union_categoricals

from fastpert._arrays import Ints
from fastpert.tables.checks import recode


def categories(codes: Ints, names: Iterable[str | None]) -> pd.Categorical:
    """Return coded names as a categorical whose categories are sorted and all in use."""
    codes, distinct = recode(codes, list(names))
    return pd.Categorical.from_codes(codes, pd.Index(distinct, dtype=str), validate=False)


def coded(column: pa.ChunkedArray | pa.Array) -> tuple[Ints, pa.Array]:
    """Return a column as codes, -1 where missing, and its distinct values."""
    column = column if pa.types.is_dictionary(column.type) else column.dictionary_encode()
    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return array.indices.fill_null(-1).to_numpy(), array.dictionary


def names_of(column: Any, tidy: Callable[[str], str | None] = str.strip) -> pd.Categorical:
    """Return an Arrow column of names as a categorical."""
    codes, values = coded(column)
    return categories(codes, [name and tidy(name) for name in values.cast(pa.string()).to_pylist()])


def strings(column: pa.ChunkedArray | pa.Array) -> pd.api.extensions.ExtensionArray:
    """Return Arrow text as a pandas column, without making Python strings."""
    return pd.arrays.ArrowStringArray(column.cast(pa.large_string()))


def join_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Stack the tables of several files, keeping categorical columns so."""
    frames = [frame for frame in frames if len(frame)] or frames[:1]
    if len(frames) == 1:
        return frames[0]
    first = frames[0].select_dtypes("category").columns
    shared = [name for name in first if all(name in frame.columns for frame in frames)]
    joined = pd.concat([frame.drop(columns=shared) for frame in frames], ignore_index=True)
    for name in shared:
        joined[name] = union_categoricals([frame[name] for frame in frames], sort_categories=True)
    return joined[list(dict.fromkeys(np.concatenate([frame.columns for frame in frames])))]
