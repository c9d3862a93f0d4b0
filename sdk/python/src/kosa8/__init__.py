"""Fork a Linux microVM, try one approach in each copy, and keep the winner.

The daemon is found through KOSA8_HOME, or KOSA8_HOST and KOSA8_TOKEN. A local one is started when it is needed.
kosa8.aio has the same calls for asyncio.
"""

from ._candidate import Candidate
from ._errors import ErrorCode, Kosa8Error
from ._filesystem import Filesystem
from ._job import list_jobs
from ._sandbox import ExploreResult, Job, Outcome, Sandbox, list_sandboxes, list_snapshots, remove_snapshot
from ._types import (
    ApplyResult,
    Change,
    Checkpoint,
    Comparison,
    ExecResult,
    FileChange,
    JobBranch,
    JobInfo,
    Port,
    SandboxInfo,
    Snapshot,
    SyncResult,
)

__all__ = [
    "ApplyResult",
    "Candidate",
    "Change",
    "Checkpoint",
    "Comparison",
    "ErrorCode",
    "ExecResult",
    "ExploreResult",
    "FileChange",
    "Filesystem",
    "Job",
    "JobBranch",
    "JobInfo",
    "Kosa8Error",
    "Outcome",
    "Port",
    "Sandbox",
    "SandboxInfo",
    "Snapshot",
    "SyncResult",
    "list_jobs",
    "list_sandboxes",
    "list_snapshots",
    "remove_snapshot",
]
