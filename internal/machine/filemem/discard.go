package filemem

// Discard frees the pages in a range that were written since the last fork. They go back to what they held then, so
// the next fork need not store them. The range must be of whole pages.
func (m *Memory) Discard(e Extent) error {
	return m.shared(func() error {
		if m.holder == nil {
			return nil
		}
		return m.holder.Discard(e)
	})
}

// Discard implements Holder. Where marks say what is dirty, it does nothing: a hypervisor may have the pages wired.
func (v *View) Discard(e Extent) error {
	if !v.usesMarks() {
		dropPrivate(v.data[e.Offset:][:e.Length])
	}
	return nil
}
