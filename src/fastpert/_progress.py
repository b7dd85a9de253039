"""Progress on stderr, for work that turns out to be long."""

from collections.abc import Iterable
from typing import Any

QUIET_SECONDS = 3


def progress_bar(
    items: Iterable[Any] | None, label: str, show: bool, total: int | None = None
) -> Any:
    """Return a tqdm bar that appears only after a few seconds, and only if `show`."""
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, disable=not show, delay=QUIET_SECONDS, leave=False)
