// Package tree orders sandboxes by their ancestry. It holds no locks.
package tree

import (
	"cmp"

	"github.com/kosa8-vmm/kosa8/client"
)

// Walk visits each sandbox after its nearest ancestor, with the lines that lead to it.
func Walk(infos []client.Info, visit func(prefix string, info client.Info)) {
	listed, children := map[string]bool{}, map[string][]client.Info{}
	for _, info := range infos {
		above := cmp.Or(info.Parent, info.Ancestor)
		listed[info.Name], children[above] = true, append(children[above], info)
	}
	var walk func(info client.Info, prefix, indent string)
	walk = func(info client.Info, prefix, indent string) {
		visit(prefix, info)
		for i, child := range children[info.Name] {
			if i < len(children[info.Name])-1 {
				walk(child, indent+"├─ ", indent+"│  ")
			} else {
				walk(child, indent+"└─ ", indent+"   ")
			}
		}
	}
	for _, info := range infos {
		if !listed[cmp.Or(info.Parent, info.Ancestor)] {
			walk(info, "", "")
		}
	}
}
