// Package daemon keeps a sandbox.Manager alive between commands, and serves it over HTTP. It only translates: it
// holds no sandbox logic, and opens no path that a request names.
//
// Every mutex here is a leaf, and none is held across I/O.
package daemon

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/version"
	"github.com/kosa8-vmm/kosa8/sandbox"
)

const (
	logName      = "daemon.log"
	logMegabytes = 10
	oldLogs      = 3

	// shutdownGrace is how long clients have to take their last answers, once the sandboxes are saved.
	shutdownGrace = 5 * time.Second
)

// Options configure Run. The zero value is valid.
type Options struct {
	Home, Bundle string // as in sandbox.Options

	Listen          string // a TCP address to serve besides the socket
	Token           string // what TCP clients must present
	TLSCert, TLSKey string // PEM files; needed unless Listen is a loopback address

	Confinement Confinement // from Confine

	LogLevel slog.Level
	LogTo    io.Writer // gets a copy of the log
	Ready    func()    // called once requests are served
}

// Run serves a home until it is told to stop: by a request, the end of ctx, a signal, or the removal of its socket.
// It then saves the sandboxes.
func Run(ctx context.Context, options Options) error {
	ctx, stopListening := signal.NotifyContext(ctx, stopSignals()...)
	defer stopListening()
	tlsConfig, err := options.checkTCP()
	if err != nil {
		return err
	}
	home, err := claim(ctx, options.Home)
	if err != nil {
		return err
	}
	defer home.release()
	if err := applySettings(home.dir); err != nil {
		return err
	}

	file := &lumberjack.Logger{Filename: filepath.Join(home.dir, logName), MaxSize: logMegabytes, MaxBackups: oldLogs}
	defer file.Close()
	logTo := io.MultiWriter(file, cmp.Or(options.LogTo, io.Discard))
	log := slog.New(slog.NewJSONHandler(logTo, &slog.HandlerOptions{Level: options.LogLevel}))

	var listeners []net.Listener
	var address string
	if options.Listen != "" {
		var tcp net.Listener
		if tcp, address, err = listenTCP(options.Listen, tlsConfig); err != nil {
			return err
		}
		defer tcp.Close()
		listeners = append(listeners, tcp)
	}
	s, err := newServer(sandbox.Options{Home: home.dir, Bundle: options.Bundle, Logger: log, Proxy: GuestProxy()})
	if err != nil {
		log.Error("could not start", "error", err)
		return err
	}
	s.token, s.status.Listen = options.Token, address
	socket, err := home.listen()
	if err != nil {
		return errors.Join(err, s.close())
	}
	s.status.Landlock = options.Confinement.landlock
	if s.status.Seccomp, err = options.Confinement.complete(); err != nil {
		return errors.Join(err, socket.Close(), s.close())
	}
	return s.run(ctx, home, append(listeners, socket), options.Ready)
}

func stopSignals() []os.Signal {
	if signal.Ignored(syscall.SIGHUP) {
		return []os.Signal{syscall.SIGTERM, syscall.SIGINT}
	}
	return []os.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP}
}

func (s *server) run(ctx context.Context, home *home, listeners []net.Listener, ready func()) error {
	web := &http.Server{
		Handler:           s,
		ReadHeaderTimeout: s.timeout,
		IdleTimeout:       idleTimeout,
		MaxHeaderBytes:    maxHeaderBytes,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
		BaseContext:       func(net.Listener) context.Context { return s.open },
		ConnContext:       withPeer,

		DisableGeneralOptionsHandler: true,
	}
	failed := make(chan error, len(listeners))
	for _, listener := range listeners {
		go func() { failed <- web.Serve(listener) }()
	}
	s.log.Info("started", "version", version.String(), "pid", os.Getpid(), "listen", s.status.Listen,
		"landlock", s.status.Landlock, "seccomp", s.status.Seccomp)
	if ready != nil {
		ready()
	}

	var err error
	reason := "a client asked"
	select {
	case <-s.stopping.Done():
	case <-ctx.Done():
		reason = context.Cause(ctx).Error()
	case <-home.lost(s.stopping):
		reason = "the socket was removed"
	case err = <-failed:
		reason, err = "a listener failed", fault.New(fault.Unavailable, "serve: %w", err)
	}
	s.log.Info("stopping", "reason", reason)
	s.saveErr = s.close()
	s.log.Info("stopped", "error", s.saveErr)

	// The next daemon must be able to start the moment that a stop is answered.
	web.SetKeepAlivesEnabled(false)
	for _, listener := range listeners {
		listener.Close()
	}
	home.release()
	close(s.stopped)

	grace, cancel := context.WithTimeout(context.Background(), shutdownGrace)
	defer cancel()
	_ = web.Shutdown(grace)
	web.Close()
	go func() { s.streams.Drain(); cancel() }()
	<-grace.Done()
	return errors.Join(err, s.saveErr)
}
