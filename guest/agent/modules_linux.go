package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"

	"github.com/u-root/u-root/pkg/kmodule"
	"golang.org/x/sys/unix"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
)

const (
	modulesDir = "/lib/modules"
	// modprobePath is a link to the agent's program, which the kernel runs when it wants a module.
	modprobePath = "/modprobe"
)

// loadModules loads the modules that every sandbox needs.
func loadModules() error {
	order, err := os.ReadFile(modulesDir + "/order")
	if err != nil {
		return err
	}
	if err := load(modulesDir, strings.Fields(string(order))); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(modulesDir), os.Symlink("/init", modprobePath)) // the files take RAM
}

// modprobe loads what the kernel asks for by name or alias.
func modprobe(wanted string) error {
	index, err := os.ReadFile(agentproto.SpareModules + "/index")
	if err != nil {
		return err
	}
	wanted = strings.ReplaceAll(wanted, "-", "_")
	for line := range strings.Lines(string(index)) {
		pattern, files, _ := strings.Cut(line, " ")
		if match, _ := path.Match(pattern, wanted); match {
			return load(agentproto.SpareModules, strings.Fields(files))
		}
	}
	return fmt.Errorf("module %s: %w", wanted, fs.ErrNotExist)
}

func load(dir string, files []string) error {
	for _, name := range files {
		module, _, _ := strings.Cut(name, ".")
		if state, _ := os.ReadFile("/sys/module/" + module + "/initstate"); string(state) == "live\n" {
			continue
		}
		file, err := os.Open(dir + "/" + name)
		if err != nil {
			return err
		}
		err = kmodule.FileInit(file, "", 0)
		file.Close()
		// ENODEV comes from a module that accelerates something with instructions which this CPU lacks.
		if err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("loading module %s: %w", name, err)
		}
	}
	return nil
}
