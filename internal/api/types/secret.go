package types

import (
	"strings"
	"time"
	"unicode"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Secret describes a value that stays on the host, and that the gateway puts into requests to its hosts.
type Secret struct {
	Name    string    `json:"name"`
	Hosts   []string  `json:"hosts"` // each HOST:PORT
	Updated time.Time `json:"updated"`
}

// MaxSecret is the length of the longest value, in bytes.
const MaxSecret = 16 << 10

// CheckSecretValue refuses what no header can hold. It does not quote it.
func CheckSecretValue(value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return fault.New(fault.Invalid, "the secret's value is empty")
	case len(value) > MaxSecret:
		return fault.New(fault.Invalid, "the secret's value is over %d KiB", MaxSecret>>10)
	case strings.ContainsFunc(value, unicode.IsControl):
		return fault.New(fault.Invalid,
			"the secret's value has a line break or another control character, which no header can hold")
	}
	return nil
}
