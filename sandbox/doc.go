// Package sandbox creates Linux microVMs from OCI images, runs commands in them, and forks, checkpoints and
// explores them, all as plain calls in the caller's process. [Open] returns the [Manager] of a home folder.
// Every method is safe for concurrent use, and [ErrorCode] classifies every error.
//
// # States
//
//	Create, Fork, Restore ──▶ running ◀──Resume── paused
//	                            ▲ │ ────Pause───▶   │
//	              Start, Rewind │ ▼ Stop, or a crash ▼
//	                          stopped, failed
//
// A running or paused sandbox has an instance (a machine with its agent and network), and the others have only
// a disk. Only the holder of a sandbox's turn changes its state: sandbox.install gives it an instance, and
// sandbox.halt takes it away. Removal is final from any state.
//
// # Lock order
//
// A parent's turn, a branch's turn, Manager.mu, sandbox.mu. A turn is held for a whole transition and may wait
// for the guest. The two mutexes guard fields only, and are never held across I/O. Commands and file transfers
// take no turn, so a fork never waits for them. Every other mutex is a leaf.
package sandbox
