package daemon

import (
	"os"
	"path/filepath"

	"github.com/kosa8-vmm/kosa8/internal/base/confine"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Confinement is what Confine has done. The zero value is nothing.
type Confinement struct {
	wanted   bool
	landlock int
}

// Confine keeps the whole process to its home, the guest bundle and the files given, unless $KOSA8_CONFINE is off.
// It may start the program afresh, so call it before anything that must happen only once. Run completes it.
func Confine(files ...string) (Confinement, error) {
	switch value := os.Getenv("KOSA8_CONFINE"); value {
	case "off":
		return Confinement{}, nil
	case "", "on":
	default:
		return Confinement{}, fault.New(fault.Invalid, "KOSA8_CONFINE is %q; it must be on or off", value)
	}
	home, err := makeHome("")
	if err != nil {
		return Confinement{}, err
	}
	files = append(files, os.Getenv("KOSA8_BUNDLE"))
	if program, err := os.Executable(); err == nil {
		files = append(files, filepath.Join(program, "../../share/kosa8")) // an upgrade replaces the bundle in it
	}
	abi, err := confine.Files(confine.Access{Home: home, Read: files})
	return Confinement{true, abi}, explainConfinement(err)
}

// complete comes once the socket is made.
func (c Confinement) complete() (seccomp bool, err error) {
	if c.wanted {
		seccomp, err = confine.Calls()
	}
	return seccomp, explainConfinement(err)
}

func explainConfinement(err error) error {
	if err != nil {
		return fault.New(fault.Unavailable, "cannot confine the daemon: %w; KOSA8_CONFINE=off runs it without", err)
	}
	return nil
}
