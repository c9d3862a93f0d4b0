package armboot

import (
	"bytes"
	"crypto/rand"
	"fmt"

	"github.com/u-root/u-root/pkg/dt"

	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

// Range is some guest physical addresses.
type Range struct{ Address, Size uint64 }

// Device is a device's place on the bus, and the line on which it raises edges.
type Device struct {
	Address uint64
	Line    int
}

// Machine is what a device tree tells the guest.
type Machine struct {
	CPUs      int
	RAM       Range
	Initramfs Range // of size 0 for none
	Cmdline   string
	Serial    Device
	// Generation is the VMGenID. Linux maps it as a device, so it must lie outside RAM.
	Generation Device
	Virtio     []Device
}

// The cells of an interrupt (Documentation/devicetree/bindings/interrupt-controller/arm,gic-v3.yaml).
const (
	shared, private       = 0, 1
	risingEdge, highLevel = 1, 4
	gicHandle             = 1
)

func node(name string, properties ...dt.Property) *dt.Node {
	return dt.NewNode(name, dt.WithProperty(properties...))
}

func cells(name string, values ...uint32) dt.Property { return dt.PropertyU32Array(name, values) }
func flag(name string) dt.Property                    { return dt.Property{Name: name} }
func compatible(with string) dt.Property              { return dt.PropertyString("compatible", with) }

func (d Device) node(name, kind string, size uint64, more ...dt.Property) *dt.Node {
	return node(fmt.Sprintf("%s@%x", name, d.Address), append(more, compatible(kind),
		dt.PropertyRegion("reg", d.Address, size), cells("interrupts", shared, uint32(d.Line), risingEdge))...)
}

// Tree encodes the machine as a flattened device tree, with a fresh seed for the guest's generator.
func (m Machine) Tree() ([]byte, error) {
	serial := m.Serial.node("serial", "ns16550a", 8, cells("clock-frequency", 1843200))
	root := node("", compatible("linux,dummy-virt"),
		cells("#address-cells", 2), cells("#size-cells", 2), cells("interrupt-parent", gicHandle))
	root.Children = []*dt.Node{
		m.chosen("/" + serial.Name),
		m.cpus(),
		node(fmt.Sprintf("memory@%x", m.RAM.Address), dt.PropertyString("device_type", "memory"),
			dt.PropertyRegion("reg", m.RAM.Address, m.RAM.Size)),
		node(fmt.Sprintf("intc@%x", hv.GICDistributor), compatible("arm,gic-v3"), flag("interrupt-controller"),
			cells("#interrupt-cells", 3), cells("#address-cells", 0), cells("phandle", gicHandle),
			cells("reg", 0, hv.GICDistributor, 0, hv.GICDistributorSize,
				0, hv.GICRedistributors, 0, uint32(m.CPUs)*hv.GICRedistributorSize)),
		// The secure, physical, virtual and hypervisor timers, at the interrupts that both back ends fix.
		node("timer", compatible("arm,armv8-timer"), flag("always-on"),
			cells("interrupts", private, 13, highLevel, private, 14, highLevel,
				private, 11, highLevel, private, 10, highLevel)),
		node("psci", compatible("arm,psci-1.0\x00arm,psci-0.2"), dt.PropertyString("method", "hvc")),
		serial,
		m.Generation.node("vmgenid", "microsoft,vmgenid", 16),
	}
	for _, device := range m.Virtio {
		root.Children = append(root.Children, device.node("virtio", "virtio,mmio", hv.VirtioSize, flag("dma-coherent")))
	}
	var encoded bytes.Buffer
	tree := dt.FDT{Header: dt.Header{Magic: dt.Magic, Version: 17, LastCompVersion: 16}, RootNode: root}
	_, err := tree.Write(&encoded)
	return encoded.Bytes(), err
}

func (m Machine) chosen(console string) *dt.Node {
	seed := make([]byte, 64)
	rand.Read(seed)
	chosen := node("chosen", dt.PropertyString("bootargs", m.Cmdline), dt.PropertyString("stdout-path", console),
		dt.Property{Name: "rng-seed", Value: seed})
	if r := m.Initramfs; r.Size > 0 {
		chosen.Properties = append(chosen.Properties, dt.PropertyU64("linux,initrd-start", r.Address),
			dt.PropertyU64("linux,initrd-end", r.Address+r.Size))
	}
	return chosen
}

func (m Machine) cpus() *dt.Node {
	cpus := node("cpus", cells("#address-cells", 1), cells("#size-cells", 0))
	for i := range m.CPUs {
		cpus.Children = append(cpus.Children, node(fmt.Sprintf("cpu@%x", hv.Affinity(i)),
			dt.PropertyString("device_type", "cpu"), compatible("arm,armv8"),
			dt.PropertyString("enable-method", "psci"), cells("reg", uint32(hv.Affinity(i)))))
	}
	return cpus
}
