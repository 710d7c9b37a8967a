"""Config sections for the landmark environment, its replay and the DQN."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from feedline.config.values import Amount, Count, Positive, Probability, Proportion, Section, Size, Switch, setting

# The replay keeps these in one byte.
Small = Annotated[Positive, Field(le=255)]


class Oscillation(Section):
    visits: Annotated[Small, Field(ge=2)] = setting(4, "This many visits to one position.")
    window: Small = setting(20, "The number of latest positions among which visits count.")

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window < 2 * self.visits - 1:
            raise ValueError(f"going to and fro, {self.visits} visits need a window of {2 * self.visits - 1}; raise it")
        return self


class EnvironmentSettings(Section):
    agents: Annotated[Positive, Field(le=65536)] = setting(16, "They step as one batch.")
    landmark: Count = setting(0, "The one to seek.")
    channel: Count = setting(0, "The one to see.")
    crop: Size = setting((45, 45, 45), "A frame's size, as one number or three.")
    history: Small = setting(4, "The frames in an observation.")
    scales: Annotated[list[tuple[Small, Small]], Field(min_length=1)] = setting(
        [(3, 9), (2, 3), (1, 1)], "Stride and step in voxels, coarsest first."
    )
    oscillation: Oscillation = setting(
        Oscillation(), "What sends an agent to the next scale, or at the last ends its episode."
    )
    tolerance_mm: Amount = setting(1, "A training episode ends this near to the landmark.")
    max_steps: Positive = setting(200, "An episode is truncated after this many.")
    start_margin: Annotated[Proportion, Field(le=0.5)] = setting(
        0.2, "The part of the field, at each end of each axis, in which no training episode starts."
    )
    field: Size | None = setting(None, "The size of a space to shift each volume about in.", unset="the volume")


class Prioritized(Section):
    alpha: Probability = setting(0.6, "The exponent of the priorities.")
    beta: Probability = setting(0.4, "The exponent of the importance weights.")


class ReplaySettings(Section):
    capacity: Positive = setting(100_000, "Transitions, rounded up to a multiple of the agents.")
    batch_size: Annotated[Positive, Field(le=65536)] = setting(48, "Rows in the global batch, which all ranks share.")
    warmup: Positive = setting(1000, "Transitions before the first update.")
    steps_per_update: Annotated[float, Field(ge=1e-3, le=1e6)] = setting(4, "Transitions for each further one.")
    gamma: Probability = setting(0.9, "The discount for each step.")
    n_step: Small = setting(1, "The most steps that a reward sums.")
    prioritized: Annotated[Prioritized | None, Switch] = setting(
        None, "`true` to draw by TD error, or the exponents for that."
    )


class DQNSettings(Section):
    filters: Annotated[list[Positive], Field(min_length=1)] = setting([32, 32, 64, 64], "One entry a convolution.")
    kernels: list[Positive] = setting([5, 5, 4, 3], "The kernel size of each.")
    padding: Literal["same", "valid"] = setting("same", "Of the convolutions.")
    dense: list[Positive] = setting([512, 256, 128], "The units of each dense layer.")
    double: bool = setting(True, "The network chooses the next action, and the target network values it.")
    dueling: bool = setting(True, "Separate dense layers for the state's value and the actions' advantages.")
    target_every: Positive = setting(2500, "Updates between copies to the target network.")
    updates: Positive = setting(500_000, "The length of training.")
    learning_rate: Annotated[float, Field(gt=0)] = setting(1e-4, "The training script lowers it along a cosine.")
    final_epsilon: Probability = setting(0.1, "The chance of a random move falls from 1 to this.")
    exploration: Probability = setting(0.2, "The fraction of the updates over which it falls.")

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.filters) != len(self.kernels):
            raise ValueError(
                f"filters has {len(self.filters)} entries and kernels {len(self.kernels)}; give one a layer"
            )
        return self
