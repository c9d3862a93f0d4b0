"""Fork a Linux microVM, try one approach in each copy, and keep the winner.

The daemon is found through KOSA8_HOME, or KOSA8_HOST and KOSA8_TOKEN. A local one is started when it is needed.
"""

from ._errors import ErrorCode, Kosa8Error
from ._filesystem import Filesystem
from ._sandbox import Candidate, ExploreResult, Outcome, Sandbox, list_sandboxes, list_snapshots, remove_snapshot
from ._types import Change, Checkpoint, ExecResult, Port, SandboxInfo, Snapshot

__all__ = [
    "Candidate",
    "Change",
    "Checkpoint",
    "ErrorCode",
    "ExecResult",
    "ExploreResult",
    "Filesystem",
    "Kosa8Error",
    "Outcome",
    "Port",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "list_sandboxes",
    "list_snapshots",
    "remove_snapshot",
]
