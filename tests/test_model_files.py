import json
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from support import ROOT

import fastpert as fp


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "latency.fastpert")
    return tmp_path / "latency.fastpert"


@pytest.mark.parametrize("make", [fp.FastPERTRegressor, fp.FastPERTRegressor.from_paper])
def test_a_saved_or_pickled_model_answers_the_same(make, traces, usual, tmp_path):
    model = make(n_estimators=10).fit(traces[:3000])
    model.save(tmp_path / "m")
    for other in (fp.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert other.get_params() == model.get_params()
        np.testing.assert_array_equal(
            other.predict(traces, own_graph=True), model.predict(traces, own_graph=True)
        )
        pd.testing.assert_frame_equal(other.what_if(usual), model.what_if(usual))
        assert len(other.refresh(traces[3000:4000]).apis_) == 3


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "paper"), *((version, "default") for version in range(1, 6))],
)
def test_released_files_still_open(version, name):
    expected = json.loads((ROOT / f"tests/files/v{version}-answers.json").read_text())[name]
    answer = fp.load(ROOT / f"tests/files/v{version}-{name}.fastpert").what_if(
        {"db": 0.5, "web": 0.3}
    )
    assert answer[["mean_ms", "p95_ms"]].iloc[0].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        (1, [145.894, 173.208]),
        (2, [90.690, 503.175]),
        (3, [323.398, 1168.662]),
        (4, [127.056, 770.100]),
        (5, [54.1245, 118.843]),
    ],
)
def test_released_files_extrapolate_as_they_did(version, expected):
    model = fp.load(ROOT / f"tests/files/v{version}-default.fastpert")
    answer = model.what_if({"db": 0.95, "web": 0.3})
    assert answer[["mean_ms", "p95_ms"]].iloc[0].tolist() == pytest.approx(expected, rel=1e-4)


def test_a_pickle_that_lacks_later_fields_still_answers():
    model = fp.load(ROOT / "tests/files/v1-default.fastpert")
    expected = model.what_if({"db": 0.9})
    del vars(model.fitted_.curves)["knee"]
    for name in ("stalled", "floor", "shortfall", "bursts", "recorded"):
        del vars(model.fitted_.traffic)[name]
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).what_if({"db": 0.9}), expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b"",
        lambda b: b[:-90_000] + bytes(255 - x for x in b[-90_000:-89_991]) + b[-89_991:],
        lambda b: pickle.dumps(1),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(fp.InputError, match=r"latency\.fastpert is cut off, damaged"):
        fp.load(path)


def test_a_newer_file_is_refused_by_name(path):
    rewritten(
        path,
        lambda m: m.update(
            {"fastpert.json": json.dumps(json.loads(m["fastpert.json"]) | {"format": 99})}
        ),
    )
    with pytest.raises(fp.InputError, match=r"latency\.fastpert has format version 99.*Upgrade"):
        fp.load(path)


def test_a_pickled_array_is_not_loaded(path, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    rewritten(path, lambda m: m.update({"0.npy": (tmp_path / "objects.npy").read_bytes()}))
    with pytest.raises(fp.InputError, match="allow_pickle"):
        fp.load(path)


def test_a_failed_save_leaves_the_old_file(model, path, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setattr(np, "save", lambda *_, **__: (_ for _ in ()).throw(OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
