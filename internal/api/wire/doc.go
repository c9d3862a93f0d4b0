// Package wire is what the daemon and its Go client agree on: the routes, their JSON types, the framing of streams
// and the files in a home. docs/api.md describes the protocol. Its one lock, in Conn, is a leaf.
package wire

// API is the version in every path. It changes only if a program built for it would stop working.
const API = 1

const (
	// VersionHeader carries the daemon's release in every response.
	VersionHeader = "Kosa8-Version"
	// PhaseHeader asks to hear of a call's slow phases, and names one in an interim response.
	PhaseHeader = "Kosa8-Phase"
	// Protocol is what a stream's Upgrade header names.
	Protocol = "kosa8-stream"
)

// Limits, in bytes.
const (
	MaxRequest = 16 << 20  // a request's JSON, or any other frame from a client
	MaxResult  = 512 << 20 // a result's JSON, or any other frame from the daemon
	MaxValue   = 1 << 20   // what a callback returns
	MaxChunk   = 256 << 10 // one frame of input or output
	Window     = 1 << 20   // input that the daemon has yet to acknowledge
)

// MaxCopies is how many folders one create can copy in.
const MaxCopies = 64
