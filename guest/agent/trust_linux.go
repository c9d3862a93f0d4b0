package agent

import (
	"errors"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// trust publishes certificates to every container.
func trust(_ *call, request *agentproto.Trust) error {
	publish := func(path, text string) error {
		return errors.Join(atomicfile.WriteNoSync(path, []byte(text)), os.Chmod(path, 0o644))
	}
	// In every container with an init of ours, this is the agent's program.
	_ = os.Mkdir(agentproto.RuncDir, 0o755)
	if err := os.Symlink("/proc/1/exe", agentproto.RuncDir+"/"+runcName); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return errors.Join(
		publish(agentproto.AuthorityFile, request.Authority),
		publish(agentproto.BundleFile, request.Others+"\n"+request.Authority),
	)
}
