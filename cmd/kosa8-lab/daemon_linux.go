package main

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kosa8-vmm/kosa8/internal/api/local"
	"github.com/kosa8-vmm/kosa8/internal/dev/lab"
)

func findHome() (lab.Home, error) {
	dir, err := local.Home("")
	return lab.Home(dir), err
}

// upCommand needs the whole command line, to run it again in the background.
func upCommand(status *int, commandLine []string) *cobra.Command {
	var flags labFlags
	var foreground bool
	cmd := &cobra.Command{
		Use:   "up [flags] [-- DAEMON_FLAG...]",
		Short: "Keep the kosa8 daemon running in a lab; plain kosa8 commands then reach it",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 && cmd.ArgsLenAtDash() != 0 {
				return fmt.Errorf("unexpected argument %q: flags for the daemon go after --", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			home, err := findHome()
			if err != nil {
				return err
			}
			if pid, err := home.Server(); err != nil {
				return err
			} else if pid != 0 && len(commandLine) > 1 {
				return errors.New("the lab is already up: run `kosa8-lab down` first to change its flags")
			} else if pid != 0 {
				fmt.Println("The lab is already up.")
				return nil
			}
			options, err := flags.options()
			if err != nil {
				return err
			}
			if !foreground {
				if err := lab.Prepare(cmd.Context(), options); err != nil {
					return err
				}
				return detach(home, commandLine)
			}
			// Standard output carries this one line, which detach waits for.
			ready := func() { fmt.Printf("The lab is up, and kosa8 reaches it at %s.\n", home.Socket()) }
			*status, err = home.Serve(cmd.Context(), options, lab.Command{
				Args: args, Env: os.Environ(), Stdout: os.Stderr, Stderr: os.Stderr, Signals: signals(),
			}, ready)
			return err
		},
	}
	flags.register(cmd.Flags())
	cmd.Flags().BoolVar(&foreground, "foreground", false, "stay attached, and end the lab on Ctrl-C")
	return cmd
}

// detach runs the command line in the background, and waits until its daemon answers.
func detach(home lab.Home, commandLine []string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	log, err := home.CreateLog()
	if err != nil {
		return err
	}
	defer log.Close()
	server := exec.Command(self, append([]string{"--foreground=true"}, commandLine...)...)
	server.Stderr = log
	server.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	announcements, err := server.StdoutPipe()
	if err != nil {
		return err
	}
	interrupts := signals()
	if err := server.Start(); err != nil {
		return err
	}
	go func() {
		<-interrupts
		_ = server.Process.Signal(syscall.SIGTERM) // it may have failed already
		<-interrupts
		_ = server.Process.Kill()
	}()
	line, err := bufio.NewReader(announcements).ReadString('\n')
	if err != nil {
		ended := server.Wait()
		return errors.Join(errors.New("the lab did not come up"), ended, errors.New(lab.LogTail(log)))
	}
	fmt.Print(line)
	return nil
}

func downCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "down",
		Short: "Stop the daemon and its lab; the next `up` has the same sandboxes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			home, err := findHome()
			if err != nil {
				return err
			}
			switch wasUp, err := home.Down(cmd.Context(), force); {
			case err != nil:
				return err
			case wasUp:
				fmt.Println("The lab is down.")
			default:
				fmt.Println("No lab is up.")
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&force, "force", false,
		"cut the power, instead of waiting for the daemon to save its sandboxes")
	return cmd
}
