"""Paths, folders, globs and archives, turned into a stream of named files."""

import glob
import gzip
import io
import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, TypeAlias

import pyarrow as pa

from fastpert._progress import progress_bar
from fastpert.errors import InputError, listed

Source: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

MAX_FILE_BYTES = 8 * 2**30
# Indented JSON, the most compressible thing that tracers write, packs about 50 to 1.
MAX_PACKING_RATIO = 300
FREELY_UNPACKED_BYTES = 128 * 2**20
ARCHIVES = (".tar.gz", ".tgz", ".tar")
_PACKED = (".gz", *ARCHIVES)
_BLOCK_BYTES = 2**20


class File(NamedTuple):
    """The unpacked content of one file or archive member, and its name for messages."""

    name: str
    data: bytes | memoryview

    @property
    def head(self) -> bytes:
        """Enough of the start to tell the format and find a header."""
        return bytes(self.data[: 2**16])


def read_files(source: Source, suffixes: tuple[str, ...], progress: bool = True) -> Iterator[File]:
    """Yield every file of a source. In folders and archives, `suffixes` selects the files."""
    found = False
    entries = _entries(source)
    paths = list_paths(entries, suffixes)
    for path in progress_bar(paths, "Reading", progress):
        for file in _unpack(path, suffixes) if path.lower().endswith(_PACKED) else [_plain(path)]:
            found = True
            yield file
    if not found:
        raise InputError(
            f"Found no {' or '.join(suffixes)} file in {listed(paths or entries)}. "
            "Name the files themselves."
        )


def list_paths(source: Source, suffixes: tuple[str, ...]) -> list[str]:
    """Return the files that a source names, each once, in a fixed order."""
    paths: list[str] = []
    for entry in _entries(source):
        if not isinstance(entry, str | os.PathLike):
            raise InputError(f"Expected a path, folder or glob, not a {type(entry).__name__}.")
        path = Path(entry).expanduser()
        matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not matches:
            raise FileNotFoundError(f"No file or folder matches {str(entry)!r}.")
        for match in sorted(matches):
            paths += _folder(match, suffixes) if os.path.isdir(match) else [match]  # noqa: PTH112
    return list(dict.fromkeys(paths))


def _entries(source: Source) -> list[str | os.PathLike[str]]:
    if hasattr(source, "columns"):
        raise InputError("Readers take paths. A DataFrame needs no reader: use it as it is.")
    return [source] if isinstance(source, str | os.PathLike) else list(source)


def _folder(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    paths = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        paths += [parent + os.sep + name for name in names if _wanted(name, suffixes + ARCHIVES)]
    return sorted(paths)


def _wanted(name: str, suffixes: tuple[str, ...]) -> bool:
    name = name.lower()
    return not name.startswith(".") and (
        name.endswith(suffixes) or name.removesuffix(".gz").endswith(suffixes)
    )


def _plain(path: str) -> File:
    with io.FileIO(path) as file:
        size = os.fstat(file.fileno()).st_size
        _check_size(path, size)
        if size < _BLOCK_BYTES:
            small = file.read(size + 1)  # Fewer system calls than readall, which a pipe needs.
            return File(path, small if len(small) == size else small + file.readall())
        data = memoryview(pa.allocate_buffer(size))  # Several times as quick to fill as bytes.
        with io.BufferedReader(file) as whole:
            return File(path, data[: whole.readinto(data)])


def _unpack(path: str, suffixes: tuple[str, ...]) -> Iterator[File]:
    place = path
    with open(path, "rb", buffering=0) as packed:  # noqa: PTH123
        meter = _Meter(packed)
        try:
            if not path.lower().endswith(ARCHIVES):
                yield File(path, meter.read(path, packed))
                return
            # gzip's own reader notices a cut-off end; tarfile's would stop there in silence.
            stream = packed if path.lower().endswith(".tar") else gzip.GzipFile(fileobj=packed)
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    place = f"{path}/{member.name}"
                    _check_size(place, member.size)
                    content = archive.extractfile(member) if member.isfile() else None
                    if content and _wanted(PurePosixPath(member.name).name, suffixes):
                        yield File(place, meter.read(place, content))
                if not stream.read(1) and stream.tell() - archive.offset < tarfile.BLOCKSIZE:
                    raise EOFError("the end marker is missing")
            while stream.read(_BLOCK_BYTES):  # The checksum stands at the very end.
                meter.count(path, _BLOCK_BYTES)
        except (EOFError, zlib.error, gzip.BadGzipFile, tarfile.TarError) as error:
            raise InputError(
                f"{place}: the archive is cut off or damaged near byte {packed.tell():,} "
                f"({error}). Copy or download it again."
            ) from None


class _Meter:
    """Counts what one packed file has unpacked to, and stops a runaway early."""

    def __init__(self, packed: IO[bytes]) -> None:
        self.packed = packed
        self.unpacked = 0

    def read(self, name: str, content: IO[bytes]) -> bytes:
        stream = gzip.GzipFile(fileobj=content) if name.lower().endswith(".gz") else content
        whole, begin = io.BytesIO(), self.unpacked
        while block := stream.read(_BLOCK_BYTES):
            whole.write(block)
            self.count(name, len(block))
            _check_size(name, self.unpacked - begin)
        return whole.getvalue()

    def count(self, name: str, size: int) -> None:
        self.unpacked += size
        if self.unpacked > max(FREELY_UNPACKED_BYTES, MAX_PACKING_RATIO * self.packed.tell()):
            raise InputError(
                f"{name} unpacks to over {MAX_PACKING_RATIO} times its size, which is the limit. "
                "If you trust it, unpack it yourself and read the result."
            )


def _check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} is over the limit of {MAX_FILE_BYTES // 2**30} GiB for one unpacked file. "
            "Split it; readers join the parts."
        )
