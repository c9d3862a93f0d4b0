// Package examples holds the programs that the manual shows, each in a folder of its own. It has no code.
package examples
