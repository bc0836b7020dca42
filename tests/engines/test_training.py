"""A whole run on a real engine."""

import pytest

from tests.project import Project, rollick


@pytest.mark.thorough
def test_sampler_and_learner_agree_at_every_step(tmp_path, engine_model, on_engine):
    project = Project(tmp_path, engine_model)
    settings = [
        "transport.kind=files",
        "rollout.temperature=0.7",
        "train.steps=3",
        "val.temperature=1",
        "val.top_p=0.9",
    ]
    result = rollick("train", project.path, *on_engine, *settings)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = project.metrics("reward/mean")
    assert [0 < line["mismatch/max"] < 1e-3 for line in lines] == [True] * 3
    assert {version for episode in project.episodes("train_3") for version in episode["rows"][0]["versions"]} == {2}
    assert [path.stat().st_size > 0 for path in (project.run / "logs").iterdir()] == [True]
    assert not (project.run / ".weights").exists()


def test_the_server_follows_merged_adapters(tmp_path, engine_model, on_engine):
    project = Project(tmp_path, engine_model)
    project.train(*on_engine, "lora.rank=4", "algorithm.kl_coef=0.01", "train.lr=3e-3", "train.steps=3")
    lines = project.metrics("reward/mean")
    assert [0 < line["mismatch/max"] < 1e-3 for line in lines] == [True] * 3
    assert lines[-1]["kl"] > 0.01  # So a server that kept the base would be far off.
