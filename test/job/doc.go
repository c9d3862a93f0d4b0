// Package job does what the README shows, as a new user would: with the installed command, an empty home, a lab and a
// real image. Its test needs the build tag vm, and `make build bundle images` first.
package job
