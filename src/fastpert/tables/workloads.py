"""From the names of pods and workloads to the names of services."""

import re
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

ServiceNames: TypeAlias = Mapping[str, str] | Callable[[str], str] | None

# Kubernetes draws these suffixes from an alphabet without vowels, so words rarely match.
_POD_SUFFIX = re.compile(r"(-[b-df-hj-np-tv-xz2-9]{5,10})?-[b-df-hj-np-tv-xz2-9]{5}$|-\d+$")


def workload_name(pod: str) -> str:
    """Return the Kubernetes workload that a pod belongs to.

    >>> workload_name("frontend-579b9bff58-t2dbm"), workload_name("mysql-0")
    ('frontend', 'mysql')
    """
    return _POD_SUFFIX.sub("", pod) or pod


def renamer(names: ServiceNames) -> Callable[[str], str]:
    """Return a function that applies a user's mapping, whose keys may hold `*`."""
    if callable(names):
        return names
    mapping = dict({} if names is None else names)
    patterns = [key for key in mapping if "*" in key]

    def rename(name: str) -> str:
        key = name if name in mapping else next((p for p in patterns if fnmatchcase(name, p)), "")
        return mapping.get(key, name)

    return rename
