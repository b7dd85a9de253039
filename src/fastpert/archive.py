"""The model file: a ZIP of versioned JSON and plain arrays. It knows no estimator.

Nothing in it is pickled, so opening one runs no code.
"""

import json
import os
import typing
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import pandas as pd
from scipy import sparse

from fastpert import __version__
from fastpert.errors import InputError

T = TypeVar("T")

FORMAT_VERSION = 5
MAX_UNPACKED_BYTES = 4 * 2**30
_MANIFEST = "fastpert.json"
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
    TypeError,
    RecursionError,
)


class Archive(NamedTuple):
    """An opened model file."""

    path: Path
    estimator: str
    params: dict[str, Any]
    state: Any
    arrays: dict[str, np.ndarray]

    def restore(self, kind: type[T]) -> T:
        """Return the saved state as a dataclass, with every field's type checked."""
        try:
            return msgspec.convert(self.state, kind, dec_hook=self._decode)
        except (msgspec.ValidationError, *_DAMAGE) as error:
            raise _damaged(self.path, error) from None

    def _decode(self, kind: Any, saved: Any) -> Any:
        kind = typing.get_origin(kind) or kind
        if kind is pd.DataFrame:
            columns = {name: self._array(column) for name, column in saved["columns"].items()}
            index = pd.Index(index := self._array(saved["index"]), dtype=index.dtype)
            return pd.DataFrame(
                {k: pd.Series(v, index, v.dtype) for k, v in columns.items()}, index
            )
        if kind is sparse.csr_array:
            matrix = sparse.csr_array(
                tuple(map(self._array, saved["parts"])), tuple(saved["shape"])
            )
            matrix.check_format()
            return matrix
        return (
            pd.Index(self._array(saved), dtype=object) if kind is pd.Index else self._array(saved)
        )

    def _array(self, saved: str | list[Any]) -> np.ndarray:
        return self.arrays[saved] if isinstance(saved, str) else np.array(saved, object)


def write_archive(path: str | os.PathLike[str], estimator: str, params: Any, state: Any) -> None:
    """Save a dataclass of arrays. The file appears whole or not at all."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, pd.DataFrame):
            return {
                "index": value.index,
                "columns": {k: value[k].to_numpy() for k in value.columns},
            }
        if isinstance(value, sparse.csr_array):
            return {"shape": value.shape, "parts": (value.data, value.indices, value.indptr)}
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray | pd.Index):
            raise InputError(
                f"A {type(value).__name__} can't be saved. Use plain parameter values."
            )
        if (array := np.asarray(value)).dtype == object:
            return array.tolist()
        arrays[name := f"{len(arrays)}.npy"] = array
        return name

    params = {
        k: v.tolist() if isinstance(v, np.ndarray | pd.Index) else v for k, v in params.items()
    }
    manifest = {"format": FORMAT_VERSION, "written_by": __version__, "estimator": estimator}
    manifest |= msgspec.to_builtins({"params": params, "state": state}, enc_hook=encode)
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Can't save {path}: its folder doesn't exist.")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(
                    zipfile.ZipInfo(_MANIFEST), json.dumps(manifest), zipfile.ZIP_DEFLATED
                )
                for name, array in arrays.items():
                    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: str | os.PathLike[str]) -> Archive:
    """Open a model file, refusing one that is damaged or from a later release."""
    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over the limit of 4 GiB for a model file.")
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {manifest['format']}, from fastpert "
                    f"{manifest.get('written_by')}; this release reads up to version "
                    f"{FORMAT_VERSION}. Upgrade fastpert."
                )
            names = [name for name in archive.namelist() if name != _MANIFEST]
            arrays = {
                n: np.lib.format.read_array(archive.open(n), allow_pickle=False) for n in names
            }
        params = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["params"].items()}
        return Archive(path, manifest["estimator"], params, manifest["state"], arrays)
    except InputError:
        raise
    except (*_DAMAGE, NotImplementedError, RuntimeError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is cut off, damaged or not a fastpert model file ({error}). Copy or save it again."
    )
