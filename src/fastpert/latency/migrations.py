"""Bringing the saved state of earlier format versions up to date."""

import numpy as np

from fastpert.archive import Archive


def migrate(archive: Archive) -> None:
    """Add to an opened file what its version lacks, so that it answers as it did."""
    if archive.version < 2:  # No stalls were set apart.
        traffic = archive.state["traffic"]
        for name, like in {"stalled": traffic["met"], "floor": archive.state["usual"]}.items():
            archive.arrays[name], traffic[name] = np.zeros_like(archive.arrays[like]), name
