package snapshot

import (
	"fmt"
	"testing"
)

// benchData is distinct pages that compress to about half.
func benchData() []byte {
	data := noise(1, 16384)
	for i := range data {
		if i%64 >= 32 {
			data[i] = byte(i % 7)
		}
	}
	return data
}

type discardAt struct{}

func (discardAt) WriteAt(b []byte, _ int64) (int, error) { return len(b), nil }

func BenchmarkStore(b *testing.B) {
	data, s := benchData(), open(b, b.TempDir())
	run := func(name string, f func(b *testing.B)) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				f(b)
			}
		})
	}
	run("new", func(b *testing.B) { save(b, s, "a", data); removeAll(b, s) })
	save(b, s, "a", data)
	count := 0
	run("unchanged", func(b *testing.B) { count++; save(b, s, fmt.Sprint(count), data) })
	n := get(b, s, "a")
	run("load", func(b *testing.B) { must(b, n.Load(ctx, "ram", discardAt{}, nil)) })
}
