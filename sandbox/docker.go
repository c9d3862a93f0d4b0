package sandbox

import (
	"context"
	"strings"
	"time"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/phase"
	"github.com/kosa8-vmm/kosa8/internal/base/termtext"
	"github.com/kosa8-vmm/kosa8/internal/guest"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	dockerStartTimeout = 3 * time.Minute
	dockerStopTimeout  = 30 * time.Second
	notFoundStatus     = 127
)

// startDockerScript first clears what an earlier boot left in /var/run, which is on the disk. The log is beside
// Docker's data, where it does not count as a change. The socket goes to the sandbox's user, who owns the workspace.
const startDockerScript = `
command -v dockerd >/dev/null && command -v docker >/dev/null || exit 127
rm -rf /var/run/docker /var/run/docker.pid /var/run/docker.sock /var/run/containerd
mkdir -p /var/lib/docker
PATH=$1$PATH dockerd >/var/lib/docker/dockerd.log 2>&1 &
until [ -S /var/run/docker.sock ] && docker -H unix:///var/run/docker.sock version >/dev/null 2>&1; do
	kill -0 $! 2>/dev/null || { tail -n 8 /var/lib/docker/dockerd.log; exit 1; }
	sleep 0.05
done
chown "$(stat -c %u ` + guest.Workspace + `)" /var/run/docker.sock`

// stopDockerScript lets dockerd stop its containers while containerd is still there.
const stopDockerScript = `pid=$(cat /var/run/docker.pid) && kill "$pid" &&
while kill -0 "$pid"; do sleep 0.05; done`

// startDocker returns once dockerd answers.
func (s *sandbox) startDocker(ctx context.Context) error {
	phase.Begin(ctx, "starting Docker")
	r, wrappers, output := s.record(), "", termtext.NewTail(2<<10)
	if len(r.Rules.Secrets) > 0 {
		wrappers = agentproto.RuncDir + ":"
	}
	exit, err := s.Exec(ctx, Command{
		Args: []string{"sh", "-c", startDockerScript, "sh", wrappers}, User: "0", Dir: "/",
		Timeout: dockerStartTimeout, Stdout: output, Stderr: output,
	})
	switch {
	case err != nil || exit.Code == 0:
		return err
	case exit.Code == notFoundStatus:
		return fault.New(fault.Invalid, "the image %s lacks dockerd, docker or sh; use one that has them, "+
			"such as docker:dind, or Debian with its docker.io package", r.Image)
	case exit.TimedOut:
		return fault.New(fault.Timeout, "dockerd did not answer within %v; give the sandbox more memory or CPUs",
			dockerStartTimeout)
	}
	return fault.New(fault.GuestFailed, "dockerd did not start; its log ends:\n%s",
		termtext.Block(strings.TrimSpace(output.String()+exit.Warning)))
}

// stopDocker does what it can. The shutdown that follows ends whatever is left.
func (i *instance) stopDocker(ctx context.Context) {
	_ = i.stream(ctx, func(ctx context.Context) error {
		_, err := i.agent.Exec(ctx, guest.Command{
			Args: []string{"sh", "-c", stopDockerScript}, User: "0", Dir: "/", Timeout: dockerStopTimeout,
		})
		return err
	})
}
