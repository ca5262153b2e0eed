"""A run's limits and running totals."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class TrainingLimits:
    """The run ends at whichever limit comes first. Either may be infinite."""

    steps: float
    seconds: float
    validation_interval: int  # steps
    step_offset: int = 0  # added to the step count of a resumed run whose step size changed
    validates_at_start: bool = False


@dataclass
class TrainingStats:
    """Totals over all ranks since the first step. Checkpoints store the fields by name."""

    seconds: float = 0.0
    audio_seconds: float = 0.0
    loss: float | None = None  # per token, in the last finite step
    non_finite_steps: int = 0
    non_finite_in_a_row: int = 0
    dev_wer: float | None = None
    initial_dev_wer: float | None = None  # of the model that fine-tuning starts from


class StepInfo(NamedTuple):
    """What the host knows of a step without reading the device. Counts are over all ranks."""

    step_index: int
    learning_rate: float
    token_count: float
    audio_seconds: float
