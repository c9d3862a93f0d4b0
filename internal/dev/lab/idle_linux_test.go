package lab

import (
	"net"
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyAnIdleDaemonIsStopped(t *testing.T) {
	for status, idle := range map[string]bool{
		`{"running": true, "sandboxes": 0}`:          true,
		`{"running": true, "sandboxes": 1}`:          false,
		`{"running": true, "lab": true}`:             false,
		`{"running": true, "listen": "127.0.0.1:1"}`: false,
		`not JSON`: false,
	} {
		home := t.TempDir()
		listener, err := net.Listen("unix", Home(home).Socket())
		check(t, err)
		defer listener.Close()
		program := filepath.Join(home, "kosa8")
		check(t, os.WriteFile(program, []byte("#!/bin/sh\n: >\"$KOSA8_HOME/$3\"\necho '"+status+"'\n"), 0o700))

		Home(home).stopIdleDaemon(t.Context(), program)
		if _, err := os.Stat(filepath.Join(home, "stop")); (err == nil) != idle {
			t.Errorf("%s: stopped is %t", status, err == nil)
		}
	}
}
