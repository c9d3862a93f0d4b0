package virtio

import (
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/kosa8-vmm/kosa8/cow"
	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/machine/hv"
)

var le = binary.LittleEndian

// Registers of the MMIO transport (virtio 1.2, section 4.2.2).
const (
	regMagic             = 0x00
	regVersion           = 0x04
	regDeviceID          = 0x08
	regVendorID          = 0x0c
	regDeviceFeatures    = 0x10
	regDeviceFeaturesSel = 0x14
	regDriverFeatures    = 0x20
	regDriverFeaturesSel = 0x24
	regQueueSel          = 0x30
	regQueueNumMax       = 0x34
	regQueueNum          = 0x38
	regQueueReady        = 0x44
	regInterruptStatus   = 0x60
	regStatus            = 0x70
	regQueueDesc         = 0x80
	regQueueDriver       = 0x90
	regQueueDevice       = 0xa0
	regConfig            = 0x100

	statusDriverOK   = 4
	statusFeaturesOK = 8

	// VIRTIO_F_VERSION_1 and VIRTIO_F_RING_PACKED. See queue for why rings must be packed.
	requiredFeatures = 1<<32 | 1<<34
	indirectFeature  = 1 << 28
)

// model is what makes one kind of virtio device.
type model interface {
	// serve does a bounded amount of work, and reports whether it should be called again.
	serve(queues []queue) (more bool, err error)
	// reset is called when the driver starts over.
	reset()
	save(*State)
	load(State) error
}

// stateless completes a model whose state is all in its queues.
type stateless struct{}

func (stateless) reset()           {}
func (stateless) save(*State)      {}
func (stateless) load(State) error { return nil }

type description struct {
	name       string
	id         uint32
	features   uint64
	queueSizes []uint16
	config     []byte
}

// transportState is the part of State that the driver writes.
type transportState struct {
	Status            uint32 `json:"status"`
	DeviceFeaturesSel uint32 `json:"device_features_sel"`
	DriverFeaturesSel uint32 `json:"driver_features_sel"`
	DriverFeatures    uint64 `json:"driver_features"`
	QueueSel          uint32 `json:"queue_sel"`
}

// State is a quiesced device as plain data.
type State struct {
	transportState
	Queues []queueState `json:"queues"`
	Kicked bool         `json:"kicked"` // there may be requests that nobody has looked at
	Vsock  *vsockState  `json:"vsock,omitempty"`
}

// Device is one virtio-mmio device. It starts quiesced.
type Device struct {
	description
	model  model
	wiring Wiring

	mu sync.Mutex // guards the next two fields, and is held while serving
	transportState
	queues []queue

	schedule sync.Mutex // guards the rest
	idle     sync.Cond
	kicked   bool
	serving  bool
	active   bool
}

func newDevice(d description, m model, wiring Wiring) *Device {
	d.features |= requiredFeatures
	v := &Device{description: d, model: m, wiring: wiring, queues: make([]queue, len(d.queueSizes))}
	v.idle.L = &v.schedule
	for i := range v.queues {
		v.queues[i].memory, v.queues[i].indirect = wiring.Memory, d.features&indirectFeature != 0
	}
	return v
}

// Model spells out what a driver learns when it probes the device.
func (v *Device) Model() string { return fmt.Sprintf("%+v", v.description) }

// PowerOn prepares a device for a guest that has yet to boot.
func (v *Device) PowerOn() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.mirror()
}

// Read handles a guest's read of a register.
func (v *Device) Read(offset uint64, data []byte) {
	clear(data)
	if offset == regInterruptStatus && len(data) > 0 {
		data[0] = interruptStatus // without waiting for a slow request
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if offset < hv.VirtioSize {
		copy(data, v.registers()[offset:])
	}
}

// interruptStatus always says "look at the queues". The configuration never changes and the
// interrupt is an edge, so nothing is lost, and neither this nor its acknowledgement needs an exit.
const interruptStatus = 1

func (v *Device) registers() []byte {
	image := make([]byte, hv.VirtioSize)
	copy(image[regMagic:], "virt")
	copy(image[regVendorID:], "kos8")
	le.PutUint32(image[regVersion:], 2)
	le.PutUint32(image[regDeviceID:], v.id)
	if v.DeviceFeaturesSel < 2 {
		le.PutUint32(image[regDeviceFeatures:], uint32(v.features>>(32*v.DeviceFeaturesSel)))
	}
	if q := v.selected(); q != nil {
		le.PutUint16(image[regQueueNumMax:], v.queueSizes[v.QueueSel])
		if q.Ready {
			image[regQueueReady] = 1
		}
	}
	image[regInterruptStatus] = interruptStatus
	le.PutUint32(image[regStatus:], v.Status)
	copy(image[regConfig:], v.config)
	return image
}

func (v *Device) mirror() error {
	if v.wiring.Mirror == 0 {
		return nil
	}
	return v.wiring.Memory.Scatter(v.registers(), []cow.Extent{span(v.wiring.Mirror, hv.VirtioSize)})
}

func (v *Device) selected() *queue {
	if v.QueueSel >= uint32(len(v.queues)) {
		return nil
	}
	return &v.queues[v.QueueSel]
}

// Write handles a guest's write of a register.
func (v *Device) Write(offset uint64, data []byte) {
	switch {
	case offset == hv.VirtioDoorbell:
		v.kick()
	case offset != hv.VirtioAck && len(data) == 4:
		v.mu.Lock()
		defer v.mu.Unlock()
		v.setRegister(offset, le.Uint32(data))
		if err := v.mirror(); err != nil {
			v.wiring.Failed(err)
		}
	}
}

func setHalf(word *uint64, half, value uint32) {
	if half < 2 {
		*word = *word&^(0xffffffff<<(32*half)) | uint64(value)<<(32*half)
	}
}

func (v *Device) setRegister(offset uint64, value uint32) {
	q := v.selected()
	switch offset {
	case regDeviceFeaturesSel:
		v.DeviceFeaturesSel = value
	case regDriverFeaturesSel:
		v.DriverFeaturesSel = value
	case regDriverFeatures:
		setHalf(&v.DriverFeatures, v.DriverFeaturesSel, value)
	case regQueueSel:
		v.QueueSel = value
	case regStatus:
		v.setStatus(value)
	case regQueueReady:
		if q != nil {
			q.Ready = value == 1 && q.fits(v.queueSizes[v.QueueSel])
		}
	}
	if q == nil || q.Ready {
		return
	}
	switch half := uint32(offset / 4 % 2); offset {
	case regQueueNum:
		q.Size = uint16(value)
	case regQueueDesc, regQueueDesc + 4:
		setHalf(&q.Ring, half, value)
	case regQueueDriver, regQueueDriver + 4:
		setHalf(&q.DriverEvents, half, value)
	case regQueueDevice, regQueueDevice + 4:
		setHalf(&q.DeviceEvents, half, value)
	}
}

func (v *Device) setStatus(status uint32) {
	if status == 0 {
		if v.Status&statusDriverOK != 0 {
			v.model.reset()
		}
		v.transportState = transportState{}
		for i := range v.queues {
			v.queues[i].queueState = queueState{}
		}
		return
	}
	if v.DriverFeatures&requiredFeatures != requiredFeatures || v.DriverFeatures&^v.features != 0 {
		status &^= statusFeaturesOK | statusDriverOK
	}
	v.Status = status
	v.kick()
}

// kick has the queues looked at, now or when the device is next resumed.
func (v *Device) kick() {
	v.schedule.Lock()
	defer v.schedule.Unlock()
	v.kicked = true
	v.startIfDue()
}

func (v *Device) startIfDue() {
	if v.kicked && v.active && !v.serving {
		v.serving = true
		go v.work()
	}
}

func (v *Device) work() {
	v.schedule.Lock()
	defer v.schedule.Unlock()
	for v.kicked && v.active {
		v.kicked = false
		v.schedule.Unlock()
		more, err := v.serveOnce()
		if err != nil {
			v.wiring.Failed(fault.New(fault.GuestFailed, "the %s device stopped: %w", v.name, err))
		}
		v.schedule.Lock()
		v.kicked = v.kicked || more
		v.active = v.active && err == nil
	}
	v.serving = false
	v.idle.Broadcast()
}

func (v *Device) serveOnce() (more bool, err error) {
	defer fault.Recover(func(panicked error) { err = panicked })
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.Status&statusDriverOK == 0 {
		return false, nil
	}
	if more, err = v.model.serve(v.queues); err != nil {
		return false, err
	}
	interrupt := false
	for i := range v.queues {
		wanted, err := v.queues[i].wantsInterrupt()
		if err != nil {
			return false, err
		}
		interrupt = interrupt || wanted
	}
	if interrupt {
		v.wiring.Interrupt()
	}
	return more, nil
}

// Quiesce returns once the device has finished its current batch. Until Resume it then touches
// neither its queues nor its back end, and raises no interrupt.
func (v *Device) Quiesce() {
	v.schedule.Lock()
	defer v.schedule.Unlock()
	v.active = false
	for v.serving {
		v.idle.Wait()
	}
}

// Resume lets the device work.
func (v *Device) Resume() {
	v.schedule.Lock()
	defer v.schedule.Unlock()
	v.active = true
	v.startIfDue()
}

// Save reads a quiesced device whose guest is paused.
func (v *Device) Save() State {
	v.mu.Lock()
	defer v.mu.Unlock()
	state := State{transportState: v.transportState, Queues: make([]queueState, len(v.queues))}
	for i := range v.queues {
		state.Queues[i] = v.queues[i].queueState
	}
	v.model.save(&state)
	v.schedule.Lock()
	defer v.schedule.Unlock()
	state.Kicked = state.Kicked || v.kicked
	return state
}

// Load makes a new device a copy of a saved one.
func (v *Device) Load(state State) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(state.Queues) != len(v.queues) {
		return fault.New(fault.Corrupt, "the saved %s device has %d queues", v.name, len(state.Queues))
	}
	for i, q := range state.Queues {
		if q.Ready && !q.fits(v.queueSizes[i]) {
			return fault.New(fault.Corrupt, "queue %d of the saved %s device is out of range", i, v.name)
		}
		v.queues[i].queueState = q
	}
	v.transportState = state.transportState
	if err := v.model.load(state); err != nil {
		return fmt.Errorf("the saved %s device: %w", v.name, err)
	}
	if state.Kicked {
		v.kick()
	}
	return nil
}
