//go:build privileged

package tunnel

import (
	"errors"
	"syscall"
	"testing"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
)

func TestAWalkMayBeLongerThanTheTTLCanCount(t *testing.T) {
	const nodes = relay.MaxCountedWalk + 11
	n := newNetworkOf(t, nodes, false, false)
	n.announce(0, false)
	only := func(node int) []int {
		weights := make([]int, nodes)
		weights[0], weights[node] = -1, 1
		return weights
	}
	n.apply(only(1)...)
	// In a quarter of the buckets, that node is past the thirtieth.
	open := flows{}
	for range 40 {
		conn, err := n.dial("tcp")
		must(t, err)
		open[conn] = 1
	}
	n.apply(only(2)...)
	must(t, open.check(1, patience))

	run(t, n.nodes[1].host, "conntrack", "-F")
	for conn := range open {
		if _, err := ask(conn, 1, patience); !errors.Is(err, syscall.ECONNRESET) {
			t.Fatalf("a connection that no node knows gets %v", err)
		}
	}
}
