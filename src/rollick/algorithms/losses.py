"""The loss of each token. A log-ratio is a log-probability now, minus that before the step or under the reference."""

import torch
from torch import Tensor

# exp(20) and its square are far inside float32's range, so a token that has moved a long way stays finite.
_LARGEST_LOG_RATIO = 20.0


def clip(log_ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Schulman et al. 2017, PPO, equation 7. Like the others that clip, it also says which tokens were clipped."""
    ratio = _ratio(log_ratio)
    plain, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - low, 1 + high)
    return torch.where(clipped > plain, clipped, plain), clipped > plain


def dual_clip(loss: Tensor, advantage: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Ye et al. 2020, equation 5: a ceiling on the loss of `clip`, where the advantage is negative."""
    over = (advantage < 0) & (loss > -advantage * bound)
    return torch.where(over, -advantage * bound, loss), over


def gspo(
    logprob: Tensor, episode_log_ratio: Tensor, advantage: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Zheng et al. 2025, equations 13 and 14: every token has its episode's mean ratio, and its own gradient."""
    return clip(episode_log_ratio.detach() + (logprob - logprob.detach()), advantage, low, high)


def cispo(logprob: Tensor, log_ratio: Tensor, advantage: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """MiniMax 2025, M1, equations 4 and 5: the ratio is clipped as a weight, so every token keeps a gradient."""
    ratio = _ratio(log_ratio.detach())
    weight = ratio.clamp(1 - low, 1 + high)
    return -weight * advantage * logprob, weight != ratio


def sapo(log_ratio: Tensor, advantage: Tensor, tau_positive: float, tau_negative: float) -> Tensor:
    """Gao et al. 2025, equations 5 and 6: a sigmoid in place of the clip."""
    tau = torch.where(advantage > 0, tau_positive, tau_negative)
    return -advantage * 4 / tau * torch.sigmoid(tau * (_ratio(log_ratio) - 1))


def clipped_value(value: Tensor, old: Tensor, returns: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    """Half the squared error, of the value or of the value held within `bound` of the old one, whichever is worse."""
    plain, clipped = (value - returns) ** 2, (value.clamp(old - bound, old + bound) - returns) ** 2
    return torch.where(clipped > plain, clipped, plain) / 2, clipped > plain


def truncated_importance(log_ratio: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """Yao et al. 2025: min(ratio, cap), with no gradient of its own."""
    ratio = log_ratio.detach().exp()
    return ratio.clamp(max=cap), ratio > cap


def kl(log_ratio: Tensor, estimator: str, k3_cap: float | None) -> Tensor:
    """Schulman 2020, Approximating KL Divergence: estimates of KL(policy, reference), from a token's log-ratio."""
    if estimator != "k3":
        return log_ratio if estimator == "k1" else log_ratio**2 / 2
    inverse = (-log_ratio).clamp(max=_LARGEST_LOG_RATIO)
    return (inverse.expm1() - inverse).clamp(max=k3_cap or torch.inf)


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
