//go:build vm

package job

import (
	"bufio"
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
)

var project = map[string]string{
	".gitignore": "__pycache__/\n.pytest_cache/\n",
	"stock.py": `import socket


def redis(command: str) -> int:
    with socket.create_connection(("127.0.0.1", 6379)) as server:
        server.sendall(command.encode() + b"\r\n")
        return int(server.makefile().readline()[1:])


def sell(item: str, count: int) -> int:
    return redis(f"INCRBY {item} {count}")
`,
	// It passes only once for each copy of the seeded server, so only if no branch sees another's sale.
	"test_stock.py": `from stock import sell


def test_a_sale_lowers_the_stock():
    assert sell("apples", 3) == 7
`,
}

func TestARealJob(t *testing.T) {
	u := newUser(t)
	image, registryPort := u.devImage()
	shop := filepath.Join(u.home, "shop")
	u.run("git", "init", "-q", shop)
	for name, text := range project {
		u.check(os.WriteFile(filepath.Join(shop, name), []byte(text), 0o644))
	}
	u.run("git", "-C", shop, "add", ".")
	u.run("git", "-C", shop, "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Sell")

	qemu := u.labUp("--host-port", registryPort)
	u.expect(u.onTerminal("kosa8", "sandbox", "create", "shop", "--image", image, "--copy", "shop"),
		"converting", "booting Linux", "starting the image", "created shop")
	// The server is forked only once it has its port, and it keeps its data in memory alone.
	u.run("kosa8", "sandbox", "exec", "shop", "sh", "-ec", `cd /; redis-server --daemonize yes --save ''
		until redis-cli ping; do sleep 0.1; done; redis-cli set apples 10`)

	var result client.ExploreResult
	u.check(json.Unmarshal([]byte(u.run("kosa8", "explore", "shop", "--json", "--timeout", "5m",
		"--variant", `sed -i 's/{count}/{count + 1}/' stock.py && pytest -q`,
		"--variant", `sed -i 's/INCRBY/DECRBY/' stock.py && pytest -q`,
		"--variant", `sed -i 's/INCRBY {item} {count}/DECR {item}/' stock.py && pytest -q`)), &result))
	if len(result.Branches) != 3 || result.Winner == nil {
		t.Fatalf("got %+v", result)
	}
	for _, branch := range result.Branches {
		u.expect(branch.StdoutTail, []string{"assert 14 == 7", "1 passed", "assert 9 == 7"}[branch.Index-1])
	}
	for name, want := range map[string]string{"shop": "10", *result.Winner: "7"} {
		if got := u.run("kosa8", "sandbox", "exec", name, "redis-cli", "get", "apples"); got != want {
			t.Errorf("%s has %s apples, want %s", name, got, want)
		}
	}

	u.run("kosa8", "apply", *result.Winner, "shop")
	fixed, err := os.ReadFile(filepath.Join(shop, "stock.py"))
	u.check(err)
	status := u.run("git", "-C", shop, "status", "--porcelain", "--ignored")
	if status != "M stock.py" || string(fixed) != strings.Replace(project["stock.py"], "INCRBY", "DECRBY", 1) {
		t.Errorf("git status is %q, and stock.py is:\n%s", status, fixed)
	}

	u.expect(u.onTerminal("kosa8", "snapshot", "create", "shop", "seeded"), "storing image", "created snapshot")

	u.killLab(qemu)
	u.labUp()
	u.expect(u.run("kosa8", "sandbox", "ls"), "shop")
	u.run("kosa8-lab", "down")
	u.expect(u.run("kosa8", "daemon", "status"), "not running")
}

func (u *user) devImage() (image, registryPort string) {
	image = testimage.Registry(u.T, testimage.Dev(u.T))
	_, registryPort, err := net.SplitHostPort(strings.Split(image, "/")[0])
	u.check(err)
	return image, registryPort
}

// killLab checks that the command under way, and every later one, says what happened.
func (u *user) killLab(qemu int) {
	says := []string{"the lab died", "signal: killed", "kosa8-lab up"}
	var stderr strings.Builder
	underWay := u.command("kosa8", "sandbox", "exec", "shop", "sh", "-c", "sync; echo started; sleep 1000")
	underWay.Stderr = &stderr
	stdout, err := underWay.StdoutPipe()
	u.check(err)
	u.check(underWay.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	u.check(err)
	u.check(syscall.Kill(qemu, syscall.SIGKILL))
	if underWay.Wait() == nil {
		u.Error("a command succeeded though its lab died")
	}
	u.expect(stderr.String(), says...)

	for _, line := range []string{
		"sandbox ls", "sandbox create new", "daemon status", "daemon start", "daemon run", "doctor",
	} {
		said, err := u.command("kosa8", strings.Fields(line)...).CombinedOutput()
		if err == nil {
			u.Errorf("kosa8 %s succeeded", line)
		}
		u.expect(strings.Join(strings.Fields(string(said)), " "), says...)
	}
	if _, err := os.Stat(u.home + "/.kosa8/daemon.log"); err == nil {
		u.Error("a daemon started outside the lab")
	}
}
