//go:build !thin

package cli

import (
	"context"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/cobra/doc"

	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

// addHeavyCommands adds the commands whose packages are slow to initialise, and which a thin build leaves out.
func (a *app) addHeavyCommands(root, daemonGroup *cobra.Command) {
	for _, cmd := range []*cobra.Command{a.topCommand(), a.doctorCommand(), a.setupCommand(), a.mcpCommand()} {
		cmd.GroupID = daemonGroup.GroupID
		root.AddCommand(cmd)
	}
	daemonGroup.AddCommand(a.runDaemonCommand())
	root.AddCommand(a.manCommand(), a.workerCommand())
}

// handOver has nobody to hand over to.
func handOver(*cobra.Command, []string) error { return nil }

func (a *app) runDaemonCommand() *cobra.Command {
	var flags daemonFlags
	var verbose bool
	cmd := command("run", "Run the daemon in the foreground", func(ctx context.Context, _ []string) (err error) {
		options := daemon.Options{
			Listen: flags.listen, TLSCert: flags.tlsCert, TLSKey: flags.tlsKey, LogLevel: flags.logLevel,
		}
		if err = flags.check(); err == nil && a.ownsProcess {
			options.Confinement, err = daemon.Confine(flags.tokenFile, flags.tlsCert, flags.tlsKey)
		}
		if err == nil {
			options.Token, err = flags.readToken()
		}
		if err != nil {
			return err
		}
		if verbose {
			options.LogTo = a.Stderr
		}
		return daemon.Run(ctx, options)
	})
	cmd.Long = `Run the daemon in the foreground, as a service manager would. SIGTERM and SIGINT make it save
the running sandboxes and exit. It logs to daemon.log in KOSA8_HOME. On Linux it confines
itself to that folder and little else, unless KOSA8_CONFINE is off.` + "\n\n" + listenHelp
	flags.register(cmd.Flags())
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "copy the log to standard error")
	return cmd
}

func (f *daemonFlags) readToken() (string, error) {
	switch {
	case f.tokenFile != "":
		token, err := os.ReadFile(f.tokenFile)
		if err != nil {
			return "", fileError(err)
		}
		return strings.TrimSpace(string(token)), nil
	case f.listen != "":
		return os.Getenv("KOSA8_TOKEN"), nil
	}
	return "", nil
}

// manCommand is for packagers.
func (a *app) manCommand() *cobra.Command {
	cmd := command("man DIR", "Write a manual page for each command", nil)
	cmd.Hidden = true
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := os.MkdirAll(args[0], 0o755); err != nil {
			return fileError(err)
		}
		header := &doc.GenManHeader{Source: "kosa8 " + version.String(), Manual: "kosa8 manual"}
		return doc.GenManTree(cmd.Root(), header, args[0])
	}
	return cmd
}
