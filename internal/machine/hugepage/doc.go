// Package hugepage keeps the memory of a space in huge pages, and gives back those that are free.
//
// A write to a huge page that a fork shares splits it, and copies one small page. That is the least memory, but each
// further page then costs the guest a fault, and each later fork 512 page table entries in place of one. So a Keeper
// has the kernel collapse split pages again: at once where the guest is writing, and at leisure where nothing is
// shared any more. A collapse changes no byte.
//
// Lock order: Keeper.changing, then the space's locks. Keeper.schedule and budget.mu are taken last.
package hugepage

// Size is that of a huge page, in bytes.
const Size = 2 << 20
