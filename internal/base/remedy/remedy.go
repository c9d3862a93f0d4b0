// Package remedy words advice so that it tells the user to run only programs that this machine has. It holds no locks.
package remedy

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

func has(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}

// AsRoot says how to run a command that needs root. "sudo " marks the part of it that does.
func AsRoot(command string) string {
	if has("sudo") {
		return "run `" + command + "`"
	}
	return "as root, run `" + strings.Replace(command, "sudo ", "", 1) + "`"
}

// JoinKVM says how to get the right to open /dev/kvm.
func JoinKVM() string {
	if has("sudo") && (has("usermod") || has("/usr/sbin/usermod")) {
		return "run `sudo usermod -aG kvm $USER` and log in again"
	}
	return "have root add you to the group kvm, and log in again"
}

// Setup says how to get a guest bundle.
func Setup() string {
	if has("apt-get") {
		return "run `kosa8 setup`"
	}
	return "run `kosa8 setup --mirror URL`, with the URL of a Debian mirror"
}

// Lab says how to run a command of kosa8-lab, which may be on PATH, beside this program or nowhere.
func Lab(command string) string {
	self, _ := os.Executable() // without it, PATH remains
	for _, program := range []string{"kosa8-lab", filepath.Join(filepath.Dir(self), "kosa8-lab")} {
		if has(program) {
			return "run `" + program + " " + command + "`"
		}
	}
	return "install kosa8-lab and give it the command `" + command + "`"
}

// TryLab is a sentence that offers the lab in place of a hypervisor, or "" where there can be no lab.
func TryLab() string {
	if runtime.GOOS != "linux" {
		return ""
	}
	steps := Lab("up")
	if !has("apt-get") && os.Getenv("KOSA8_MIRROR") == "" {
		steps = "set KOSA8_MIRROR to the URL of a Debian mirror, then " + steps
	}
	if !has(map[string]string{"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}[runtime.GOARCH]) {
		steps = "install QEMU, then " + steps
	}
	return "To try kosa8 without it, " + steps + ", which emulates a host that has KVM"
}
