package records

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/kosa8-vmm/kosa8/internal/base/atomicfile"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Version is in every JSON document that package sandbox stores.
const Version = 1

// CheckHome reads the version in a home's own record, which it makes if there is none.
func CheckHome(path string) error {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return atomicfile.Write(path, fmt.Appendf(nil, `{"version":%d}`, Version))
	} else if err != nil {
		return err
	}
	return Decode(path, data, new(struct{}))
}

// Decode reads a versioned JSON document.
func Decode(what string, data []byte, into any) error {
	var head struct {
		Version int `json:"version"`
	}
	err := json.Unmarshal(data, &head)
	switch {
	case err != nil:
	case head.Version > Version:
		return fault.New(fault.Incompatible, "%s has version %d, and this kosa8 reads up to %d; upgrade kosa8",
			what, head.Version, Version)
	case head.Version < 1:
		err = errors.New("it has no version")
	default:
		err = json.Unmarshal(data, into)
	}
	if err != nil && fault.CodeOf(err) != fault.Incompatible {
		return fault.New(fault.Corrupt, "%s is damaged: %w", what, err)
	}
	return err
}
