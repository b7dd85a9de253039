"""Bringing the saved state of earlier format versions up to date."""

from fastpert.archive import Archive


def migrate(archive: Archive) -> None:
    """Add to an opened file what its version lacks."""
    if archive.version < 2:
        asked, fitted = archive.params["model"], archive.state["settings"]["model"]
        archive.state["stands_in"] = fitted != asked
