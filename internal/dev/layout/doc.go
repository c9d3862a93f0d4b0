// Package layout holds only tests, which check the direction of the module's imports. It holds no locks.
package layout
