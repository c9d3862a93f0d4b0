package assemble

import (
	"fmt"
	"slices"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/kosa8-vmm/kosa8/internal/guest/agentproto"
	"github.com/kosa8-vmm/kosa8/internal/setup/initramfs"
)

// spareModules names what Docker and privileged containers use. A kernel that lacks some still makes a bundle.
func spareModules() []string {
	return strings.Fields(`fuse? loop? tun? veth? dummy? bridge? br_netfilter? xfrm_user? nf_conntrack_netlink?
		nf_tables? nft_compat? nft_chain_nat? nft_nat? nft_masq? nft_ct? nft_fib_ipv4? nft_fib_ipv6? nft_reject_ipv4?
		iptable_filter? iptable_nat? iptable_raw? iptable_mangle? ip6table_filter? ip6table_nat? ip6table_raw?
		xt_addrtype? xt_comment? xt_conntrack? xt_mark? xt_multiport? xt_nat? xt_tcpudp? xt_MASQUERADE? xt_REDIRECT?
		ipt_REJECT?`)
}

// companions are loaded along with a module. Nothing asks the kernel for them, and dockerd has no modprobe to run.
var companions = map[string]string{"bridge": "br_netfilter"}

// spareFiles lays out agentproto.SpareModules, without those loaded at boot. They are compressed, since they take RAM.
func spareFiles(spare, loaded []initramfs.Module) (map[string][]byte, error) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedBestCompression))
	if err != nil {
		return nil, err
	}
	files, order := map[string][]byte{}, map[string][]string{}
	for _, m := range spare { // each comes after what it depends on
		if slices.ContainsFunc(loaded, func(other initramfs.Module) bool { return other.Name == m.Name }) {
			continue
		}
		for _, dependency := range m.Dependencies {
			order[m.Name] = append(order[m.Name], order[dependency]...)
		}
		file := m.Name + ".ko.zst"
		order[m.Name] = append(order[m.Name], file)
		files[agentproto.SpareModules+"/"+file] = encoder.EncodeAll(m.Data, nil)
	}
	var index []byte
	for _, m := range spare {
		list := strings.Join(slices.Concat(order[m.Name], order[companions[m.Name]]), " ")
		for _, pattern := range append([]string{m.Name}, m.Aliases...) {
			index = fmt.Appendln(index, pattern, list)
		}
	}
	files[agentproto.SpareModules+"/index"] = index
	return files, nil
}
