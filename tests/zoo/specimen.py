"""What the zoo needs to know of a model."""

from collections.abc import Callable
from dataclasses import dataclass

BATCH = 4


@dataclass(frozen=True)
class Specimen:
    build: Callable
    # Takes the model, and draws a batch from torch's generator.
    batch: Callable
    loss: Callable = lambda model, batch: model(**batch).loss
