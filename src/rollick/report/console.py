"""Progress for people: a live bar on a terminal, and plain lines everywhere."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO, cast

import rich.console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from rollick.types import Metrics

_COLUMNS = {
    "reward/mean": "reward {:.3f}",
    "teacher_kl": "teacher KL {:.3f}",
    "length/mean": "length {:.1f}",
    "lag/mean": "lag {:.1f}",
    "grad_norm": "grad norm {:.3g}",
    "time/step": "{:.1f} s",
}


def printable(text: str) -> str:
    """Text from data or a model, with the characters that would drive a terminal spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


class Forgiving:
    """A stream whose reader may go away, as `| tee` does at Ctrl-C, without taking the run with it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class Console:
    def __init__(self, stream: TextIO | None = None) -> None:
        file = cast(TextIO, Forgiving(stream or sys.stdout))
        self._out = rich.console.Console(file=file, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.fields[where]}"),
            BarColumn(bar_width=20),
            TextColumn("{task.description}"),
            console=self._out,
            transient=True,
            refresh_per_second=4,
            disable=not self._out.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, where="")
        self._warned: set[str] = set()
        self._first_step = self._steps = 0
        self._started = 0.0
        self._outlook: list[str] = []
        self._phase, self._done, self._total = "", 0, 0

    def note(self, text: str, style: str = "") -> None:
        self._out.print(printable(text), style=style, soft_wrap=True)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.note(f"Warning: {text}", "yellow")

    @contextmanager
    def live(self, step: int = 0, steps: int = 0) -> Iterator[None]:
        self._first_step, self._steps, self._started = step, steps, time.monotonic()
        if steps:
            self._bar.update(self._task, completed=step, total=steps, where=f"step {step}/{steps}")
        with self._bar:
            yield

    def phase(self, name: str, total: int = 0, done: int = 0) -> None:
        self._phase, self._done, self._total = name, done, total
        self._describe()

    def advance(self, phase: str | None = None) -> None:
        if phase in (None, self._phase):  # Episodes that run ahead end during other phases too.
            self._done += 1
            self._describe()

    def show(self, step: int, metrics: Metrics) -> None:
        where = f"step {step}/{self._steps}"
        if "time/val" in metrics or "val/reward" in metrics:
            self.note(f"{where}  {describe_validation(metrics)}", "bold")
            if step == self._first_step:  # It comes once, so it says nothing of the pace.
                self._started = time.monotonic()
            return
        left = (time.monotonic() - self._started) / (step - self._first_step) * (self._steps - step)
        parts = [form.format(metrics[name]) for name, form in _COLUMNS.items() if name in metrics]
        if not metrics.keys() & {"reward/mean", "teacher_kl"}:
            parts.insert(0, f"loss {metrics.get('loss', math.nan):.3f}")
        self._outlook = [parts[0], f"{timedelta(seconds=round(left))} left"]
        parts += [
            f"{count} rewards {how}" for how in ("failed", "abstained") if (count := metrics.get(f"reward/{how}"))
        ]
        if metrics["updates/skipped"]:
            parts.append("update skipped, as its gradient was not finite")
        elif not metrics["updates/done"]:
            warming = "critic/loss" in metrics
            parts.append("only the critic learnt" if warming else "no update, as no group has two different scores")
        self.note("  ".join([where, *parts, *([] if self._out.is_terminal else self._outlook[1:])]))
        self._bar.update(self._task, completed=step, where=where)

    def _describe(self) -> None:
        phase = f"{self._phase} {min(self._done, self._total)}/{self._total}" if self._total else self._phase
        self._bar.update(self._task, description="  ".join([*self._outlook, phase]))


def describe_validation(metrics: Metrics) -> str:
    names = {"val/loss": "loss", "val/teacher_kl": "teacher KL"}
    parts = [f"{label} {metrics[name]:.3f}" for name, label in names.items() if name in metrics]
    return "validation " + "  ".join([_describe_rewards(metrics), *parts] if "val/reward" in metrics else parts)


def _describe_rewards(metrics: Metrics) -> str:
    names = (re.fullmatch(r"val/(?!.*/extra/)(.+)/reward", name) for name in metrics)
    sources = [f"{name[1]} {metrics[name[0]]:.3f}" for name in names if name]
    by_source = f" ({', '.join(sources)})" if len(sources) > 1 else ""
    failed = f"  {metrics['val/failed']} rewards failed" if metrics["val/failed"] else ""
    samples = max((int(name[1]) for key in metrics if (name := re.fullmatch(r"val/pass@(\d+)", key))), default=0)
    figures = {name: metrics.get(f"val/{name}") for name in ("pass@1", f"pass@{samples}", f"maj@{samples}")}
    if samples == 1 and figures["pass@1"] in (0, metrics["val/reward"]):  # It would add nothing.
        figures = {}
    passing = "".join(f"  {name} {value:.3f}" for name, value in figures.items() if value is not None)
    return f"reward {metrics['val/reward']:.3f}{by_source}{passing}{failed}"
