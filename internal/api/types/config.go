package types

import (
	"io"
	"time"
)

// Config describes a new sandbox. The zero value is valid.
type Config struct {
	// Image is a registry reference, a stored image's digest, oci:DIR, oci-archive:FILE or docker-archive:FILE.
	// The default is the built-in image.
	Image    string          `json:"image,omitempty"`
	Registry RegistryOptions `json:"registry,omitzero"`

	CPUs   int      `json:"cpus,omitempty"`         // default 2
	Memory int64    `json:"memory_bytes,omitempty"` // default 2 GiB; rounded up to 2 MiB
	Disk   int64    `json:"disk_bytes,omitempty"`   // default 16 GiB; rounded up to 2 MiB
	Env    []string `json:"env,omitempty"`          // KEY=VALUE, for every command
	// Secrets names those that the sandbox and its forks may use. Each is a variable that holds a placeholder.
	Secrets []string `json:"secrets,omitempty"`

	// CPUBaseline limits the CPU to x86-64-v2, x86-64-v3 or x86-64-v4, so that a snapshot runs on any such CPU of the
	// same vendor. By default the guest has what the host has.
	CPUBaseline string `json:"cpu_baseline,omitempty"`

	User string `json:"user,omitempty"` // NAME or UID, with an optional :GROUP, in place of the image's
	// Workspace is a second path for /workspace in the main container, and where its commands start.
	Workspace string `json:"workspace,omitempty"`
	// Docker runs the image's dockerd. Create, and Start after a Stop, return once it answers.
	Docker bool `json:"docker,omitempty"`

	// Egress is "any" (the public internet) or "deny". The default is "any", or "deny" if EgressAllow has entries.
	Egress      string   `json:"egress,omitempty"`
	EgressAllow []string `json:"egress_allow,omitempty"` // NAME, *.NAME, address or CIDR, each with an optional :PORT
	HostPorts   []int    `json:"host_ports,omitempty"`   // loopback ports that the guest reaches at host.kosa8.internal
	Ports       []Port   `json:"ports,omitempty"`        // guest ports to publish

	// Exclude has patterns, in the syntax of .gitignore, for what stays out of each Copy's Dir and of every Sync.
	Exclude []string `json:"exclude,omitempty"`

	TTL  time.Duration `json:"-"` // remove the sandbox after this long; 0 is never
	Copy []Copy        `json:"-"` // read in order; Diff, Apply and Sync follow the first

	CopyProgress func(Progress)       `json:"-"` // told how far each large Copy's Dir has come
	CopyWarning  func(warning string) `json:"-"` // told, before a Dir is sent, of what its user may not expect
}

// Copy is a folder to put in a new sandbox. Set either Dir or Tar.
type Copy struct {
	Dir   string    // a folder on the host
	Tar   io.Reader // a tar archive of a folder's contents
	Guest string    // where it goes; default /workspace
	// Origin is the absolute path, without links, of the folder that Tar was made from. It may be empty.
	Origin string
}

// Port leads from a TCP port on the host's loopback address to one in the guest.
type Port struct {
	Host  int `json:"host"` // 0 asks for any free port
	Guest int `json:"guest"`
}
