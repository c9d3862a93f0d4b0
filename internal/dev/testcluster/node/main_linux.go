// Command node makes the lab a Kubernetes node: node KUBECONFIG PAUSE_IMAGE NAME RESOURCE. It then runs each script
// that it reads, as a JSON string, and answers with the output. With no arguments it is the pause container.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
)

const containerdConfig = `version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
disable_apparmor = true
cni = {bin_dir = "/etc/cni/bin"}
`

// The lab's root cannot hold an overlay, and it has no iptables. Its slow clock would stretch every interval.
const kubeletConfig = `{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
"containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock", "cgroupDriver": "cgroupfs",
"makeIPTablesUtilChains": false, "localStorageCapacityIsolation": false, "enableServer": false, "resolvConf": "",
"evictionHard": {"memory.available": "100Mi"}, "nodeStatusUpdateFrequency": "3s", "failSwapOn": false}`

func main() {
	switch filepath.Base(os.Args[0]) {
	case relayName:
		log.Fatal(relay())
	case pluginName:
		if err := attachPod(); err != nil {
			log.Fatal(err)
		}
		return
	}
	if len(os.Args) == 1 {
		stop := make(chan os.Signal, 1)
		signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
		<-stop
		return
	}
	if err := start(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
	go func() { log.Fatal(offerKVM(os.Args[4])) }()
	for scripts, script := json.NewDecoder(os.Stdin), ""; scripts.Decode(&script) == nil; {
		var answer struct{ Output, Error string }
		output, err := exec.Command("sh", "-ec", script).CombinedOutput()
		if answer.Output = string(output); err != nil {
			answer.Error = err.Error()
		}
		if err := json.NewEncoder(os.Stdout).Encode(answer); err != nil {
			log.Fatal(err)
		}
	}
}

func start(kubeconfig, pause, name string) (err error) {
	for _, dir := range []string{"/var/lib/kubelet", "/var/lib/containerd", "/var/log", "/run", "/etc/cni"} {
		err = errors.Join(err, os.MkdirAll(dir, 0o755), syscall.Mount("tmpfs", dir, "tmpfs", 0, "size=90%"))
	}
	for path, text := range map[string]string{
		"/run/containerd.toml":    fmt.Sprintf(containerdConfig, pause),
		"/run/kubelet.json":       kubeletConfig,
		"/etc/cni/net.d/pod.conf": fmt.Sprintf(`{"cniVersion": "0.3.1", "name": "pod", "type": %q}`, pluginName),
	} {
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
	}
	for plugin, program := range map[string]string{"loopback": "loopback", pluginName: os.Args[0]} {
		path, missing := exec.LookPath(program)
		err = errors.Join(err, missing, os.MkdirAll("/etc/cni/bin", 0o755), os.Symlink(path, "/etc/cni/bin/"+plugin))
	}
	if err != nil {
		return err
	}
	if err := serve("containerd", "--config=/run/containerd.toml"); err != nil {
		return err
	}
	awaitFile("/run/containerd/containerd.sock")
	return serve("kubelet", "--config=/run/kubelet.json", "--kubeconfig="+kubeconfig, "--hostname-override="+name)
}

// serve ends this program if the server ends.
func serve(program string, args ...string) error {
	path := "/var/log/" + program + ".log"
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	server := exec.Command(program, args...)
	server.Stdout, server.Stderr = file, file
	if err := server.Start(); err != nil {
		return err
	}
	go func() {
		err := server.Wait()
		said, _ := os.ReadFile(path)
		log.Fatalf("%s: %v\n%s", program, err, said[max(0, len(said)-3000):])
	}()
	return nil
}
