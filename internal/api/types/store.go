package types

import "time"

// Checkpoint describes a point that a sandbox can be rewound to.
type Checkpoint struct {
	ID      string    `json:"id"`
	Label   string    `json:"label"`
	Created time.Time `json:"created"`
	Durable bool      `json:"durable"`           // it is on disk, and survives a crash
	Error   string    `json:"error,omitempty"`   // why it will never be durable
	Warning string    `json:"warning,omitempty"` // as in ForkResult
	// Automatic marks one that a promotion took. Those are counted apart, and never displace a user's.
	Automatic bool `json:"automatic,omitempty"`
	// Displaced is the id of the older checkpoint that made way. Only the call that takes this one says.
	Displaced string `json:"displaced,omitempty"`
}

// CheckpointOptions configure Checkpoint.
type CheckpointOptions struct {
	Label string `json:"label,omitempty"`
	Wait  bool   `json:"wait,omitempty"` // return only once it is durable
}

// SecretsWarning is what to tell a user who exports or pushes a snapshot.
const SecretsWarning = "a snapshot holds the sandbox's memory, disk and environment, " +
	"and so every secret that the guest has seen"

// Snapshot describes a stored sandbox, which depends on nothing else and can be carried to another host.
type Snapshot struct {
	Name    string    `json:"name"`
	Image   string    `json:"image"`
	Created time.Time `json:"created"`
	CPUs    int       `json:"cpus"`
	Memory  int64     `json:"memory_bytes"`
	Size    int64     `json:"size_bytes"`        // of its memory, disk and images, before sharing and compression
	Stored  int64     `json:"stored_bytes"`      // what it added to the store
	Warning string    `json:"warning,omitempty"` // as in ForkResult
	Error   string    `json:"error,omitempty"`   // why it can only be removed
}

// RestoreOptions configure Restore. The zero value is valid.
type RestoreOptions struct {
	HostPorts []int         `json:"host_ports,omitempty"` // as in Config; added to the snapshot's own
	TTL       time.Duration `json:"-"`
	// Egress and EgressAllow are as in Config. If either is set, they take the place of the snapshot's.
	Egress      string   `json:"egress,omitempty"`
	EgressAllow []string `json:"egress_allow,omitempty"`
	Secrets     []string `json:"secrets,omitempty"` // added to the snapshot's own; an imported one has none
}

// Image describes an image that has been converted for use in sandboxes.
type Image struct {
	Refs    []string  `json:"refs"`
	Digest  string    `json:"digest"` // of the converted image; it can be given wherever a reference can
	Size    int64     `json:"size_bytes"`
	Created time.Time `json:"created"` // when it was stored
}

// RegistryOptions configure a transfer of an image or snapshot. The zero value is valid.
type RegistryOptions struct {
	Login    *Login         `json:"login,omitempty"` // nil uses Docker's configuration and credential helpers
	Progress func(Progress) `json:"-"`               // calls do not overlap
	// PublicOnly is for a reference from someone who is not trusted with this host. The transfer then reaches no
	// address that is closed to guests, whatever names and redirects lead to.
	PublicOnly bool `json:"public_only,omitempty"`
	// KeepPulling lets an image's pull go on when the call that needs it gives up. A later such call joins it.
	KeepPulling bool `json:"keep_pulling,omitempty"`
}

// Login is a registry's credentials. It is never stored, logged or sent to a guest.
type Login struct {
	Username      string `json:"username,omitempty"`
	Password      string `json:"password,omitempty"`
	IdentityToken string `json:"identity_token,omitempty"`
	RegistryToken string `json:"registry_token,omitempty"`
	// Authorities are trusted besides the system's. Certificate is the client's, followed by its key. Both are PEM.
	Authorities string `json:"authorities,omitempty"`
	Certificate string `json:"certificate,omitempty"`
}

// String hides the credentials.
func (Login) String() string { return "[login]" }

// Progress reports on one part of a transfer.
type Progress struct {
	ID    string `json:"id"`    // a layer's digest, a snapshot's name, or a folder
	Stage string `json:"stage"` // downloading, converting, uploading, copying or done
	Done  int64  `json:"done"`
	Total int64  `json:"total"` // bytes; 0 while unknown
}

// PruneOptions configure Prune.
type PruneOptions struct {
	All bool `json:"all,omitempty"` // also remove stopped and failed sandboxes, with their disks and checkpoints
}

// PruneResult says what Prune removed.
type PruneResult struct {
	Sandboxes  []string `json:"sandboxes"`
	Images     []string `json:"images"`
	FreedBytes int64    `json:"freed_bytes"`
}
