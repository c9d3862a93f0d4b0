package cli

import (
	"context"
	"log/slog"
	"path/filepath"
	"runtime"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/client"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
)

const listenHelp = `The daemon listens on a socket in KOSA8_HOME that only you can use. --listen adds TCP,
which needs a token of 16 or more characters, from --token-file or KOSA8_TOKEN. Off
loopback it also needs --tls-cert and --tls-key.`

func (a *app) daemonCommand() *cobra.Command {
	return group("daemon", "Start, query and stop the daemon that holds the sandboxes",
		a.startDaemonCommand(),
		a.remote("status", "Say whether the daemon is running, without starting it", a.daemonStatus),
		a.remote("stop", "Save the running sandboxes, and stop the daemon", a.stopDaemon),
	)
}

// daemonFlags are those that start and run share. A token is never a flag's value, which other users could read.
type daemonFlags struct {
	listen, tokenFile, tlsCert, tlsKey string
	logLevel                           slog.Level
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
	valueFlag(flags, &f.tlsCert, "tls-cert", "", "serve TLS with the PEM certificate in `FILE`", file)
	valueFlag(flags, &f.tlsKey, "tls-key", "", "read the certificate's PEM key from `FILE`", file)
	level := func(text string) (level slog.Level, err error) {
		err = level.UnmarshalText([]byte(text))
		return level, err
	}
	valueFlag(flags, &f.logLevel, "log-level", "",
		"log at `LEVEL` and above: debug, info, warn or error (default info)", level)
}

func (f *daemonFlags) check() error {
	switch {
	case f.listen == "" && f.tokenFile+f.tlsCert+f.tlsKey != "":
		return usagef("--token-file, --tls-cert and --tls-key need --listen")
	case (f.tlsCert == "") != (f.tlsKey == ""):
		return usagef("give both --tls-cert and --tls-key")
	}
	return nil
}

// args are the flags again, for 'daemon run'.
func (f *daemonFlags) args() (args []string) {
	for _, flag := range [][2]string{
		{"listen", f.listen}, {"token-file", f.tokenFile}, {"tls-cert", f.tlsCert}, {"tls-key", f.tlsKey},
	} {
		if flag[1] != "" {
			args = append(args, "--"+flag[0]+"="+flag[1])
		}
	}
	if f.logLevel != slog.LevelInfo {
		args = append(args, "--log-level="+f.logLevel.String())
	}
	return args
}

func (a *app) startDaemonCommand() *cobra.Command {
	var flags daemonFlags
	run := func(ctx context.Context, c *client.Client, _ []string) error {
		if err := flags.check(); err != nil {
			return err
		}
		return a.printStatus(c.StartDaemon(ctx, flags.args()...))
	}
	cmd := a.remote("start", "Start the daemon in the background", run)
	cmd.Long = `Start the daemon in the background, unless it is running. Other commands do so when they
need it.` + "\n\n" + listenHelp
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

func (a *app) printVersion(context.Context, []string) error {
	about := map[string]string{"version": version.String(), "os": runtime.GOOS,
		"arch": runtime.GOARCH, "go": runtime.Version()}
	return a.print(about, line("kosa8 %s %s/%s", version.String(), runtime.GOOS, runtime.GOARCH))
}
