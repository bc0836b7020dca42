from rollick.rewards.function import Call, Part, Reward
from rollick.types import Score


def test_none_abstains_and_asks_for_nothing():
    reward = Reward([Part("none", "reward", "none", 1.0, {})], 8, ())
    assert (reward(Call({}, 0)), reward.summary) == (Score(None), (set(), False))
