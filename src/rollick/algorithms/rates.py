"""The learning rate's schedule."""

import math

from rollick.config.train import TrainConfig


def rate_at(done: int, config: TrainConfig, start: int = 0) -> float:
    """The share of the learning rate for the step that follows `done` others. From `start` on, no step's is 0."""
    done, steps = done - start, config.steps - start
    if done < 0:
        return 0.0
    if done < config.warmup_steps:
        return (done + 1) / config.warmup_steps
    gone = (done - config.warmup_steps) / (steps - config.warmup_steps)
    left = {"constant": 1.0, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}[config.decay]
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left
