// Package confine takes from the calling process, for good, the files and system calls that a daemon has no use for.
// Outside Linux it does nothing. It holds no locks.
package confine

// Access lists the files and folders that stay within reach, besides the system's own few. Those that are missing are
// left out.
type Access struct {
	Home string   // to read and write
	Read []string // to read only
}
