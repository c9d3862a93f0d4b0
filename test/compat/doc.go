// Package compat holds only tests. They build the last release from git history, and check that programs written
// against it, and what it stored, work with today's code. See docs/compatibility.md.
package compat
