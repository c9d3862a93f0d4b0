//go:build !(linux && amd64)

package main

import "errors"

func bootLimit(int64) (bareGuest, error) { return nil, errors.New("the bare guest needs x86-64 Linux") }
