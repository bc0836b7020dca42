"""A stored row of tokens as pieces of text to shade."""

from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

Piece = tuple[str, float | None]
"""Its text and, if it was sampled, its log-probability."""
_CONTEXT = _LONGEST_CHARACTER = 4


def pieces(row: dict[str, Any], tokenizer: Tokenizer | None) -> list[Piece]:
    """What was not sampled comes in one piece. Tokens that spell one character between them are one piece too."""
    tokens, logprobs = row["tokens"], iter(row["logprobs"])

    def text(start: int, end: int) -> str:
        if not tokenizer:
            return "".join(f"[{token}]" for token in tokens[start:end])
        # A token's leading space may show only after another token.
        context = tokens[max(start - _CONTEXT, 0) : start]
        before, both = (tokenizer.decode(each, False) for each in (context, context + tokens[start:end]))
        return str(both[len(before) :] if both.startswith(before) else tokenizer.decode(tokens[start:end], False))

    def sampled(start: int, stop: int) -> Iterator[Piece]:
        logprob = 0.0
        for end in range(start + 1, stop + 1):
            logprob, piece = logprob + next(logprobs), text(start, end)
            if not piece.endswith("\ufffd") or end == stop or end - start == _LONGEST_CHARACTER:
                yield piece, round(logprob, 3)
                start, logprob = end, 0.0

    found: list[Piece] = []
    done = 0
    for start, stop in [*row["sampled"], (len(tokens), len(tokens))]:
        found += [(text(done, start), None)] * (done < start) + list(sampled(start, stop))
        done = stop
    return found
