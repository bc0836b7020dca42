"""Gives a step's episodes, or each of their tokens, the advantage that the config names."""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollick.algorithms import advantages, losses
from rollick.algorithms.advantages import Numbers
from rollick.config.algorithm import AlgorithmConfig
from rollick.errors import RunError
from rollick.types import Episode

OWN_ADVANTAGE_GETS = ("rewards", "lengths", "extras", "task")
Trace = Mapping[str, Numbers]
"""Columns of `Targets` for one episode's tokens, in the order in which they were sampled."""
_ROUNDING = 1e-5
"""A model's figures for equal inputs can differ by their row in a product. Scaled up, that would pass for a signal."""


@dataclass(frozen=True)
class Credit:
    config: AlgorithmConfig
    own: Callable[..., Any] | None = None
    """The user's function, which takes any of OWN_ADVANTAGE_GETS."""

    @property
    def is_by_token(self) -> bool:
        """Otherwise all of an episode's tokens have one advantage, which no model is needed for."""
        name = self.config.advantage
        return bool(self.config.reward_kl_coef) or not (self.own or name in ("grpo", "dr_grpo", "rloo"))

    def counts(self, episode: Episode) -> bool:
        """One that has no score is no part of its group or its step, unless scores are not what is learnt from."""
        if self.config.imitates:
            return not episode.error
        needed = [episode.score.value, *([episode.baseline] if self.config.advantage == "remax" else [])]
        return all(value is not None and math.isfinite(value) for value in needed)

    def by_episode(self, episodes: Sequence[Episode], penalties: Sequence[float] | None = None) -> list[float]:
        if self.config.is_supervised:
            return [1.0] * len(episodes)
        rewards = np.array([episode.score.value for episode in episodes], float)
        costs = np.array(penalties or [0.0] * len(episodes))
        groups = defaultdict(list)
        for place, episode in enumerate(episodes):
            groups[episode.group].append(place)
        result = np.zeros(len(episodes))
        for places in groups.values():
            are_equal = np.ptp(costs[places]) <= _ROUNDING * self.config.reward_kl_coef
            penalised = rewards[places] - costs[places[0] if are_equal else places]
            result[places] = self._compare([episodes[place] for place in places], penalised.tolist())
        values: list[float] = result.tolist()
        return values

    def by_token(self, episodes: Sequence[Episode], traces: Sequence[Trace]) -> dict[str, list[Numbers]]:
        """Each episode's `advantage` and, where they apply, its `returns`, `reward_kl` and penalised `reward`."""
        config, name = self.config, self.config.advantage
        if name == "distill":
            pairs = [(each.get("old_logprob", each["sampler_logprob"]), each["teacher_logprob"]) for each in traces]
            return {"advantage": [advantages.distill(*pair) for pair in pairs]}
        kls = [self._kl(trace) for trace in traces]
        rewards = [-config.reward_kl_coef * kl for kl in kls]
        penalties = [-float(each.sum()) for each in rewards]
        for episode, each in zip(episodes, rewards, strict=True):
            each[-1:] += episode.score.value or 0
        found = {"reward_kl": kls, "reward": rewards} if config.reward_kl_coef else {}
        noise = _ROUNDING * config.reward_kl_coef
        if name == "gae":
            pairs = list(zip(rewards, (trace["old_value"] for trace in traces), strict=True))
            raw = [advantages.gae(each, values, config.gamma, config.gae_lambda) for each, values in pairs]
            found["returns"] = [each + values for each, (_, values) in zip(raw, pairs, strict=True)]
            noise += _ROUNDING * max((np.abs(values).max(initial=0) for _, values in pairs), default=0)
        elif name == "reinforce_pp":
            found["returns"] = raw = [advantages.discounted(each, config.gamma) for each in rewards]
        elif name == "remax":
            raw = [advantages.remax(each, e.baseline or 0) for e, each in zip(episodes, rewards, strict=True)]
        else:
            raw = list(map(np.full_like, rewards, self.by_episode(episodes, penalties)))
        whiten = name in ("gae", "reinforce_pp", "reinforce_pp_baseline")
        return found | {"advantage": advantages.whitened(raw, noise) if whiten else raw}

    def _kl(self, trace: Trace) -> Numbers:
        if not self.config.reward_kl_coef:
            return np.zeros_like(trace["sampler_logprob"])
        log_ratio = torch.from_numpy(trace["old_logprob"] - trace["reference_logprob"])
        return losses.kl(log_ratio, self.config.reward_kl_estimator, self.config.k3_cap).numpy()

    def _compare(self, group: Sequence[Episode], rewards: list[float]) -> Sequence[float]:
        if not self.own:
            return advantages.BY_GROUP[self.config.advantage](rewards)
        lengths, extras = [e.sampled_tokens for e in group], [dict(e.score.extras) for e in group]
        given = self.own(rewards=list(rewards), lengths=lengths, extras=extras, task=group[0].task)
        values = given.tolist() if hasattr(given, "tolist") else given
        is_whole = isinstance(values, list | tuple) and len(values) == len(rewards)
        if not (is_whole and all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values)):
            raise RunError(
                f"The advantage {self.config.advantage} gave {given!r:.200} for the rewards {rewards!r:.200}. "
                "Make it return a finite number for each, also where they are all equal or there is only one."
            )
        return list(values)
