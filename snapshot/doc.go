// Package snapshot stores named sets of small blobs and large sparse streams in a folder, and
// moves them between stores. It knows nothing of virtual machines: a vmm checkpoint is stored as a
// blob for its state, and a stream for its memory and for each disk.
//
// A stream is cut into 4 KiB pages. Pages are found by their SHA-256, so equal ones are stored
// once and zero ones not at all; new ones are compressed sixteen at a time into chunks, and
// appended to a pack file. A manifest says which stored pages make up each stream.
// docs/snapshot-format.md gives the bytes.
//
// A pack is kept while a manifest refers to it or an operation pins it. It is rewritten only if
// nobody pinned it from the moment that its live pages were counted.
//
// Lock order: Store.saving or Store.collecting or sparseStream.mu; then pageIndex.mu;
// then Store.mu or pack.opening.
package snapshot
