// Package agent is PID 1 of a kosa8 guest. It brings the machine up, runs containers and commands for the host, and
// keeps them frozen across a fork.
//
// The machine may be forked between any two instructions. In the copy every connection is then found reset, so a lost
// connection never kills a command, and never leaves a half-written file in place of a whole one.
//
// Every page that a copy touches costs it a fault in the host. So the way from a wake to a command's output allocates
// little and starts no process but the command, and an idle agent has no timer.
//
// Lock order: registry.lifecycle, gate.mu, registry.mu, container.mu, then any one of the other locks.
package agent

import "errors"

var errNotAGuest = errors.New("this program runs only as PID 1 of a kosa8 guest; use the kosa8 command")
