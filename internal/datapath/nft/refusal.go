package nft

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// All changes share a transaction, so one that is too large for the kernel
// would fail the others too, again and again. It is set aside instead.

// largeService is the least size that a refused transaction is blamed on.
const largeService = 1000

func isTooLarge(err error) bool {
	return errors.Is(err, unix.EMSGSIZE) || errors.Is(err, unix.ENOMEM)
}

// Refused reports whether the last Commit left out a Service's change, because
// the kernel had no room for it. It is tried again every AuditInterval.
func (t *Table) Refused(key datapath.ServiceKey) bool {
	_, refused := t.refused[key]
	return refused
}

// setAside takes back the largest Service's change, and reports whether there was one.
func (t *Table) setAside(cause error) bool {
	var largest datapath.ServiceKey
	most := 0
	for key := range t.written {
		if size := sizeOf(t.state.spec(key)); size > most && !t.Refused(key) {
			largest, most = key, size
		}
	}
	if most < largeService {
		return false
	}
	t.log.Error("the kernel has no room for a Service's change, so the others go on without it",
		"service", largest.String(), "error", cause)
	t.refused[largest] = t.state.spec(largest)
	t.state.setService(largest, narrowed(t.written[largest], t.refused[largest]))
	return true
}

func (t *Table) retryRefused() {
	for key, service := range t.refused {
		t.SetService(key, service)
	}
}

// sizeOf is roughly the number of a Service's elements.
func sizeOf(s datapath.Service) int {
	size := len(s.Frontends) + len(s.Senders)
	pools, lists := map[*datapath.Pool]bool{nil: true}, map[*datapath.Sources]bool{nil: true}
	for _, f := range s.Frontends {
		for _, pool := range []*datapath.Pool{f.Route.Pool, f.Inside.Pool} {
			if !pools[pool] {
				pools[pool] = true
				size += len(pool.Backends)
			}
		}
		if !lists[f.Sources] {
			lists[f.Sources] = true
			size += len(f.Sources.Prefixes)
		}
	}
	return size
}

// narrowed keeps only those of the frontends and sources that are still wanted.
func narrowed(s, wanted datapath.Service) datapath.Service {
	asked := make(map[datapath.Address]*datapath.Sources, len(wanted.Frontends))
	for _, f := range wanted.Frontends {
		asked[f.Address] = f.Sources
	}
	lists := map[*datapath.Sources]*datapath.Sources{}
	var frontends []datapath.Frontend
	for _, f := range s.Frontends {
		sources, isWanted := asked[f.Address]
		if sources != nil {
			if lists[sources] == nil {
				lists[sources] = alsoIn(sources, f.Sources)
			}
			f.Sources = lists[sources]
		}
		if isWanted {
			frontends = append(frontends, f)
		}
	}
	s.Frontends = frontends
	return s
}

// alsoIn leaves out the prefixes that would have to be added to the other list, which may be nil.
func alsoIn(s, other *datapath.Sources) *datapath.Sources {
	listed := map[netip.Prefix]bool{}
	if other != nil {
		for _, prefix := range other.Prefixes {
			listed[prefix] = true
		}
	}
	isNew := func(p netip.Prefix) bool { return !listed[p] }
	return &datapath.Sources{Name: s.Name, Prefixes: slices.DeleteFunc(slices.Clone(s.Prefixes), isNew)}
}
