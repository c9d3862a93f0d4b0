// Package e2e tests the front ends from outside, with the built programs, one real daemon and real guests. Its tests
// need the build tag vm, and `make build bundle` first. It holds no locks.
package e2e
