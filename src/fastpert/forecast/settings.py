"""The settings of a forecast model, checked and with each model's defaults filled in."""

from dataclasses import dataclass
from typing import Any

from fastpert._estimator import seed_of
from fastpert.errors import InputError, check_choice, check_range

NEURAL = ("lstm", "transformer")
MODELS = ("auto", "boosting", "linear", "last", *NEURAL)
_COMMON = {"units": 32, "layers": 1, "learning_rate": 0.004, "epochs": 6, "batch_size": 256}
_DEFAULTS: dict[str, dict[str, float]] = {
    "auto": {"units": 48, "learning_rate": 0.07, "epochs": 200},
    "boosting": {"units": 48, "learning_rate": 0.07, "epochs": 200},
    "transformer": {"epochs": 4},
}


@dataclass(frozen=True)
class Settings:
    """`SLOForecaster`'s parameters that concern the model."""

    model: str
    units: int
    layers: int
    decoder_layers: int
    heads: int
    head_size: int | None
    filters: int
    bidirectional: bool
    dropout: float
    learning_rate: float
    decay: float | None
    epochs: int
    batch_size: int
    loss: str
    scaling: str
    trust: bool
    max_windows: int
    validation_fraction: float
    random_state: int


def resolve(params: dict[str, Any]) -> Settings:
    """Check an estimator's parameters."""
    check_choice("model", params["model"], MODELS)
    check_choice("loss", params["loss"], ("mse", "mae"))
    check_choice("scaling", params["scaling"], ("window", "minmax"))
    if params["model"] not in NEURAL and (params["scaling"], params["loss"]) != ("window", "mse"):
        raise InputError("scaling= and loss= are for the 'lstm' and 'transformer' models only.")
    defaults = _COMMON | _DEFAULTS.get(params["model"], {})
    values: dict[str, Any] = params | {
        name: value for name, value in defaults.items() if params[name] is None
    }
    counts = (
        "units",
        "layers",
        "decoder_layers",
        "heads",
        "epochs",
        "batch_size",
        "max_windows",
        "lookback",
        "horizon",
    )
    for name in counts:
        check_range(name, values[name], 1, whole=True)
    check_range("learning_rate", values["learning_rate"], 1e-9)
    check_range("dropout", values["dropout"], 0, 0.9)
    check_range("validation_fraction", values["validation_fraction"], 0.01, 0.9)
    if (
        values["model"] == "transformer"
        and not values["head_size"]
        and values["units"] % values["heads"]
    ):
        raise InputError("units must be a multiple of heads, unless head_size is given.")
    values["random_state"] = seed_of(values["random_state"])
    return Settings(**{name: values[name] for name in Settings.__dataclass_fields__})
