"""Renders outcomes as the command line does."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

TITLE_WIDTH = 80
NOTE_WIDTH = 300
SUPERSEDED = "stopped, since another branch passed first"
ESCAPE_SEQUENCE = re.compile(r"\x1b\[[ -?]*[@-~]|\x1b\][^\a\x1b\n]*(?:\a|\x1b\\)")


@dataclass(frozen=True)
class Row:
    """What the table shows of an outcome."""

    name: str
    label: str
    variant: str
    ok: bool
    score: float
    timed_out: bool
    duration_ms: float
    error: str | None
    cause: str | None
    warning: str | None


def render(outcomes: Sequence[Row], winner: str | None) -> str:
    rows = [["BRANCH", "RESULT", "SCORE", "TIME", "VARIANT"]]
    for o in outcomes:
        mark = "*" if o.name == winner else " "
        rows.append([mark + o.name, _result(o), f"{o.score:.6g}", f"{o.duration_ms:.0f}ms", _title(o)])
    if all(o.score == o.ok for o in outcomes):
        rows = [row[:2] + row[3:] for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*rows)]
    table = "".join("".join(map(str.ljust, row[:-1], widths)) + row[-1] + "\n" for row in rows)
    return table + "".join(f"!{o.name}: {_cell(_note(o), NOTE_WIDTH)}\n" for o in outcomes if _note(o))


def _note(o: Row) -> str:
    return (o.warning or (o.error if o.cause and o.error != o.cause else None) or "").partition("\n")[0]


def _result(o: Row) -> str:
    return f"{_verdict(o)} ({o.cause.replace('_', ' ')})" if o.cause and o.cause != _verdict(o) else _verdict(o)


def _verdict(o: Row) -> str:
    if o.ok:
        return "ok"
    if o.cause in ("canceled", "lost"):
        return o.cause
    if o.timed_out:
        return "timeout"
    return "stopped" if o.error == SUPERSEDED else "failed"


def _title(o: Row) -> str:
    return _cell(": ".join(filter(None, [o.label, o.variant])) or "(function)", TITLE_WIDTH)


def _cell(text: str, width: int) -> str:
    text = " ".join("".join(map(_spell, ESCAPE_SEQUENCE.sub("", text))).split())
    return text if len(text) <= width else text[: width - 1] + "…"


def _spell(char: str) -> str:
    unsafe = unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp") and char not in "\t\n\r\u200c\u200d"
    return char.encode("unicode_escape").decode() if unsafe else char
