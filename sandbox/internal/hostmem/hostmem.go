// Package hostmem says how much more memory this process and its helpers may use. It holds no locks.
package hostmem
