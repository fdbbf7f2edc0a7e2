"""The settings of the network and of its training. Their defaults are the `default` preset."""

from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

Alpha = Annotated[float, Field(ge=1, le=2)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Scale = Annotated[float, Field(gt=0, le=50)]  # exp(50) is still safe in float32
USUAL_SCALE = 12.0
PAPER_SCALE = 20.0


class Architecture(BaseModel):
    """docs/training.md explains each setting."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    width: PositiveInt = 100
    position_width: PositiveInt = 28
    attention_width: PositiveInt | None = 32
    max_length: int = Field(20, ge=1, le=1000)
    scale: Scale | None = None  # w_k: USUAL_SCALE, until `adapt` sets it from the data
    alpha: Alpha | None = None
    min_alpha: Alpha = 1.5
    query: Literal["target_token", "last_click"] = "target_token"
    positions_from_end: bool = True
    unit_inputs: bool = True
    input_norm: PositiveFloat = 3.0
    initial_stddev: PositiveFloat = 0.03
    dropout: Rate = 0.2
    input_dropout: Rate = 0.2
    position_bias: bool = True
    agreement: bool = True
    repeat_term: bool = True
    direct_path: bool = True
    neighbours: int = Field(0, ge=0, le=256)
    companions: int = Field(32, ge=0, le=256)
    events: bool = True
    catalog: bool = True
    shortlist: int = Field(64, ge=0, le=512)


class Settings(BaseModel):
    """docs/training.md explains each setting. None means that it follows from the data."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Architecture = Architecture()
    seed: int = Field(0, ge=0, lt=2**31)
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    negatives: PositiveInt | Literal["all"] = 2048
    learning_rate: PositiveFloat = 0.003
    row_learning_rate: PositiveFloat | None = 0.008
    amsgrad: bool = False
    linear_decay: bool = True
    short_prefixes: bool = True
    sparsity_penalty: NonNegativeFloat = 0.03
    zero_attention: Rate = 0.2
    recency: float | None = Field(None, gt=0, le=1)
    clustering_rounds: NonNegativeInt = 6
    calibrate: bool = True
    update_epochs: PositiveInt = 2
    update_rate: PositiveFloat = 0.5
    revision: NonNegativeFloat = 1.0
    mixed_precision: bool = False

    @property
    def dtype(self) -> str:
        return "mixed_bfloat16" if self.mixed_precision else "float32"


PAPER = Architecture(
    position_width=100,
    attention_width=None,
    max_length=284,
    scale=PAPER_SCALE,
    min_alpha=1.0,
    positions_from_end=False,
    unit_inputs=False,
    input_norm=1.5,
    initial_stddev=1.0,
    dropout=0.5,
    input_dropout=0.0,
    position_bias=False,
    agreement=False,
    repeat_term=False,
    direct_path=False,
    companions=0,
    events=False,
    catalog=False,
    shortlist=0,
)
PRESETS = {
    "default": Settings(),
    "paper": Settings(
        model=PAPER,
        batch_size=512,
        negatives="all",
        learning_rate=0.001,
        row_learning_rate=None,
        amsgrad=True,
        linear_decay=False,
        short_prefixes=False,
        sparsity_penalty=0.0,
        zero_attention=0.0,
        recency=1.0,
        clustering_rounds=0,
        calibrate=False,
        update_epochs=14,
        update_rate=1.0,
    ),
}
