// Package agentproto defines what the host and the guest agent say to each other.
//
// The host opens one vsock connection for each request, and is the first to close it. A connection carries frames: a
// Request, then any stream frames in either direction, then a Reply or a Failure. The exception is the control
// connection, which stays open for a series of OpWake, OpHold and OpRelease.
//
// A stored snapshot keeps its agent for ever, so numbers here are never reused. Readers skip the fields and frames that
// they do not know, and an agent answers an unknown Op with fault.Incompatible. A new option that an old agent must not
// overlook therefore needs a new Op.
//
// The only lock is each Conn's write lock, and nothing is taken under it.
package agentproto

import "strings"

// Version counts changes that adding an Op or a field cannot express.
const Version = 1

// Facts about the guest that both ends rely on.
const (
	// Port is the vsock port on which the agent listens.
	Port = 1024
	// GuestFlag is the word on the kernel command line without which the agent refuses to run.
	GuestFlag = "kosa8.guest=1"
	// MainContainer is the id of the container that commands use by default.
	MainContainer = "main"
	// Workspace is the folder that all containers share.
	Workspace = "/workspace"
	// AuthorityFile and BundleFile are where every container finds what OpTrust sent.
	AuthorityFile = "/run/kosa8/authority.pem"
	BundleFile    = "/run/kosa8/ca-bundle.pem"
	// RuncDir, first in dockerd's PATH, has inner containers trust those too.
	RuncDir = "/run/kosa8/docker"
	// SpareModules is the folder of the initramfs with the modules that are loaded when first needed. Each line of its
	// file "index" has a pattern for a name or alias, with '_' for '-', and then the files to load in turn.
	SpareModules = "/lib/spare-modules"
	// MaxImages is the number of slots on the image disk.
	MaxImages = 254
	// MaxContainers is how many containers, running or not, a guest may have.
	MaxContainers = 256
	// SlotSize is the distance between two slots on the image disk.
	SlotSize int64 = 64 << 30
)

// TrustEnv points programs to AuthorityFile and BundleFile.
func TrustEnv() []string {
	env := []string{"NODE_EXTRA_CA_CERTS=" + AuthorityFile}
	for name := range strings.FieldsSeq(
		"SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE PIP_CERT AWS_CA_BUNDLE") {
		env = append(env, name+"="+BundleFile)
	}
	return env
}

// SlotOffset returns where a slot starts. The first stretch stays empty, so the kernel finds no partition table.
func SlotOffset(slot int) int64 { return int64(slot+1) * SlotSize }

// InputWindow is how many Data frames the host may have sent to a command without a Credit for them. It lets the agent
// always read on, so that a signal is never stuck behind input that the command does not take.
const InputWindow = 8

// Kind says what a frame holds.
type Kind uint8

// The kinds of frame.
const (
	Request Kind = iota + 1 // a Header
	Reply                   // the Op's answer; ends the request
	Failure                 // an Error; ends the request
	Data                    // bytes of stdin, stdout, a file or an archive
	Stderr                  // bytes of stderr
	End                     // the sender has no more Data
	Credit                  // the command took one Data frame
	Signal                  // a Kill, for the connection's command
	Resize                  // a Window, for the connection's terminal
	Started                 // a Start, before a task's output
)

// Op names a request.
type Op uint16

// The requests, with the message that each carries and the one that answers it.
const (
	OpHello Op = iota + 1 // answered by Hello
	OpWake                // Wake
	OpHold
	OpRelease     // has no answer
	OpSetIdentity // Identity
	OpSetClock    // Clock
	OpMount
	OpSync
	OpShutdown        // Shutdown
	OpStartContainer  // Container
	OpListContainers  // answered by ContainerList
	OpKillContainer   // Kill
	OpRemoveContainer // Target
	OpLogs            // Logs; sends Data and Stderr
	OpExec            // Command; streams both ways; answered by Exit
	OpReadFile        // Target; sends Data
	OpWriteFile       // WriteFile; takes Data
	OpStat            // Target; answered by FileInfo
	OpCopyIn          // CopyIn; takes Data
	OpCopyOut         // Target; sends Data
	OpDialTCP         // Dial; after the Reply both ends send Data and End
	OpChanges         // ListChanges; answered by ChangeList
	OpStopTracking
	OpDiff       // Diff; sends Data
	OpSyncAbove  // SyncAbove
	OpDiffWanted // Diff; takes Data, and then sends Data
	OpSurvey     // Survey; sends Data
	OpUpdate     // Update; takes Data
	OpHealth     // Target; answered by Health
	OpAttach     // Attach; goes on as a task's OpExec did
	OpTrust      // Trust
)

// ValidID reports whether id may name a container. Such a name is safe in a path and in a mount option.
func ValidID(id string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
	return id != "" && len(id) <= 64 && id != "." && id != ".." && strings.Trim(id, allowed) == ""
}
