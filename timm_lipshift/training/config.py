"""The settings of a run. `docs/training.md` explains each.

The defaults here are the paper's, apart from the model. A run without `--config` starts from a recipe.

Files and overrides give every value as text, and a key's type says what that text means. YAML alone would
guess from the spelling: `0100` as 64, `1:30` as 90, and a folder named `no` as false.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ..errors import InputError
from ..models.value_range import as_value_range
from ..proof import DEFAULT_EPS
from .yaml_text import read_yaml


def parse_number(text: str) -> float:
    """Read `36/255` and `5e-4`."""
    top, slash, bottom = text.partition("/")
    return float(top) / (float(bottom) if slash else 1)


def _number(value: object) -> object:
    with suppress(ValueError, ZeroDivisionError):
        if isinstance(value, str):
            number = parse_number(value)
            return int(number) if number.is_integer() else number
    return value


def _list(value: object) -> object:
    """One value stands for a list of it."""
    if isinstance(value, str) and value.startswith("["):
        return read_yaml(value, "the list")
    return [value] if isinstance(value, str | int) else value


def _pair(value: object) -> object:
    return [value, value] if isinstance(_number(value), int) else _list(value)


def _range(ends: list[float]) -> list[float]:
    as_value_range(ends)
    return ends


Item = TypeVar("Item")
List = Annotated[list[Item], BeforeValidator(_list)]
Text = Annotated[str, Field(min_length=1)]

Number = Annotated[float, BeforeValidator(_number)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Rate = Annotated[Number, Field(ge=0, lt=1)]
Range = Annotated[List[Number], AfterValidator(_range)]

Integer = Annotated[int, BeforeValidator(_number)]
Count = Annotated[Integer, Field(ge=1)]
Whole = Annotated[Integer, Field(ge=0)]
# The upper limits lie far beyond any use, and catch a slip of the keyboard before any work.
Side = Annotated[Count, Field(le=4096)]
Width = Annotated[Count, Field(le=16_384)]
Depth = Annotated[Whole, Field(le=256)]
Few = Annotated[Count, Field(le=1024)]
Batch = Annotated[Count, Field(le=262_144)]
Sides = Annotated[list[Side], Field(min_length=2, max_length=2), BeforeValidator(_pair)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    """A registered name or a trained model, and arguments for `timm.create_model`.

    Arguments that are left out keep the variant's own.
    """

    name: Text = "lipshiftv2_pico"
    depths: Annotated[List[Depth], Field(max_length=12)] | None = None
    drop_rate: Rate | None = None
    drop_path_rate: Rate | None = None
    embed_dim: Width | None = None
    branch_scale: NonNegative | None = None
    conv_scale: NonNegative | None = None
    widths: List[Width] | None = None
    patch_size: Side | None = None
    activation: Literal["abs", "maxmin"] | None = None
    global_pool: Literal["avg", "max"] | None = None
    shift_divisions: Annotated[Integer, Field(ge=4)] | None = None
    input_filter: bool = False
    filter_limit: Positive | None = None
    form: Literal["dense", "compact"] = "dense"
    compact_widths: List[Width] | None = None
    compact_depths: List[Few] | None = None

    def arguments(self) -> dict[str, Any]:
        of_the_run = {"name", "input_filter", "filter_limit", "form", "compact_widths", "compact_depths"}
        return self.model_dump(exclude=of_the_run, exclude_none=True)


class DataConfig(Section):
    source: Text = "cifar10"
    labels: Text | None = None
    groups: Text = "auto"
    img_size: Sides | None = None
    value_range: Range | None = None
    validation_fraction: Rate = 0.02
    balance: Share = 0.0
    false_alarms: Rate | None = None
    crop_padding: Whole = 4
    flip: bool = False
    vertical_flip: bool = False
    jitter: Rate = 0.0
    erase: Whole = 0
    cutmix: Share = 0.0
    mixup: Share = 0.0
    mild_finish: Share = 0.0
    generated: Text | None = None
    generated_count: Count | None = None
    generated_ratio: NonNegative = 3.0
    unlabelled: Text | None = None
    teacher: Text | None = None
    teacher_side: Side | None = None
    drop_foreign: bool = True
    skip_corrupt: bool = False


class LossConfig(Section):
    name: Literal["emma", "trades", "margin"] = "emma"
    temperature: Positive | None = None
    eps_multiple: NonNegative = 1.0
    eps_ramp: Share = 2 / 3
    trades_weight: NonNegative = 1.0
    saturation: Share = 0.0


class OptimizerConfig(Section):
    name: Literal["adamw", "orthogonal"] = "adamw"
    lr: Positive = 5e-4
    gain_lr: NonNegative | None = None
    head_lr: Positive | None = None
    orthogonal_lr: Annotated[Positive, Field(le=0.5)] = 0.02
    momentum: Rate = 0.9
    beta2: Rate = 0.999
    epsilon: Positive = 1e-8
    weight_decay: NonNegative = 0.01
    clip: Positive | None = 3.0
    schedule: Literal["cosine", "linear"] = "cosine"
    hold: Rate = 0.0
    final_lr_share: Share = 0.01
    average_decay: Rate = 0.0


class EstimateConfig(Section):
    vectors: Few = 1
    iterations: Few = 1


class RuntimeConfig(Section):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: Literal["auto"] | bool = "auto"
    kernel: bool = True
    graph: bool = True
    deterministic: bool = False
    threads: Few | None = None


class TrainConfig(Section):
    format_version: Annotated[Literal[1], BeforeValidator(_number)] = 1
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    estimate: EstimateConfig = EstimateConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    eps: NonNegative = DEFAULT_EPS
    epochs: Count = 500
    max_steps: Count | None = None
    batch_size: Batch = 128
    accumulation: Batch = 1
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    validate_every: Count = 1
    prove_every: Whole = 0
    checkpoint_seconds: NonNegative | None = None
    log_with: List[Text] = []

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.batch_size % self.accumulation:
            raise ValueError(f"accumulation ({self.accumulation}) must divide batch_size ({self.batch_size})")
        if self.model.form == "dense" and (self.model.compact_widths or self.model.compact_depths):
            raise ValueError("model.compact_widths and model.compact_depths need model.form=compact")
        if self.model.filter_limit and not self.model.input_filter:
            raise ValueError("model.filter_limit needs model.input_filter=true")
        if self.loss.saturation and self.loss.name == "trades":
            raise ValueError("loss.saturation needs the emma or the margin loss")
        if self.data.cutmix + self.data.mixup > 1:
            raise ValueError(
                "data.cutmix and data.mixup are shares of the images, and must not add up past 1"
            )
        if self.data.generated_count and not self.data.generated:
            raise ValueError(
                "this recipe mixes in generated images: name them with --generated PATH, "
                "or set data.generated_count=null"
            )
        return self


def with_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """Give a checked copy with these dotted keys changed."""
    return validated({**flatten(config.model_dump()), **values})


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn sections into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def check_format(values: Mapping[str, Any]) -> None:
    if _number(values.get("format_version", 1)) != 1:
        raise InputError(f"This config has format {values['format_version']}; upgrade timm-lipshift")


def validated(values: Mapping[str, Any]) -> TrainConfig:
    """Give the config of these dotted keys, or say which is wrong."""
    check_format(values)
    if "base" in values:
        raise InputError(
            "Only a config file can have a base. Name the recipe with --config, or a sweep's config"
        )
    known = flatten(TrainConfig().model_dump())
    nested: dict[str, Any] = {}
    for key, value in values.items():
        if key in known:
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        elif not (value is None and key in TrainConfig.model_fields):  # an empty section is fine
            raise InputError(f"Unknown config key {key!r}. Did you mean {_nearest_key(key, known)}?")
    try:
        return TrainConfig.model_validate(nested)
    except ValidationError as error:
        raise InputError(f"Bad config: {'; '.join(dict.fromkeys(_problems(error, known)))}") from None


def _nearest_key(key: str, known: Mapping[str, Any]) -> str:
    key = {"learning_rate": "lr"}.get(key.rpartition(".")[2], key)
    inside = [name for name in known if name.startswith(f"{key}.")]
    by_last_part = {name.rpartition(".")[2]: name for name in known}
    nearest = inside or get_close_matches(key, known, n=1, cutoff=0.8)
    return (
        nearest[0]
        if nearest
        else by_last_part[get_close_matches(key.rpartition(".")[2], by_last_part, n=1, cutoff=0)[0]]
    )


def _problems(error: ValidationError, known: Mapping[str, Any]) -> Iterator[str]:
    for problem in error.errors():
        place = [str(part) for part in problem["loc"]]
        message = problem["msg"].removeprefix("Value error, ")
        if place:
            key = place[0] if place[0] in known else ".".join(place[:2])
            message = f"{key} is {_number(problem['input'])!r}, but {message[0].lower()}{message[1:]}"
        yield message
