package nft

import (
	"encoding/binary"
	"iter"
	"slices"
)

// While anything on the machine listens for changes to nftables, as our monitor does, the
// kernel takes 8 KiB for each element of a transaction, and keeps it all until the end.
// So the slots that no packet can reach are written apart from a large change, in batches.
// Packets still see the change all at once.

// slotsPerBatch takes 16 MiB of that memory.
const slotsPerBatch = 2000

// reach is the number of slots among which a pool of this size draws.
func reach(backends int) int {
	if backends == 0 {
		return 0
	}
	return 1 << drawClass(backends)
}

// unreachedSlots returns the new slots that no packet reaches before the
// change, and the former ones that none reaches after it.
func (s *state) unreachedSlots() (early, late []element) {
	for e, delta := range s.changes.elements {
		if e.set != setBackends {
			continue
		}
		key := []byte(e.key)
		id, slot := poolID(binary.NativeEndian.Uint32(key)), int(binary.NativeEndian.Uint32(key[4:]))
		switch {
		case delta > 0 && slot >= reach(s.changes.formerSizes[id]):
			early = append(early, e)
		case delta < 0 && (s.pools[id] == nil || slot >= reach(len(s.pools[id].slots))):
			late = append(late, e)
		}
	}
	return early, late
}

// update writes the changes, most of the time in a single transaction.
func (t *Table) update() error {
	// Where transactions are limited, batches would build a table that no restart could load.
	if len(t.state.changes.elements) <= t.batchSize || t.kernel.limit != 0 {
		return t.switchOver(nil)
	}
	early, late := t.state.unreachedSlots()
	if err := t.inBatches(early, t.kernel.addElements); err != nil {
		return err
	}
	if err := t.switchOver(setOf(late)); err != nil {
		return err
	}
	// The kernel has the change, so it cannot be set aside any more.
	clear(t.written)
	return t.inBatches(late, t.kernel.deleteElements)
}

// inBatches strikes what it has written off the changes, which the caller may try again.
func (t *Table) inBatches(elements []element, queue func(iter.Seq[element]) error) error {
	for batch := range slices.Chunk(elements, t.batchSize) {
		if err := queue(t.supported(slices.Values(batch))); err != nil {
			return err
		}
		if err := t.kernel.commit(); err != nil {
			return err
		}
		for _, e := range batch {
			delete(t.state.changes.elements, e)
		}
	}
	return nil
}
