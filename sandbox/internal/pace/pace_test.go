package pace

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kosa8-vmm/kosa8/cow"
)

const readTime = 10 * time.Millisecond

type slowData struct{ cow.Sparse }

func (slowData) ReadAt(p []byte, _ int64) (int, error) {
	time.Sleep(readTime)
	return len(p), nil
}

// The clock is synctest's, so the times are exact.
func TestASaveRestsOnlyWhileItIsInTheWay(t *testing.T) {
	const reads = 11
	const fullSpeed, rested = reads * readTime, (reads + (reads-1)*(share-1)) * readTime
	for name, c := range map[string]struct {
		prepare func(p *Pacer, cancel func())
		want    time.Duration
	}{
		"alone":              {func(*Pacer, func()) {}, fullSpeed},
		"cores to spare":     {func(p *Pacer, _ func()) { p.Work() }, fullSpeed},
		"no core to spare":   {func(p *Pacer, _ func()) { p.Work(); p.Work() }, rested},
		"the work is done":   {func(p *Pacer, _ func()) { p.Work(); p.Work()() }, fullSpeed},
		"someone waits":      {func(p *Pacer, _ func()) { p.Work(); p.Work(); p.Hurry() }, fullSpeed},
		"someone had":        {func(p *Pacer, _ func()) { p.Work(); p.Work(); p.Hurry()() }, rested},
		"the save has ended": {func(p *Pacer, cancel func()) { p.Work(); p.Work(); cancel() }, fullSpeed},
		"someone comes during a rest": {func(p *Pacer, _ func()) {
			p.Work()
			p.Work()
			time.AfterFunc(readTime+recheck/2, func() { p.Hurry() })
		}, fullSpeed + recheck},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				p := &Pacer{Cores: 4}
				c.prepare(p, cancel)
				data, start := p.Pace(ctx, slowData{}), time.Now()
				for range reads {
					if n, err := data.ReadAt(make([]byte, 3), 0); n != 3 || err != nil {
						t.Fatal(n, err)
					}
				}
				if took := time.Since(start); took != c.want {
					t.Errorf("took %v, want %v", took, c.want)
				}
			})
		})
	}
}
