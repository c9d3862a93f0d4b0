//go:build vm && linux

package vmm

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

// The test binary is also the guest's init. This file is that half: it answers one line on each
// vsock connection.

const (
	guestPort = 7000
	guestFlag = "kosa8_test_guest=1" // reaches init's environment from the kernel command line
)

func isTestGuest() bool { return os.Getpid() == 1 && os.Getenv("kosa8_test_guest") == "1" }

func runTestGuest() error {
	for _, mount := range [][2]string{{"devtmpfs", "/dev"}, {"proc", "/proc"}, {"sysfs", "/sys"}} {
		if err := os.MkdirAll(mount[1], 0o755); err != nil {
			return err
		}
		if err := unix.Mount(mount[0], mount[1], mount[0], 0, ""); err != nil {
			return err
		}
	}
	if err := initramfs.LoadModules(); err != nil {
		return err
	}
	listener, err := vsock.Listen(guestPort, nil)
	if err != nil {
		return err
	}
	fmt.Println(guestReady)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			input := bufio.NewReader(conn)
			line, _ := input.ReadString('\n')
			verb, arg, _ := strings.Cut(strings.TrimSuffix(line, "\n"), " ")
			if err := answer(verb, arg, input, conn); err != nil {
				fmt.Fprint(conn, "error: ", err)
			}
		}()
	}
}

const guestReady = "the test guest is listening"

var guestCounter atomic.Int64

func answer(verb, arg string, input io.Reader, output io.Writer) (err error) {
	switch verb {
	case "add":
		n, _ := strconv.ParseInt(arg, 10, 64)
		_, err = fmt.Fprint(output, guestCounter.Add(n))
	case "blocks":
		err = answerAboutBlocks(arg, output)
	case "echo":
		_, err = io.Copy(output, input)
	case "sum":
		hash := sha256.New()
		_, err = io.Copy(hash, input)
		fmt.Fprintf(output, "%x", hash.Sum(nil))
	case "clock":
		var now unix.Timespec
		err = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
		fmt.Fprint(output, time.Duration(now.Nano()))
	case "sh":
		var text bytes.Buffer
		command := exec.Command("/busybox", "sh", "-c", arg)
		command.Stdout, command.Stderr = &text, &text
		err = command.Run()
		_, _ = output.Write(text.Bytes())
	default:
		err = fmt.Errorf("unknown verb %q", verb)
	}
	return err
}
