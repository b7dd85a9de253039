"""What every display shares."""

from collections.abc import Sequence
from typing import Any, Self

from fastpert._extras import require
from fastpert.errors import InputError, listed

MAIN, SECOND, ALERT, MUTED = "#1f6fb2", "#e08a1e", "#c0392b", "#8a8f98"


class Display:
    """A plot and the data behind it.

    Attributes:
        ax_: The axes drawn on.
        figure_: Their figure.
    """

    def plot(self, ax: Any = None) -> Self:
        """Draw on `ax`, or on a new figure."""
        if ax is None:
            pyplot = require("matplotlib.pyplot", "plot")
            ax = pyplot.subplots(
                figsize=(9, max(4.2, 1.4 + 0.24 * self._rows())), layout="constrained"
            )[1]
        self.ax_, self.figure_ = ax, ax.figure
        ax.spines[["top", "right"]].set_visible(False)
        self._draw(ax)
        return self

    def _rows(self) -> int:
        """Return how many labelled rows the figure needs room for."""
        return 0

    def _draw(self, ax: Any) -> None:
        raise NotImplementedError


def label(name: object, most: int = 42) -> str:
    """Return a user's name as plain text, shortened in the middle, since ends tell names apart."""
    text = " ".join(str(name).split())
    if len(text) > most:
        text = f"{text[: most // 2]}\u2026{text[-(most // 2) :]}"
    return text.replace("$", r"\$")


def label_rows(ax: Any, names: Sequence[object]) -> None:
    """Label horizontal rows from the top down."""
    ax.set_yticks(range(len(names)), [label(name) for name in names], fontsize=9)
    ax.set_ylim(len(names) - 0.4, -0.6)


def legend_below(ax: Any, columns: int = 4) -> None:
    """Put the legend under the axis label, whatever the axes' height."""
    transforms = require("matplotlib.transforms", "plot")
    below = transforms.offset_copy(ax.transAxes, ax.figure.figure, y=-34, units="points")
    ax.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=below,
        ncols=columns,
        frameon=False,
        fontsize=9,
    )


def time_axis(ax: Any) -> None:
    """Show dates without repeating what doesn't change."""
    dates = require("matplotlib.dates", "plot")
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set_xlabel("time (UTC)")


def chosen(what: str, name: Any, ranked: Sequence[Any]) -> Any:
    """Return the name asked for, or else the first of those there are."""
    if not len(ranked) or (name is not None and name not in ranked):
        raise InputError(
            f"There is no {what} {name!r} to plot. The choices are {listed(ranked, 20)}."
        )
    return ranked[0] if name is None else name
