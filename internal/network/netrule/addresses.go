package netrule

import (
	"math"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// Every guest sees the same network, so a fork changes no address.
const (
	GuestAddr   = "192.168.127.2"
	GatewayAddr = "192.168.127.1"
	HostAddr    = "192.168.127.254"
	HostName    = "host.kosa8.internal"
	MTU         = 65520
)

var hostAddr = netip.MustParseAddr(HostAddr)

// ProxyRange is where some desktop proxies say that every name is.
var ProxyRange = netip.MustParsePrefix("198.18.0.0/15")

// opening says which address rules open a closed range. A name never does: its owner chooses where it points.
type opening int

const (
	never     opening = iota
	byAddress         // only a rule for that one address
	bySubnet          // a rule that lies within the range, so that 0.0.0.0/0 still means the public internet
)

type closedRange struct {
	prefix netip.Prefix
	kind   string
	opens  opening
}

// closedRanges is searched in order, so a range comes before any that contains it.
var closedRanges = []closedRange{
	{netip.MustParsePrefix("192.168.127.0/24"), "sandbox network address", never},
	{netip.MustParsePrefix("127.0.0.0/8"), "loopback address", never},
	{netip.MustParsePrefix("0.0.0.0/8"), "reserved address", never},
	{netip.MustParsePrefix("224.0.0.0/4"), "multicast address", never},
	{netip.MustParsePrefix("240.0.0.0/4"), "reserved address", never},
	{netip.MustParsePrefix("169.254.169.254/32"), "metadata address", byAddress},
	{netip.MustParsePrefix("100.100.100.200/32"), "metadata address", byAddress}, // Alibaba Cloud
	{netip.MustParsePrefix("168.63.129.16/32"), "metadata address", byAddress},   // Azure
	{netip.MustParsePrefix("192.0.0.0/24"), "reserved address", byAddress},
	{netip.MustParsePrefix("169.254.0.0/16"), "link-local address", byAddress},
	{netip.MustParsePrefix("10.0.0.0/8"), "private address", bySubnet},
	{netip.MustParsePrefix("172.16.0.0/12"), "private address", bySubnet},
	{netip.MustParsePrefix("192.168.0.0/16"), "private address", bySubnet},
	{ProxyRange, "private address, as some proxies give every name: --egress-allow 198.18.0.0/15 opens it", bySubnet},
	{netip.MustParsePrefix("100.64.0.0/10"), "carrier-grade NAT address", bySubnet},
}

func closedRangeOf(addr netip.Addr) (closedRange, bool) {
	for _, closed := range closedRanges {
		if closed.prefix.Contains(addr) {
			return closed, true
		}
	}
	return closedRange{}, false
}

// ErrNotPublic refuses a transfer of the host's own that must keep to the public internet.
var ErrNotPublic = fault.New(fault.Forbidden, "it leads to this machine or a private network")

var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// IsPublic reports whether the host may dial an address for someone that it does not trust, unless the address is its
// own. Behind a proxy, ProxyRange is the public internet.
func IsPublic(addr netip.Addr) bool {
	if bytes := addr.As16(); nat64.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(bytes[12:]))
	}
	closed, isClosed := closedRangeOf(addr.Unmap())
	return addr.Unmap().IsGlobalUnicast() && !addr.Unmap().IsPrivate() && (!isClosed || closed.prefix == ProxyRange)
}

// HostAddrs lists the addresses of the host's own interfaces.
func HostAddrs() (addrs []netip.Addr, _ error) {
	listed, err := net.InterfaceAddrs()
	for _, entry := range listed {
		if subnet, ok := entry.(*net.IPNet); ok {
			addr, _ := netip.AddrFromSlice(subnet.IP)
			addrs = append(addrs, addr.Unmap())
		}
	}
	return addrs, err
}

// IsLoopback reports whether a host, with or without a port, can only mean this machine. It looks up no name.
func IsLoopback(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	address, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil && address.IsLoopback() || strings.EqualFold(host, "localhost")
}

// ParsePort reads a TCP or UDP port.
func ParsePort(text string) (int, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, fault.New(fault.Invalid, "%q is not a port; ports go from 1 to 65535", text)
	}
	return int(port), nil
}

// CheckPorts refuses a number that is not a port.
func CheckPorts(ports ...int) error {
	for _, port := range ports {
		if port < 1 || port > math.MaxUint16 {
			return fault.New(fault.Invalid, "%d is not a port; ports go from 1 to 65535", port)
		}
	}
	return nil
}
