package filemem

import (
	"cmp"
	"os"
	"slices"
)

// An image is kept within these limits by copying unchanged pages to its newest layer.
const (
	maxLayers = 16
	maxRuns   = 8192
	minRuns   = 16 // the limit in a process that has no mappings to spare
	// Above manyRuns, a run of up to shortRun pages is copied, which is quicker than mapping it.
	manyRuns = 512
	shortRun = 2
	// An image's layers may store this many bytes that it does not use, or as many as it does.
	freeGarbage = 4 << 20
	// A hole in a layer takes no disk space, but costs more than anonymous zeros once touched.
	zerosPerPage = 32
)

// change is how a new image differs from an old one.
type change struct {
	written Pages // these must come from the new layer
	data    Pages // of the new image
	maxRuns int
	// store writes some of the written pages to a layer's file.
	store func(*os.File, Pages) error
}

// plan chooses the new image's runs. Those that the new layer must hold name fresh.
func (i *image) plan(c change, fresh *layer, holesAreFree bool) []run {
	var runs []run
	for _, r := range i.runs {
		for s := range c.written.spans(r.span) {
			runs = appendRun(appendRun(runs, run{span{r.first, s.first}, r.layer}), run{s, fresh})
			r.first = s.end
		}
		runs = appendRun(runs, r)
	}
	runs = i.mergeLayers(runs, fresh)
	return joinRuns(runs, fresh, c.maxRuns, func(r run) int {
		if !holesAreFree {
			return r.size()
		}
		data := c.data.count(r.span)
		return data + (r.size()-data)/zerosPerPage
	})
}

// mergeLayers moves whole layers into the fresh one, so that files and garbage stay bounded.
func (i *image) mergeLayers(runs []run, fresh *layer) []run {
	live, moved := map[*layer]int{}, 0
	for _, r := range runs {
		if r.layer == fresh {
			moved += r.size()
		} else if r.layer != nil {
			live[r.layer] += r.layer.stored.count(r.span)
		}
	}
	var kept []*layer
	garbage, allLive, allGarbage := map[*layer]int{}, moved, 0
	for _, l := range i.layers {
		if n, used := live[l]; used {
			kept, garbage[l] = append(kept, l), l.stored.count(i.all())-n
			allLive, allGarbage = allLive+n, allGarbage+garbage[l]
		}
	}

	// First go those that free the most for each page copied.
	slices.SortStableFunc(kept, func(a, b *layer) int { return cmp.Compare(live[a]*garbage[b], live[b]*garbage[a]) })
	for allGarbage > max(allLive, int(freeGarbage/i.pageSize)) {
		allGarbage, moved, kept = allGarbage-garbage[kept[0]], moved+live[kept[0]], kept[1:]
	}
	// Taking every layer of a like size makes sizes grow by steps, so that a page is seldom copied.
	if len(kept) >= maxLayers {
		slices.SortStableFunc(kept, func(a, b *layer) int { return live[a] - live[b] })
		for len(kept) >= maxLayers || len(kept) > 0 && live[kept[0]] <= moved {
			moved, kept = moved+live[kept[0]], kept[1:]
		}
	}

	var merged []run
	for _, r := range runs {
		if r.layer != nil && !slices.Contains(kept, r.layer) {
			r.layer = fresh
		}
		merged = appendRun(merged, r)
	}
	return merged
}

// joinRuns moves the cheapest runs into the fresh layer until few enough are left.
func joinRuns(runs []run, fresh *layer, limit int, cost func(run) int) []run {
	type candidate struct{ index, cost int }
	var candidates []candidate
	taken := make([]bool, len(runs))
	for n, r := range runs {
		if taken[n] = r.layer == fresh; !taken[n] {
			candidates = append(candidates, candidate{n, cost(r)})
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Or(a.cost-b.cost, a.index-b.index) })
	takenBeside := func(n int) (count int) {
		for _, side := range [...]int{n - 1, n + 1} {
			if side >= 0 && side < len(runs) && taken[side] {
				count++
			}
		}
		return count
	}
	left := len(runs)
	for _, c := range candidates {
		saved := takenBeside(c.index)
		if left > limit || saved == 2 && (c.cost == 0 || left > manyRuns && c.cost <= shortRun) {
			taken[c.index], left = true, left-saved
		}
	}
	var joined []run
	for n, r := range runs {
		if taken[n] && takenBeside(n) > 0 { // moving a run that joins nothing saves nothing
			r.layer = fresh
		}
		joined = appendRun(joined, r)
	}
	return joined
}
