package cli

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/internal/frontend/daemon"
)

const listenHelp = `The daemon listens on a socket in KOSA8_HOME that only you can use. --listen adds TCP,
which needs a token of 16 or more characters, from --token-file or KOSA8_TOKEN. Off
loopback it also needs --tls-cert and --tls-key.`

func (a *app) daemonCommand() *cobra.Command {
	return group("daemon", "Start, query and stop the daemon that holds the sandboxes",
		a.startDaemonCommand(), a.runDaemonCommand(),
		a.remote("status", "Say whether the daemon is running, without starting it", a.daemonStatus),
		a.remote("stop", "Save the running sandboxes, and stop the daemon", a.stopDaemon),
	)
}

// daemonFlags are those that start and run share. A token is never a flag's value, which other users could read.
type daemonFlags struct {
	listen, tokenFile, certFile, keyFile string
	level                                slog.Level
}

func (f *daemonFlags) register(flags *pflag.FlagSet) {
	file := func(text string) (string, error) { // a daemon in the background has another working folder
		if _, err := parseText(text); err != nil {
			return "", err
		}
		return filepath.Abs(text)
	}
	valueFlag(flags, &f.listen, "listen", "", "also listen on TCP at `HOST:PORT`", parseText)
	valueFlag(flags, &f.tokenFile, "token-file", "", "read the token that TCP clients must send from `FILE`", file)
	valueFlag(flags, &f.certFile, "tls-cert", "", "serve TLS with the PEM certificate in `FILE`", file)
	valueFlag(flags, &f.keyFile, "tls-key", "", "read the certificate's PEM key from `FILE`", file)
	valueFlag(flags, &f.level, "log-level", "", "log at `LEVEL` and above: debug, info, warn or error (default info)", func(text string) (level slog.Level, err error) {
		err = level.UnmarshalText([]byte(text))
		return level, err
	})
}

func (f *daemonFlags) check() error {
	switch {
	case f.listen == "" && f.tokenFile+f.certFile+f.keyFile != "":
		return usagef("--token-file, --tls-cert and --tls-key need --listen")
	case (f.certFile == "") != (f.keyFile == ""):
		return usagef("give both --tls-cert and --tls-key")
	}
	return nil
}

// args are the flags again, for 'daemon run'.
func (f *daemonFlags) args() (args []string) {
	for _, flag := range [][2]string{{"listen", f.listen}, {"token-file", f.tokenFile}, {"tls-cert", f.certFile}, {"tls-key", f.keyFile}} {
		if flag[1] != "" {
			args = append(args, "--"+flag[0]+"="+flag[1])
		}
	}
	if f.level != slog.LevelInfo {
		args = append(args, "--log-level="+f.level.String())
	}
	return args
}

func (f *daemonFlags) options() (daemon.Options, error) {
	options := daemon.Options{Listen: f.listen, TLSCert: f.certFile, TLSKey: f.keyFile, LogLevel: f.level}
	if f.tokenFile != "" {
		token, err := os.ReadFile(f.tokenFile)
		if err != nil {
			return options, fileError(err)
		}
		options.Token = strings.TrimSpace(string(token))
	} else if f.listen != "" {
		options.Token = os.Getenv("KOSA8_TOKEN")
	}
	return options, f.check()
}

func (a *app) runDaemonCommand() *cobra.Command {
	var flags daemonFlags
	var verbose bool
	cmd := command("run", "Run the daemon in the foreground", func(ctx context.Context, _ []string) error {
		options, err := flags.options()
		if err != nil {
			return err
		}
		if verbose {
			options.LogTo = a.Stderr
		}
		return daemon.Run(ctx, options)
	})
	cmd.Long = "Run the daemon in the foreground, as a service manager would. SIGTERM and SIGINT make it save\nthe running sandboxes and exit. It logs to daemon.log in KOSA8_HOME.\n\n" + listenHelp
	flags.register(cmd.Flags())
	cmd.Flags().BoolVarP(&verbose, "verbose", "v", false, "copy the log to standard error")
	return cmd
}

func (a *app) startDaemonCommand() *cobra.Command {
	var flags daemonFlags
	cmd := a.remote("start", "Start the daemon in the background", func(ctx context.Context, c *client.Client, _ []string) error {
		if err := flags.check(); err != nil {
			return err
		}
		return a.printStatus(c.StartDaemon(ctx, flags.args()...))
	})
	cmd.Long = "Start the daemon in the background, unless it is running. Other commands do so when they\nneed it.\n\n" + listenHelp
	flags.register(cmd.Flags())
	return cmd
}

func (a *app) daemonStatus(ctx context.Context, c *client.Client, _ []string) error {
	return a.printStatus(c.Status(ctx))
}

func (a *app) printStatus(status client.Status, err error) error {
	if err != nil {
		return err
	}
	if !status.Running {
		return a.print(status, "the daemon is not running\n")
	}
	text := line("the daemon is running: pid %d, version %s, %s",
		status.PID, status.Version, countSandboxes(status.Sandboxes))
	if status.Listen != "" {
		text += line("it listens on %s", status.Listen)
	}
	return a.print(status, text)
}

func (a *app) stopDaemon(ctx context.Context, c *client.Client, _ []string) error {
	if err := c.StopDaemon(ctx); err != nil {
		return err
	}
	return a.print(client.Status{}, "the daemon is stopped\n")
}

func (a *app) versionCommand() *cobra.Command {
	return command("version", "Print the version", func(context.Context, []string) error { return a.printVersion() })
}

func (a *app) printVersion() error {
	about := map[string]string{"version": version.String(), "os": runtime.GOOS, "arch": runtime.GOARCH, "go": runtime.Version()}
	return a.print(about, line("kosa8 %s %s/%s", version.String(), runtime.GOOS, runtime.GOARCH))
}
