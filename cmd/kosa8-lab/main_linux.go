// Command kosa8-lab runs commands, or the kosa8 daemon, on an emulated host that has KVM. See docs/lab.md.
package main

import (
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/internal/dev/lab"
)

// labFailed is the exit status for every failure that is not the command's own, as in env(1) and timeout(1).
const labFailed = 125

func main() {
	if lab.IsInit() {
		fmt.Fprintln(os.Stderr, "kosa8-lab init:", lab.Init())
		os.Exit(1)
	}
	os.Exit(execute(os.Args[1:]))
}

func execute(args []string) (status int) {
	root := &cobra.Command{
		Use:               "kosa8-lab",
		Short:             "An emulated host with KVM, for machines whose own cannot run Linux",
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(runCommand(&status), upCommand(&status, args), downCommand(), prepareCommand())
	root.SetArgs(args)
	if err := root.Execute(); err != nil {
		progress(err.Error())
		return labFailed
	}
	return status
}

func runCommand(status *int) *cobra.Command {
	var flags labFlags
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND [ARG...]",
		Short: "Run a command in a new lab, and return its output and status",
		Long: `Run a command in a new lab, and return its output and status.

The command has this machine's files, and your folder, environment and user.
What it writes is lost at the end, except under --share.
The status is 125 if the lab itself failed.`,
		Example: `  go test -tags vm -exec "kosa8-lab run --" ./vmm`,
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := flags.options()
			if err != nil {
				return err
			}
			*status, err = lab.Run(cmd.Context(), options, lab.Command{
				Args: args, Env: os.Environ(), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
				Signals: signals(),
			})
			return err
		},
	}
	flags.register(cmd.Flags())
	cmd.Flags().StringVar(&flags.Arch, "arch", "",
		"amd64 or arm64; on another than this machine's, the command must be a static program or use BusyBox")
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func prepareCommand() *cobra.Command {
	var arch string
	cmd := &cobra.Command{
		Use:   "prepare",
		Short: "Fetch the lab's kernel now, instead of on first use",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return lab.Prepare(
				cmd.Context(),
				lab.Options{Arch: arch, Kernel: os.Getenv(kernelVariable), Progress: progress},
			)
		},
	}
	cmd.Flags().StringVar(&arch, "arch", "", "amd64 or arm64")
	return cmd
}

func signals() <-chan os.Signal {
	c := make(chan os.Signal, 4)
	signal.Notify(c, syscall.SIGINT, syscall.SIGTERM, syscall.SIGQUIT, syscall.SIGHUP)
	return c
}
