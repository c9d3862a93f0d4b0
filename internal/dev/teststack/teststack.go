// Package teststack is a Compose stack for tests and benchmarks: PostgreSQL, and a web service that shows what it
// holds.
// It runs in a sandbox of testimage.Docker, from whose files its images are made. It holds no locks.
package teststack

import "embed"

// Files go in /workspace, and Compose's program at ComposePath. `sh up.sh` then builds, starts and seeds the stack.
//
//go:embed stack
var Files embed.FS

const (
	// Dir is the folder in Files.
	Dir = "stack"
	// ComposePath is where Docker looks for its compose command.
	ComposePath = "/usr/local/lib/docker/cli-plugins/docker-compose"
	// Query prints the table's columns, its count of rows and the sum of its stock, through the web service.
	Query = "busybox wget -qO- http://127.0.0.1:8080/cgi-bin/stock"
	// Seeded is what Query prints before any migration.
	Seeded = "id,name,stock 10000 50005000"
)
