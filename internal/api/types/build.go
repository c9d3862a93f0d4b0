package types

import "io"

// DefaultBuilder is the image that builds Dockerfiles, unless another is named.
const DefaultBuilder = "quay.io/buildah/stable"

// BuildOptions configure BuildImage. Set either File, or Text and Tar.
type BuildOptions struct {
	File string `json:"-"` // a Dockerfile on the host
	Dir  string `json:"-"` // its context, less what .dockerignore names; default File's folder

	Text string    `json:"dockerfile"` // a Dockerfile's contents
	Tar  io.Reader `json:"-"`          // a tar archive of the context's contents
	// Origin names the project, and builds with the same one share a cache. With File it is the context's path.
	Origin string `json:"origin,omitempty"`

	Name   string   `json:"name,omitempty"` // for the stored image, which otherwise has only its digest
	Args   []string `json:"args,omitempty"` // KEY=VALUE, for ARG
	Target string   `json:"target,omitempty"`

	// Builder is an image with buildah and sh, in any form that Config.Image takes. Registry is for its pull alone.
	Builder  string          `json:"builder,omitempty"`
	Registry RegistryOptions `json:"registry,omitzero"`

	// These are the builder's, as in Config.
	CPUs        int      `json:"cpus,omitempty"`
	Memory      int64    `json:"memory_bytes,omitempty"`
	Egress      string   `json:"egress,omitempty"`
	EgressAllow []string `json:"egress_allow,omitempty"`
	HostPorts   []int    `json:"host_ports,omitempty"`

	Output io.Writer `json:"-"` // gets what the builder prints, unfiltered
}
