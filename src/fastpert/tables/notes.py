"""What a reader left out or repaired, carried in `DataFrame.attrs` to the traces' report."""

from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd

from fastpert.errors import listed, warn

EXAMPLES = 3
_KEY = "fastpert"


def add_note(
    frame: pd.DataFrame, action: Literal["left out", "repaired"], reason: str, ids: Sequence[Any]
) -> None:
    """Count rows that a reader acted on; `ids` has one trace id, or other place, for each."""
    if not len(ids):
        return
    distinct = sorted(map(str, pd.Series(ids).unique().tolist()))
    note = {"action": action, "reason": reason, "spans": len(ids), "traces": len(distinct)}
    add_notes(frame, [note | {"examples": distinct[:EXAMPLES]}])
    if action == "left out":
        warn(f"{len(ids):,} left out: {reason}. See {listed(distinct, EXAMPLES)}.")


def add_notes(frame: pd.DataFrame, notes: list[dict[str, Any]]) -> None:
    """Attach notes that are already made."""
    frame.attrs.setdefault(_KEY, []).extend(notes)


def notes_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a table's notes."""
    return list(frame.attrs.get(_KEY, []))
