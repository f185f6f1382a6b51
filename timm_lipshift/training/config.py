"""The settings of a run. Defaults are the paper's; `docs/training.md` explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..models.base import DEFAULT_EPS
from ..models.value_range import as_value_range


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
    form: Literal["dense", "compact"] = "dense"
    compact_widths: list[Width] | None = None
    compact_depths: list[Few] | None = None

    def arguments(self) -> dict[str, Any]:
        return self.model_dump(
            exclude={"name", "form", "compact_widths", "compact_depths"}, exclude_none=True
        )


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
    focus: NonNegative = 0.0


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
