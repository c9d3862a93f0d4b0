package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// The kubelet's device plugin API has so few messages here that they are not worth gRPC's modules.

const (
	pluginDir    = "/var/lib/kubelet/device-plugins/"
	pluginSocket = "kvm.sock"
	grpcType     = "application/grpc"
	devices      = 16
)

// message has fields that are all strings or messages, numbered from 1.
func message(fields ...string) string {
	var data []byte
	for i, field := range fields {
		if field != "" {
			data = protowire.AppendString(protowire.AppendTag(data, protowire.Number(i+1), protowire.BytesType), field)
		}
	}
	return string(data)
}

func frame(message string) []byte {
	return slices.Concat(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))), []byte(message))
}

// offerKVM is a device plugin for /dev/kvm. It returns only if it fails.
func offerKVM(resource string) error {
	awaitFile(pluginDir + "kubelet.sock")
	listener, err := net.Listen("unix", pluginDir+pluginSocket)
	if err != nil {
		return err
	}
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	failed := make(chan error, 1)
	go func() {
		failed <- (&http.Server{Protocols: &protocols, Handler: http.HandlerFunc(answer)}).Serve(listener)
	}()
	dial := func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", pluginDir+"kubelet.sock")
	}
	kubelet := &http.Client{Transport: &http.Transport{Protocols: &protocols, DialContext: dial}}
	response, err := kubelet.Post("http://localhost/v1beta1.Registration/Register", grpcType,
		bytes.NewReader(frame(message("v1beta1", pluginSocket, resource))))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if refusal := response.Header.Get("Grpc-Message"); refusal != "" {
		return fmt.Errorf("the kubelet refused the plugin: %s", refusal)
	}
	return <-failed
}

func answer(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", grpcType)
	w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	reply := ""
	switch r.URL.Path {
	case "/v1beta1.DevicePlugin/ListAndWatch":
		for i := range devices {
			reply += message(message(strconv.Itoa(i), "Healthy"))
		}
		defer func() { _ = http.NewResponseController(w).Flush(); <-r.Context().Done() }()
	case "/v1beta1.DevicePlugin/Allocate":
		reply = message(message("", "", message("/dev/kvm", "/dev/kvm", "rw")))
	}
	_, _ = w.Write(frame(reply))
}

func awaitFile(path string) {
	for _, err := os.Stat(path); err != nil; _, err = os.Stat(path) {
		time.Sleep(100 * time.Millisecond)
	}
}
