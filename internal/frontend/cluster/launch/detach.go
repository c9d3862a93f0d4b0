package launch

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"syscall"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/frontend/cluster/exchange"
)

// FollowCommand is the only argument of a process that is to call Follow.
const FollowCommand = "follow"

const following = "following"

// detach leaves the Job to a new process. The daemon cannot follow it, being kept from the user's files and programs.
func (r *run) detach() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	handed, err := json.Marshal(r.state)
	if err != nil {
		return err
	}
	cmd := exec.Command(self, FollowCommand)
	cmd.Stdin, cmd.ExtraFiles = bytes.NewReader(handed), local.CloseInherited()
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	answer, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	if said, _ := io.ReadAll(answer); string(said) != following {
		return fault.New(fault.Unavailable, "cannot follow the Job in the background (%v): %s", cmd.Wait(), said)
	}
	return cmd.Process.Release()
}

// Follow sees a detached explore to its end. It closes out once it has taken over, or has said there why it cannot.
func Follow(ctx context.Context, in io.Reader, out io.WriteCloser) error {
	// If its daemon never comes back, it does not wait for ever.
	ctx, cancel := context.WithTimeout(ctx, exchange.Life)
	defer cancel()
	r := &run{notice: func(string) {}, tally: func(string) {}}
	daemon, err := client.New(client.Options{NoStart: true})
	if err == nil {
		err = json.NewDecoder(in).Decode(&r.state)
	}
	if err == nil {
		err = r.connect(ctx, daemon)
	}
	if err != nil {
		_, _ = io.WriteString(out, err.Error())
		return err
	}
	_, _ = io.WriteString(out, following)
	out.Close()
	ctx, leave := context.WithCancelCause(ctx)
	defer leave(nil)
	return only(r.follow(ctx, r.attend(ctx, leave)))
}
