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
	return errors.Join(
		publish(agentproto.AuthorityFile, request.Authority),
		publish(agentproto.BundleFile, request.Others+"\n"+request.Authority),
	)
}
