"""Config sections for the landmark environment, its replay and the DQN."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from feedline.config.values import Count, Positive, Probability, Section, Share, Switch
from feedline.config.volume import Amount, Size

# The replay keeps these in one byte.
Small = Annotated[Positive, Field(le=255)]


class Oscillation(Section):
    visits: Annotated[Small, Field(ge=2)] = 4
    window: Small = 20

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.window < 2 * self.visits - 1:
            raise ValueError(f"going to and fro, {self.visits} visits need a window of {2 * self.visits - 1}; raise it")
        return self


class EnvironmentSettings(Section):
    agents: Annotated[Positive, Field(le=65536)] = 16
    landmark: Count = 0
    channel: Count = 0
    crop: Size = (45, 45, 45)
    history: Small = 4
    scales: list[tuple[Small, Small]] = Field(default_factory=lambda: [(3, 9), (2, 3), (1, 1)], min_length=1)
    oscillation: Oscillation = Oscillation()
    tolerance_mm: Amount = 1
    max_steps: Positive = 200
    start_margin: Annotated[Share, Field(le=0.5)] = 0.2
    field: Size | None = None


class Prioritized(Section):
    alpha: Probability = 0.6
    beta: Probability = 0.4


class ReplaySettings(Section):
    capacity: Positive = 100_000
    batch_size: Annotated[Positive, Field(le=65536)] = 48
    warmup: Positive = 1000
    steps_per_update: Annotated[float, Field(ge=1e-3, le=1e6)] = 4
    gamma: Probability = 0.9
    n_step: Small = 1
    prioritized: Annotated[Prioritized | None, Switch] = None


class DQNSettings(Section):
    filters: list[Positive] = Field(default_factory=lambda: [32, 32, 64, 64], min_length=1)
    kernels: list[Positive] = Field(default_factory=lambda: [5, 5, 4, 3])
    padding: Literal["same", "valid"] = "same"
    dense: list[Positive] = Field(default_factory=lambda: [512, 256, 128])
    double: bool = True
    dueling: bool = True
    target_every: Positive = 2500
    updates: Positive = 500_000
    learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    final_epsilon: Probability = 0.1
    exploration: Probability = 0.2

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        if len(self.filters) != len(self.kernels):
            raise ValueError(
                f"filters has {len(self.filters)} entries and kernels {len(self.kernels)}; give one a layer"
            )
        return self
