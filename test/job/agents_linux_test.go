//go:build vm

package job

import (
	"crypto/rand"
	"encoding/json"
	"flag"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/dev/testcert"
	"github.com/kosa8-vmm/kosa8/internal/dev/testimage"
	"github.com/kosa8-vmm/kosa8/internal/dev/testterm"
)

var picture = flag.String("picture", "", "write the screen of kosa8 top to this SVG `file`")

// agent asks the model for each step, and commits it. As a real one does, it asks again after a failure.
const agent = `step=1
while :; do
	echo "step $step: asking the model"
	until reply=$(curl -fsS -H "x-api-key: $MODEL_KEY" "$MODEL_URL/$1/$step"); do sleep 1; done
	[ "$reply" != done ] || exit 0
	echo "$reply" >>notes && git add notes && git -c user.name=agent -c user.email=agent@example.com commit -qm "$reply"
	step=$((step + 1))
done
`

// A model demands its present key. It holds every second step back until it is released, and one agent's for ever.
type model struct {
	mu       sync.Mutex
	key      string
	released chan struct{}
}

func (m *model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var step int
	who, number, _ := strings.Cut(r.URL.Path[1:], "/")
	_, _ = fmt.Sscan(number, &step)
	if step == 2 {
		select {
		case <-map[bool]chan struct{}{true: m.released}[who != "rewrite"]:
		case <-r.Context().Done():
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case r.Header.Get("X-Api-Key") != m.key:
		w.WriteHeader(http.StatusUnauthorized)
	case step > map[string]int{"minimal": 2, "tests-first": 3, "rewrite": 9}[who]:
		fmt.Fprint(w, "done")
	default:
		fmt.Fprintf(w, "%s step %d", who, step)
	}
}

// TestLongThreeAgents is the guide's recipe.
func TestLongThreeAgents(t *testing.T) {
	u, first, second := newUser(t), "sk-"+rand.Text(), "sk-"+rand.Text()
	m := &model{key: first, released: make(chan struct{})}
	server := testcert.Serve(t, m, "host.kosa8.internal")
	port, authority := server.URL[strings.LastIndex(server.URL, ":")+1:], u.home+"/company.pem"
	u.env = append(u.env, "SSL_CERT_FILE="+authority)
	u.run("mkdir", "shop")
	u.check(os.WriteFile(authority, testcert.PEM(server), 0o644))
	u.check(os.WriteFile(u.home+"/shop/agent.sh", []byte(agent), 0o644))
	u.run(
		"sh",
		"-ec",
		"cd shop; git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm Start",
	)
	setKey := func(value string, flags ...string) {
		cmd := u.command("kosa8", append([]string{"secret", "set", "MODEL_KEY"}, flags...)...)
		cmd.Stdin = strings.NewReader(value + "\n")
		u.output(cmd)
	}

	u.labUp("--host-port", port)
	setKey(first, "--host", "host.kosa8.internal:"+port)
	u.run(
		"kosa8",
		"sandbox",
		"create",
		"shop",
		"--image",
		testimage.Dev(t),
		"--copy",
		"shop",
		"--memory",
		"512M",
		"--secret",
		"MODEL_KEY",
		"--egress",
		"deny",
		"--allow-host-port",
		port,
		"-e",
		"MODEL_URL=https://host.kosa8.internal:"+port,
	)
	args := []string{"explore", "shop", "-d", "--timeout", "2h", "--score", "git rev-list --count HEAD"}
	for _, who := range []string{"minimal", "tests-first", "rewrite"} {
		args = append(args, "--label", who, "--variant", "sh agent.sh "+who)
	}
	id := u.run("kosa8", args...)

	screen, top := testterm.Open(t, 104, 8), u.command("kosa8", "top")
	top.Stdin, top.Stdout, top.Stderr = screen.Device, screen.Device, screen.Device
	top.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	u.check(top.Start())
	screen.Await(`(?:─ shop-explore-\d+ +[a-z-]+ +running +\d+:\d\d +\d+% .*iB +step 2: asking the model\n.*){3}`)
	if *picture != "" {
		u.check(os.WriteFile(*picture, []byte(screen.SVG()), 0o644))
	}
	screen.Type("\x1b[Bd")
	screen.Await(`^diff --git a/notes`)
	screen.Type("\x1b[F")
	screen.Await(`^\+minimal step 1`)
	screen.Type("ql")
	screen.Await(`^step 1: asking`)
	screen.Type("qk")
	screen.Await(`minimal +running kept`)
	screen.Type("q")
	u.check(top.Wait())

	u.run("kosa8", "daemon", "stop")
	u.run("kosa8-lab", "down")
	u.labUp("--host-port", port)
	setKey(second)
	m.mu.Lock()
	m.key = second
	m.mu.Unlock()
	close(m.released)
	u.expect(u.run("kosa8", "job", "cancel", id, "rewrite"), "canceled shop-explore-")
	u.expect(u.run("kosa8", "job", "wait", id), "canceled ", "tests-first: sh agent.sh", "kept: ")
	var result client.ExploreResult
	u.check(json.Unmarshal([]byte(u.run("kosa8", "job", "result", id, "--json")), &result))
	u.run("kosa8", "apply", *result.Winner, "shop", "--branch", "agent")
	if got := u.run("git", "-C", "shop", "log", "--format=%s", "agent"); got !=
		"tests-first step 3\ntests-first step 2\ntests-first step 1\nStart" {
		t.Errorf("the commits are:\n%s", got)
	}
	u.expect(u.run("kosa8", "job", "diff", id, "rewrite"), "+rewrite step 1")
	u.expect(u.run("kosa8", "sandbox", "ls", "--tree"), "LABEL", "tests-first")
	u.run("kosa8-lab", "down", "--force")
}
