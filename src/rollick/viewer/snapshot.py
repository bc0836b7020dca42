"""The page as one file. It holds the answers that the server would give, for as many episodes as fit."""

import base64
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rollick.errors import InputError
from rollick.viewer.document import document, to_json
from rollick.viewer.run import Run, open_runs, picture_parts

BUDGET = 24 * 2**20
"""Bytes of episodes. Mail takes about this much, and a browser opens it at once."""
_MOST_STEPS = 40


def write(paths: Sequence[Path], out: Path, say: Callable[[str], None]) -> None:
    runs = open_runs(paths)
    if out.suffix.lower() not in (".html", ".htm"):  # Which also keeps it off a run's own files.
        raise InputError(f"--out: give a name that ends in .html, not {out}.")
    answers: dict[str, Any] = {}
    is_whole = all([_add(answers, number, run, BUDGET // len(runs)) for number, run in enumerate(runs)])  # noqa: C419
    page = document({"runs": len(runs), "answers": answers, "partial": not is_whole})
    try:
        out.write_bytes(page)
    except OSError as error:
        raise InputError(f"--out: cannot write {out}: {error.strerror}. Choose another place.") from None
    held = "every episode" if is_whole else "a sample of the episodes. Without --out, the page has them all"
    say(f"Wrote {out}, {len(page) / 1e6:.1f} MB, with all the curves and {held}.")


def _add(answers: dict[str, Any], number: int, run: Run, budget: int) -> bool:
    """Whether all fitted. Otherwise it takes evenly spaced steps, and the first groups of each, so that a validation
    prompt can still be followed.
    """
    answers[f"{number}/summary"] = summary = run.summary()
    files, is_whole = summary["files"], True
    is_small = 3 * run.episode_bytes() < budget  # As text, tokens take up to three times the room of their ids.
    for kind, steps in files.items():
        if len(steps) > _MOST_STEPS and not is_small:
            files[kind], is_whole = (
                [steps[at * (len(steps) - 1) // (_MOST_STEPS - 1)] for at in range(_MOST_STEPS)],
                False,
            )
    chosen = [(kind, step) for kind, steps in files.items() for step in steps]
    for place, (kind, step) in enumerate(chosen):
        groups = [list(each) for _, each in itertools.groupby(run.episodes(kind, step), lambda each: each["group"])]
        enough = 0 if is_small else budget - budget // (len(chosen) - place)
        kept = answers.setdefault(f"{number}/{kind}/{step}", [])
        for group, (_, tokens) in zip(groups, run.tokens(kind, step), strict=False):
            if kept and budget <= enough:
                is_whole = False
                break
            new: dict[str, Any] = {f"{number}/{kind}/{step}/{group[0]['group']}": tokens}
            for digest in {part["picture"] for episode in group for part in picture_parts(episode)}:
                if (key := f"{number}/pictures/{digest}") not in answers and (picture := run.picture(digest)):
                    new[key] = f"data:image/webp;base64,{base64.b64encode(picture).decode()}"
            kept += group
            answers |= new
            budget -= len(to_json([group, new]))
    return is_whole
