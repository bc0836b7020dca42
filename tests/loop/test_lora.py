"""Whole runs with LoRA."""

import pytest
from safetensors.torch import load_file

from rollick.errors import InputError
from rollick.exporting import export
from tests.project import Project

LORA = ("lora.rank=4", "algorithm.kl_coef=0.01", "train.lr=3e-3")


@pytest.mark.parametrize(
    "setting",
    ["model.dtype=float32", "model.dtype=bfloat16", pytest.param("model.device=cuda", marks=pytest.mark.gpu)],
)
def test_a_resumed_run_is_exact_and_saves_only_adapters(project, tmp_path, tiny_model, setting):
    whole = Project(tmp_path / "whole", tiny_model())
    whole.train(*LORA, setting)
    project.train("train.steps=2", *LORA, setting)
    assert "Resuming from step 2" in project.train(*LORA, setting)
    assert project.outcome() == whole.outcome()
    assert project.metrics("kl")[0]["kl"] == 0 < project.metrics("kl")[-1]["kl"]
    files = sorted((project.run / "checkpoints/step_4").rglob("*.safetensors"))
    assert [all(".lora_" in name for name in load_file(file)) for file in files] == [True, True]
    with pytest.raises(InputError, match="lora was rank 4, alpha 32"):
        project.train(*LORA, setting, "train.steps=6", "lora.alpha=8")


def test_a_sampler_in_its_own_process_follows_merged_adapters_and_its_learners_checkpoint_exports(project, tmp_path):
    project.train(*LORA, "train.offload=true", "data.val=null")
    lines = project.metrics("reward/mean")
    assert max(line["mismatch/max"] for line in lines) < 1e-3
    assert lines[-1]["kl"] > 0.01  # So a sampler that kept the base would be far off.
    export(project.run, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == project.outcome()[0]


def test_bad_modules_are_refused_before_any_weights_load(project, monkeypatch):
    monkeypatch.setattr("rollick.model.network.load_model", None)
    with pytest.raises(InputError, match=r"lora\.modules: 'qproj' is no linear layer"):
        project.train(*LORA, "lora.modules=qproj")
