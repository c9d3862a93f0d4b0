package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sys/unix"
)

// A pod's own network is a loopback, on which the registry's port leads to the node's. Under these names, this program
// is the CNI plugin that arranges it, and the relay that the plugin leaves behind.
const pluginName, relayName = "registry-only", "relay"

// registryVariable has the registry's address. Plugins inherit it from containerd.
const registryVariable = "NODE_REGISTRY"

// containerd wants an address for each pod, though nothing uses it.
const attached = `{"cniVersion": "0.3.1", "interfaces": [{"name": "eth0"}],
"ips": [{"version": "4", "interface": 0, "address": "127.0.0.2/8"}]}`

func attachPod() error {
	if os.Getenv("CNI_COMMAND") != "ADD" {
		return nil
	}
	listening, err := listenIn(os.Getenv("CNI_NETNS"))
	if err != nil {
		return err
	}
	relay := exec.Command("/proc/self/exe")
	relay.Args, relay.ExtraFiles = []string{relayName}, []*os.File{listening}
	if err := relay.Start(); err != nil {
		return err
	}
	_, err = fmt.Print(attached)
	return err
}

func listenIn(namespace string) (listening *os.File, _ error) {
	_, port, err := net.SplitHostPort(os.Getenv(registryVariable))
	pod, unopened := os.Open(namespace)
	if err := errors.Join(err, unopened); err != nil {
		return nil, err
	}
	defer pod.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that nothing else runs in that namespace
		var listener net.Listener
		err := unix.Setns(int(pod.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			listener, err = net.Listen("tcp4", ":"+port) // its loopback may not be up yet
		}
		if err == nil {
			listening, err = listener.(*net.TCPListener).File()
		}
		done <- err
	}()
	err = <-done
	return listening, err
}

func relay() error {
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	if err != nil {
		return err
	}
	registry := &url.URL{Scheme: "http", Host: os.Getenv(registryVariable)}
	return http.Serve(listener, httputil.NewSingleHostReverseProxy(registry))
}
