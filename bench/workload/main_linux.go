// Command workload runs inside the benchmark's guests: in a sandbox as a command, and under QEMU
// as init, where it takes the same commands line by line from the serial port.
package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

const (
	mebibyte = 1 << 20
	ramDir   = "/ram"
	ramFile  = ramDir + "/data"
)

func main() {
	if os.Getpid() == 1 && os.Getenv("workload_init") != "" {
		fmt.Println("error:", serve())
		return
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "workload:", err)
		os.Exit(1)
	}
}

// run does VERB MEBIBYTES [WHERE], and prints how many seconds that took.
func run(args []string) error {
	args = append(args, "", "", "")
	count, _ := strconv.Atoi(args[1]) // "nothing" takes none
	// A mapping is aligned, as O_DIRECT needs.
	block, err := unix.Mmap(-1, 0, mebibyte, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(block) }()
	verb := verbs[args[0]]
	if verb == nil {
		return fmt.Errorf("unknown verb %q", args[0])
	}
	for i := 0; count > 0 && i < len(block); i += 512 {
		block[i] = byte(i>>9) | 1 // no page is zero, which a migration would skip
	}
	start := time.Now()
	if err := verb(block, count, args[2]); err != nil {
		return err
	}
	fmt.Printf("took %.9f\n", time.Since(start).Seconds())
	return nil
}

var verbs = map[string]func(block []byte, count int, where string) error{
	"nothing": func([]byte, int, string) error { return nil },
	"fill": func(block []byte, count int, _ string) error {
		if os.Mkdir(ramDir, 0o755) == nil {
			if err := unix.Mount("ram", ramDir, "tmpfs", 0, "size=100%"); err != nil {
				return err
			}
		}
		return eachMebibyte(ramFile, os.O_WRONLY|os.O_CREATE, count, block, (*os.File).WriteAt)
	},
	"allocate": func(_ []byte, count int, _ string) error {
		memory, err := unix.Mmap(
			-1,
			0,
			count*mebibyte,
			unix.PROT_READ|unix.PROT_WRITE,
			unix.MAP_PRIVATE|unix.MAP_ANONYMOUS,
		)
		for at := 0; at < len(memory); at += os.Getpagesize() {
			memory[at] = 1
		}
		return err // it is freed when the process ends
	},
	"age": func(block []byte, count int, _ string) error {
		return eachMebibyte(ramFile, os.O_WRONLY, count, block[:1], (*os.File).WriteAt)
	},
	"write": func(block []byte, count int, path string) error {
		return eachMebibyte(path, os.O_WRONLY|os.O_CREATE|unix.O_DIRECT, count, block, (*os.File).WriteAt)
	},
	"read": func(block []byte, count int, path string) error {
		return eachMebibyte(path, os.O_RDONLY|unix.O_DIRECT, count, block, (*os.File).ReadAt)
	},
	"send": func(block []byte, count int, address string) error {
		return exchange(address, block, count, 0)
	},
	"receive": func(block []byte, count int, address string) error {
		return exchange(address, block, 0, count)
	},
}

func eachMebibyte(path string, flags, count int, data []byte, do func(*os.File, []byte, int64) (int, error)) error {
	file, err := os.OpenFile(path, flags, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	for i := range int64(count) {
		if _, err := do(file, data, i*mebibyte); err != nil {
			return err
		}
	}
	return nil
}

// exchange tells the server how much goes each way, and ends when the server has had all of ours.
func exchange(address string, block []byte, send, receive int) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = fmt.Fprintln(conn, send, receive)
	for i := 0; i < send && err == nil; i++ {
		_, err = conn.Write(block)
	}
	for i := 0; i < receive && err == nil; i++ {
		_, err = io.ReadFull(conn, block)
	}
	if err == nil {
		_, err = io.ReadFull(conn, block[:1])
	}
	return err
}

func serve() error {
	err := errors.Join(os.MkdirAll("/dev", 0o755), os.Mkdir("/workspace", 0o755),
		unix.Mount("dev", "/dev", "devtmpfs", 0, ""), initramfs.LoadModules())
	if err != nil {
		return err
	}
	if card, err := netlink.LinkByName("eth0"); err == nil {
		address := &netlink.Addr{IPNet: &net.IPNet{IP: net.IPv4(10, 0, 2, 15), Mask: net.CIDRMask(24, 32)}}
		err := errors.Join(netlink.AddrAdd(card, address), netlink.LinkSetUp(card),
			unix.Mount("/dev/vda", "/workspace", "ext4", 0, "no_prefetch_block_bitmaps"))
		if err != nil {
			return err
		}
	}
	fmt.Println("took 0")
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		if err := run(strings.Fields(lines.Text())); err != nil {
			return err
		}
	}
	return io.EOF
}
