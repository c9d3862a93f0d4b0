// Package layout holds only tests, which check the module's imports and its public names. It holds no locks.
package layout
