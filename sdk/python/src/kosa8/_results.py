"""What an explore found. Box is the blocking Sandbox or the async one, whose modules import this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from . import _table
from ._types import Change, Named, Plain, build

Box = TypeVar("Box", bound=Named)
Branch = TypeVar("Branch", bound="OutcomeOf[Any]")


@dataclass(frozen=True)
class OutcomeOf(Plain, Generic[Box]):
    index: int
    """The candidate's place, from 1."""
    name: str
    label: str
    variant: str
    """The command; empty for a function."""
    ok: bool
    """Whether the body completed and, if it was a command, exited with 0."""
    score: float
    exit_code: int | None
    timed_out: bool
    duration_ms: float
    stdout_tail: str
    stderr_tail: str
    files_changed: list[Change]
    """Up to 200 of the files changed since the fork, with those that git ignores last."""
    files_truncated: bool
    value: Any
    """What a function returned."""
    error: str | None
    """Why the body or the scorer failed, other than by an exit code."""
    sandbox: Box | None = field(repr=False)
    """The branch, if it was kept."""
    lines_added: int | None = None
    """By the branch itself, in the copied folder. None if that cannot be told."""
    lines_removed: int | None = None
    cause: str | None = None
    """Such as not_started, canceled, lost, crashed, out_of_memory, scorer_failed or exec_failed."""
    warning: str | None = None
    """Why the branch may be worse than ok and score say."""
    traceback: str | None = None
    """Of a function or scorer that raised."""


@dataclass(frozen=True)
class ExploreResultOf(Plain, Generic[Box, Branch]):
    outcomes: list[Branch]
    """Best first: by score, and then by speed."""
    winner: Box | None
    """An independent sandbox, which the caller removes. None if no branch could win.

    After a promotion it is the parent, which the end of a with block on this handle leaves alone.
    """
    promoted: bool
    fork_ms: float
    warnings: list[str]
    checkpoint: str | None = None
    """The id of the checkpoint that undoes the promotion."""
    job: str | None = None
    """The id of the job that has every branch's output and patch."""

    def table(self) -> str:
        """Renders the outcomes in the candidates' order, with the winner starred. It is safe for a terminal."""
        rows = [build(_table.Row, vars(o)) for o in sorted(self.outcomes, key=lambda o: o.index)]
        return _table.render(rows, self.winner.name if self.winner else None)
