"""Which of a user's columns is which of ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fastpert.errors import InputError, listed
from fastpert.tables.sheets import Sheet, plain
from fastpert.tables.times import split_unit, unit_named


@dataclass(frozen=True)
class Columns:
    """The names that a table's columns go by, best first, and what the user said about them."""

    aliases: Mapping[str, Sequence[str]]
    chosen: Mapping[str, str]
    units: Mapping[str, str]

    @property
    def expected(self) -> list[str]:
        """Every name that may stand in the header."""
        known = [name for ours, names in self.aliases.items() for name in (ours, *names)]
        return [*known, *self.chosen, *self.chosen.values()]

    def match(self, sheet: Sheet) -> dict[str, str]:
        """Return the file's name for each of our columns that it has."""
        header = sheet.table.column_names
        found = dict(self._choice(sheet, *pair) for pair in self.chosen.items())
        for ours, names in self.aliases.items():
            free = [name for name in header if name not in found.values()]
            candidates = (_find(name, free) for name in (ours, *names))
            if ours not in found and (theirs := next(filter(None, candidates), None)):
                found[ours] = theirs
        return found

    def _choice(self, sheet: Sheet, left: str, right: str) -> tuple[str, str]:
        """Read a pair as {theirs: ours}, as `DataFrame.rename` does, or the other way round."""
        header = sheet.table.column_names
        pairs = sorted([(right, left), (left, right)], key=lambda pair: pair[0] not in self.aliases)
        for ours, theirs in pairs:
            if name := _find(theirs, header):
                return ours, name
            if ours in self.aliases and theirs not in self.aliases:
                break
        raise InputError(
            f"{sheet.name} has no column {pairs[0][1]!r}; its header has {listed(header, 30)}. "
            "Correct columns=."
        )

    def require(self, sheet: Sheet, found: Mapping[str, str], *choices: Sequence[str]) -> None:
        """Refuse a file that has none of the columns of some choice."""
        if missing := [names[0] for names in choices if not any(name in found for name in names)]:
            header = sheet.table.column_names
            if {"rpcid", "msname"}.intersection(map(plain, header)):
                remedy = "It is Alibaba's: use read_alibaba or read_alibaba_metrics."
            else:
                remedy = f"Name it with columns={{'your column': {missing[0]!r}}}."
            raise InputError(
                f"{sheet.name} has no column for {listed(missing)}; its header has "
                f"{listed(header, 30)}. {remedy}"
            )

    def unit(self, ours: str, theirs: str) -> str | None:
        """Return the unit that the user gave for a column, under either of its names."""
        said = {plain(name): unit for name, unit in self.units.items()}
        return said.get(plain(theirs), said.get(plain(ours)))

    def time_unit(self, ours: str, theirs: str) -> str | None:
        """Return the time unit that the user gave for a column."""
        unit = self.unit(ours, theirs)
        if unit is not None and unit_named(unit) is None:
            raise InputError(
                f"units= gives {unit!r} for {theirs!r}. Use ns, us, ms, s, min or days."
            )
        return unit and unit_named(unit)


def _find(name: str, header: Sequence[str]) -> str | None:
    """Find a column by its name, then regardless of case and spacing, then of a time unit."""
    for same in (str, plain, lambda text: plain(split_unit(text)[0])):
        for candidate in header:
            if same(candidate) in (name, plain(name)):
                return candidate
    return None
