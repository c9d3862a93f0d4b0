package main

import "testing"

func TestPortFlags(t *testing.T) {
	o, err := (&labFlags{memory: "1G", publish: []string{"80-81"}, hostPorts: []string{"5000"}}).options()
	if f := o.Forwards; err != nil || len(f) != 3 || !f[1].Inward || f[1].Listen != "127.0.0.1:81" || f[2].Inward {
		t.Errorf("%+v, %v", f, err)
	}
	for _, ports := range []string{"", "0", "65536", "9-8", "1-2000", "http", "80-", "4999-5001"} {
		if _, err := (&labFlags{
			memory: "1G", publish: []string{ports}, hostPorts: []string{"5000"},
		}).options(); err == nil {
			t.Errorf("--publish %q was accepted", ports)
		}
	}
}

func FuzzPorts(f *testing.F) {
	f.Add("8000-8009")
	f.Fuzz(func(t *testing.T, text string) {
		if first, last, err := parsePorts(text); err == nil && (first < 1 || first > last || last > 65535) {
			t.Errorf("%q gave %d-%d", text, first, last)
		}
	})
}
