"""The settings of a run, and how they are read from YAML and `key=value` overrides.

Defaults are the paper's; `docs/training.md` explains each.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import yaml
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
from ..models.base import DEFAULT_EPS
from ..models.value_range import as_value_range

_MOST_BYTES = 64 * 1024
_PACKAGE = Path(__file__).parent.parent

_MOST_NESTING = 8
_MOST_DIGITS = 18


def parse_number(text: str) -> float:
    """Read `36/255`, and `5e-4`, which YAML leaves as text."""
    top, slash, bottom = text.partition("/")
    return float(top) / (float(bottom) if slash else 1)


def _number(value: object) -> object:
    if isinstance(value, str) and len(value) < 64:
        try:
            return parse_number(value)
        except (ValueError, ZeroDivisionError):
            pass
    return value


def _pair(value: object) -> object:
    return [value, value] if isinstance(value, int) else value


def _list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _range(ends: list[float]) -> list[float]:
    as_value_range(ends)
    return ends


Range = Annotated[list[Annotated[float, BeforeValidator(_number)]], AfterValidator(_range)]


NonNegative = Annotated[float, BeforeValidator(_number), Field(ge=0)]


Positive = Annotated[float, BeforeValidator(_number), Field(gt=0)]


Share = Annotated[float, BeforeValidator(_number), Field(ge=0, le=1)]


Rate = Annotated[float, BeforeValidator(_number), Field(ge=0, lt=1)]


Count = Annotated[int, Field(ge=1)]


Whole = Annotated[int, Field(ge=0)]


Text = Annotated[str, Field(min_length=1)]


# The upper limits lie far beyond any use, and catch a slip of the keyboard before any work.
Side = Annotated[int, Field(ge=1, le=4096)]


Width = Annotated[int, Field(ge=1, le=16_384)]


Depth = Annotated[int, Field(ge=0, le=256)]


Few = Annotated[int, Field(ge=1, le=1024)]


Batch = Annotated[int, Field(ge=1, le=262_144)]


Sides = Annotated[list[Side], BeforeValidator(_pair), Field(min_length=2, max_length=2)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    """A registered name or a trained model, and arguments for `timm.create_model`.

    Arguments that are left out keep the variant's own.
    """

    name: Text = "lipshiftv2_pico"
    depths: Annotated[list[Depth], Field(max_length=12)] | None = None
    drop_rate: Rate | None = None
    drop_path_rate: Rate | None = None
    embed_dim: Width | None = None
    branch_scale: NonNegative | None = None
    conv_scale: NonNegative | None = None
    widths: list[Width] | None = None
    patch_size: Side | None = None
    activation: Literal["abs", "maxmin"] | None = None
    shift_divisions: Annotated[int, Field(ge=4)] | None = None
    input_filter: bool = False
    filter_limit: Positive | None = None
    form: Literal["dense", "compact"] = "dense"
    compact_widths: list[Width] | None = None
    compact_depths: list[Few] | None = None

    def arguments(self) -> dict[str, Any]:
        of_the_run = {"name", "input_filter", "filter_limit", "form", "compact_widths", "compact_depths"}
        return self.model_dump(exclude=of_the_run, exclude_none=True)


class DataConfig(Section):
    source: Text = "cifar10"
    labels: Text | None = None
    img_size: Sides | None = None
    value_range: Range | None = None
    validation_fraction: Rate = 0.02
    crop_padding: Whole = 4
    flip: bool = False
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
    orthogonal_lr: Annotated[float, BeforeValidator(_number), Field(gt=0, le=0.5)] = 0.02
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
    format_version: Literal[1] = 1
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
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    validate_every: Count = 1
    prove_every: Whole = 0
    checkpoint_seconds: NonNegative | None = None
    log_with: Annotated[list[Text], BeforeValidator(_list)] = []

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


def shipped_configs() -> dict[str, Path]:
    """Map each shipped recipe's name to its file, in a wheel or a checkout."""
    folder = _PACKAGE / "train_configs"
    folder = folder if folder.is_dir() else _PACKAGE.parent / "train_configs"
    paths = (path for path in folder.rglob("*.yaml") if path.parent.name != "sweeps")
    return dict(sorted((path.stem, path) for path in paths))


def load_config(source: str | Path | TrainConfig, overrides: Iterable[str] = ()) -> TrainConfig:
    """Load a shipped recipe by name, or a YAML file, and apply overrides such as `optimizer.lr=1e-3`.

    A file's `base` names a recipe, or a file beside it, that gives the settings which it leaves out.
    """
    values = flatten(source.model_dump()) if isinstance(source, TrainConfig) else _read_with_bases(source)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"Expected key=value, such as optimizer.lr=1e-3; got {override!r}")
        as_written = is_text(key) and text != "null"
        values[key] = text if as_written else typed(key, parse(text, f"The value of {key}"))
    return _validate(values)


def with_values(config: TrainConfig, values: Mapping[str, Any]) -> TrainConfig:
    """Give a checked copy with these dotted keys changed."""
    return _validate({**flatten(config.model_dump()), **values})


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn sections into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        for repeated in inner.keys() & flat.keys():
            raise InputError(f"The config sets {repeated} twice")
        flat |= inner
    return flat


def _read_with_bases(source: str | Path) -> dict[str, Any]:
    shipped, values = shipped_configs(), dict[str, Any]()
    chain = [_path_of(source, shipped)]
    while True:
        own = read_values(chain[-1], {})
        _check_format(own)
        base = own.pop("base", None)
        values = own | values
        if base is None:
            return values
        chain.append(_path_of_base(base, chain[-1], shipped))
        if any(chain[-1].samefile(earlier) for earlier in chain[:-1]):
            raise InputError(f"The configs' bases form a cycle: {' -> '.join(map(str, chain))}")


def _path_of_base(base: object, child: Path, shipped: Mapping[str, Path]) -> Path:
    if not isinstance(base, str):
        raise InputError(f"In {child}, base must name one recipe or file; got {base!r}")
    path = shipped.get(base, child.parent / Path(base).expanduser())
    if not path.is_file():
        raise InputError(
            f"{child} has the base {base!r}, which is neither a shipped recipe nor a file beside it. "
            + _nearest_recipe(base, shipped)
        )
    return path


def _path_of(source: str | Path, shipped: Mapping[str, Path]) -> Path:
    path = shipped.get(str(source), Path(source).expanduser())
    if not path.is_file():
        hint = _nearest_recipe(str(source), shipped)
        raise InputError(f"No config file or shipped recipe is named {str(source)!r}. {hint}")
    return path


def _nearest_recipe(name: str, shipped: Mapping[str, Path]) -> str:
    nearest = get_close_matches(name, shipped, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Shipped: {', '.join(shipped)}"


def read_values(source: str | Path, shipped: Mapping[str, Path]) -> dict[str, Any]:
    """Read a YAML file, or one of the shipped ones by name, into dotted keys."""
    path = _path_of(source, shipped)
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is too large for a config (over {_MOST_BYTES // 1024} KiB)")
    values = parse(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold `key: value` lines")
    # A sweep lists a key's values under `vary`.
    return {key: typed(key.removeprefix("vary."), value) for key, value in flatten(values).items()}


def _check_format(values: Mapping[str, Any]) -> None:
    if values.get("format_version", 1) != 1:
        raise InputError(f"This config has format {values['format_version']!r}; upgrade timm-lipshift")


def _validate(values: dict[str, Any]) -> TrainConfig:
    _check_format(values)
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
        raise InputError(f"Bad config: {'; '.join(_problems(error, known))}") from None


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
            message = f"{key} is {problem['input']!r}, but {message[0].lower()}{message[1:]}"
        yield message


@dataclass(frozen=True)
class _Guess:
    """A scalar that YAML takes for something other than text."""

    text: str
    value: Any

    def __repr__(self) -> str:
        return self.text


class _Loader(yaml.SafeLoader):
    """Keep each scalar's spelling, so that its key can say what it means.

    YAML 1.1 guesses from the spelling alone: `0100` is 64, `1:30` is 90, a folder named `no` is false, and
    `1e4` is text.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets the last of two equal keys win in silence."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_guess(self, node: yaml.ScalarNode) -> _Guess | str:
        text = self.construct_scalar(node)
        if ":" in text or node.tag.endswith("timestamp"):
            return text
        if re.fullmatch(r"[-+]?[0-9][0-9_]*", text):
            return _Guess(text, int(text.replace("_", "")))
        return _Guess(text, yaml.SafeLoader.yaml_constructors[node.tag](self, node))


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_guess)


def parse(text: str | bytes, what: str) -> Any:
    """Give a document whose values must each pass through `typed`."""
    try:
        depth = 0
        for event in yaml.parse(text, Loader=_Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MOST_NESTING or isinstance(event, yaml.AliasEvent):
                raise InputError(f"{what} uses YAML aliases, or nests deeper than {_MOST_NESTING} levels")
        return yaml.load(text, Loader=_Loader)
    except InputError:
        raise
    except yaml.reader.ReaderError:
        raise InputError(f"{what} is not plain text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{what}{where} is not valid YAML: {getattr(error, 'problem', error)}") from None


def typed(key: str, value: Any) -> Any:
    """Keep text as it was written, and take any spelling of a whole number for a count."""
    if isinstance(value, list):
        return [typed(key, item) for item in value]
    if not isinstance(value, _Guess | str):
        return value
    types, text = _types(key), str(value)
    if str in types:
        return text
    if int in types:
        with suppress(ArithmeticError):
            number = Decimal(text)
            if number.is_finite() and number.adjusted() < _MOST_DIGITS and number == int(number):
                return int(number)
    return value.value if isinstance(value, _Guess) else value


def is_text(key: str) -> bool:
    """Say whether a key of the config takes one piece of free text."""
    return _types(key) & {str, list} == {str}


def _types(key: str) -> set[Any]:
    """Give every type in a dotted key's annotation. Keys that the config lacks hold text."""
    annotation: Any = TrainConfig
    for part in key.split("."):
        field = getattr(annotation, "model_fields", {}).get(part)
        annotation = field.annotation if field else str
    return _types_in(annotation)


def _types_in(annotation: Any) -> set[Any]:
    own = get_origin(annotation) or annotation
    return ({own} if isinstance(own, type) else set()).union(*map(_types_in, get_args(annotation)))
