package agent

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

// runcName is the name under which the agent's program stands in front of Docker's runc, in a sandbox with secrets.
const runcName = "runc"

// wrapRunc has an inner container trust the gateway, and hands over to the real runc.
func wrapRunc(args []string) error {
	for i, flag := range args[:len(args)-1] {
		var err error
		switch flag {
		case "--bundle", "-b":
			err = rewrite(args[i+1]+"/config.json", trustInContainer)
		case "--process", "-p":
			err = rewrite(args[i+1], trustInProcess)
		}
		if err != nil {
			return err
		}
	}
	env := os.Environ()
	if err := os.Setenv("PATH", strings.ReplaceAll(os.Getenv("PATH"), agentproto.RuncDir+":", "")); err != nil {
		return err
	}
	real, err := exec.LookPath(runcName)
	if err != nil {
		return err
	}
	return syscall.Exec(real, args, env)
}

type object = map[string]any

func rewrite(path string, change func(object)) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	spec := object{}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber() // limits take all 64 bits
	if err := decoder.Decode(&spec); err != nil {
		return err
	}
	change(spec)
	if data, err = json.Marshal(spec); err != nil {
		return err
	}
	return os.WriteFile(path, data, 0o600)
}

func trustInContainer(spec object) {
	if process, ok := spec["process"].(object); ok {
		trustInProcess(process)
	}
	mounts, _ := spec["mounts"].([]any)
	spec["mounts"] = append(mounts,
		object{"destination": identityDir, "source": identityDir, "type": "bind", "options": []string{"bind", "ro"}})
}

func trustInProcess(process object) {
	env, _ := process["env"].([]any)
	for _, pair := range agentproto.TrustEnv() {
		name, _, _ := strings.Cut(pair, "=")
		if !slices.ContainsFunc(env, func(set any) bool {
			text, _ := set.(string)
			return strings.HasPrefix(text, name+"=")
		}) {
			env = append(env, pair)
		}
	}
	process["env"] = env
}
