// Command kosa8-lab runs commands, or the kosa8 daemon, on an emulated host that has KVM. See docs/lab.md.
package main
