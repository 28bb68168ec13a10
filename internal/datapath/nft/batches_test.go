package nft

import (
	"net/netip"
	"testing"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// poolOf has backends at which nothing listens.
func poolOf(name string, size int) *datapath.Pool {
	pool := &datapath.Pool{Name: name}
	for i := range size {
		ip := netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)})
		pool.Backends = append(pool.Backends, datapath.Backend{AddrPort: netip.AddrPortFrom(ip, 80)})
	}
	return pool
}

func TestOnlySlotsOutOfReachAreWrittenApart(t *testing.T) {
	const removed = -1
	for _, test := range []struct {
		name string
		// The kernel has the first size, and the others are set in turn.
		sizes       []int
		early, late int
	}{
		{"a new pool", []int{removed, 20}, 20, 0},
		{"an empty pool fills", []int{0, 20}, 20, 0},
		{"growth within the draw", []int{5, 8}, 0, 0},
		{"growth past the draw", []int{5, 20}, 12, 0},
		{"growth in two steps", []int{5, 16, 20}, 12, 0},
		{"shrinking within the draw", []int{8, 5}, 0, 0},
		{"shrinking to a smaller draw", []int{20, 5}, 0, 12},
		{"a pool empties", []int{20, 0}, 0, 20},
		{"a pool goes", []int{20, removed}, 0, 20},
		{"a pool goes and comes back", []int{5, removed, 20}, 12, 0},
	} {
		s := newState(false)
		for i, size := range test.sizes {
			var service datapath.Service
			if size != removed {
				address := datapath.Address{IP: netip.MustParseAddr("192.0.2.1"), Port: 80, Protocol: datapath.TCP}
				service.Frontends = []datapath.Frontend{{Address: address, Route: datapath.Route{Pool: poolOf("web", size)}}}
			}
			s.setService(datapath.ServiceKey{Name: "web"}, service)
			if i == 0 {
				s.changes.elements, s.changes.formerSizes = map[element]int8{}, map[poolID]int{}
			}
		}
		if early, late := s.unreachedSlots(); len(early) != test.early || len(late) != test.late {
			t.Errorf("%s: %d slots are early and %d late, want %d and %d", test.name, len(early), len(late), test.early, test.late)
		}
	}
}
