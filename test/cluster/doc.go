// Package cluster holds only tests, which run explore --cluster on a real Kubernetes, as a new user would. It holds no
// locks.
package cluster
