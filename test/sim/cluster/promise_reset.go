package cluster

import (
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/datapath/conntrack"
)

// NoHastyReset: a connection that its node still tracks, to a pod that still listens, is reset
// only after that node has been out of reach for doubtTime. Neither a stale view nor a short break resets it.

// doubtTime is the 5 s that a missing node is waited for.
const doubtTime = 5 * time.Second

func (c *Cluster) checkResetLocked(conn *Connection, stalled time.Duration) {
	via := c.nodeNamed[conn.Via]
	isTracked := via.isOn() && slices.ContainsFunc(via.Kernel.Tracked(), func(f conntrack.Flow) bool { return f.Client == conn.packet.Client })
	if isTracked && conn.sandbox.isListening && stalled < doubtTime {
		c.violateLocked(NoHastyReset, "one to %s by way of %s was reset after %v", conn.Pod, conn.Via, stalled)
	}
}
