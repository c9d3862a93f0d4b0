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
package sandbox

// A running or paused sandbox has an instance (a machine with its agent and network), and the others have only a
// disk. Only the holder of its state lock changes its state: install gives it an instance, and halt takes it away.
// Removal is final from any state.
//
// Lock order, for this package and its parts in internal:
//
//  1. A parent's state lock, then a branch's. One is held for a whole transition, and may wait for the guest.
//     Commands and file transfers do not take it, so a fork never waits for them.
//  2. The image store's lock file, then images.Pool's mutex, then the registry's.
//  3. Any other mutex. Each is a leaf that guards only fields, though explore holds its own around Events.
