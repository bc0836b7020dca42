"""Run the real quickstart with each algorithm, and print a table. Fails if one of them does not learn."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = {
    "GRPO": "",
    "PPO": "algorithm.advantage=gae critic.warmup_steps=2",
    "RLOO": "algorithm.advantage=rloo",
    "GSPO": "algorithm.loss=gspo train.prompts_per_update=2",
    "LoRA": "lora.rank=16 train.lr=2e-4",
}


def learns(name: str, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rollick", "quickstart", folder, *SETTINGS[name].split(), *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    first, *_, last = (line["val/reward"] for line in lines if "val/reward" in line)
    mismatch = max(line.get("mismatch/max", 0) for line in lines)
    settings = f"`{SETTINGS[name]}`" if SETTINGS[name] else ""
    print(f"| {name} | {settings} | {first:.2f} | {last:.2f} | {mismatch:.0e} |", flush=True)
    return last > first + 0.2


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides, such as seed=1")
    arguments = parser.parse_args()
    print("| Method | Settings | `val/reward` before | After | `mismatch/max` |\n|---|---|---|---|---|", flush=True)
    sys.exit(not all([learns(name, arguments.set) for name in arguments.only]))  # noqa: C419 (run them all)
