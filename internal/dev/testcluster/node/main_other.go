//go:build !linux

package main

import "log"

func main() { log.Fatal("a node needs Linux") }
