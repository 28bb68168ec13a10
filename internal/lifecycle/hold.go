package lifecycle

import (
	"fmt"
	"time"
)

const (
	// Quiet is how long no connection must arrive before in-cluster proxies,
	// which confirm nothing, are taken to have dropped a pod. kube-proxy syncs
	// at most once a second.
	Quiet = 1500 * time.Millisecond
	// UDPIdle is how long a UDP flow counts after its last packet. It is the
	// usual time that a DNS client waits for an answer.
	UDPIdle = 5 * time.Second
	// UDPExpiry is how much longer nodes are given to forget such a flow. Until
	// they have, a client that uses the same port again still reaches the pod.
	UDPExpiry = 3 * time.Second
	// RestartGrace bounds the hold of a pod that is not being deleted. Its
	// container is stopped for a failed probe or a node's distress, and
	// nothing is going to take its traffic away.
	RestartGrace = 2 * time.Second
	// ShutdownNotice is how long even an idle such pod waits. Kubelet stops pods
	// for a node's shutdown without waiting for the API to hear of it.
	ShutdownNotice = time.Second
	// ShutdownLimit bounds a hold during a shutdown, whose own limit the API does not show.
	ShutdownLimit = 10 * time.Second
)

// Held is what is known about a pod whose SIGTERM is being held.
type Held struct {
	// For is the time since kubelet called, and SinceArrival the time since
	// then or since the last new connection, whichever is shorter.
	For, SinceArrival time.Duration
	Timeout, Minimum  time.Duration
	Terminating       bool
	// Balancer is the worst answer of the balancers that serve the pod.
	Balancer Release
	// Replaceable is true if another pod is on its way to take the traffic.
	Replaceable bool
	Open        int
	// RecentUDP is true for UDPExpiry after a UDP flow has last counted.
	RecentUDP bool
	// Blind is true if the node's conntrack cannot see the pod's traffic.
	Blind bool
}

// AwaitsBalancer reports whether the pod cannot have drained, whatever its connections.
func (h Held) AwaitsBalancer() bool {
	return h.Balancer == Unconfirmed || h.Balancer == LastResort && h.Replaceable
}

// Release is how far a balancer has let go of a pod.
type Release uint8

// The zero Release confirms nothing.
const (
	Unconfirmed Release = iota
	// LastResort means that the balancer knows that the pod is terminating,
	// and has nothing better.
	LastResort
	Released
)

// ReleaseOf reads the reports on one Service. A balancer that only stands by
// is not waited for.
func ReleaseOf(uid string, views []View) Release {
	release := Released
	for _, v := range views {
		switch m, known := v.Members[uid]; {
		case known && !m.Terminating && (v.Announcing || m.InRotation):
			return Unconfirmed
		case m.InRotation:
			release = LastResort
		}
	}
	return release
}

// HoldVerdict says whether SIGTERM may come.
type HoldVerdict struct {
	Release bool
	// Drained is false if the pod is released because time ran out.
	Drained bool
	// Reason says what the hold waits for, or was waiting for in the end.
	Reason string
}

// Hold applies the hold's rules.
func Hold(h Held) HoldVerdict {
	if !h.Terminating {
		reason := fmt.Sprintf("%d open connections", h.Open)
		return HoldVerdict{h.Open == 0 && h.For >= ShutdownNotice || h.For >= min(RestartGrace, h.Timeout), h.Open == 0, reason}
	}
	reason := h.obstacle()
	switch {
	case reason != "":
	case h.SinceArrival < Quiet:
		reason = "new connections may still arrive"
	case h.For < h.Minimum:
		reason = "the minimum drain time has not passed"
	default:
		return HoldVerdict{Release: true, Drained: true}
	}
	return HoldVerdict{Release: h.For >= h.Timeout, Reason: reason}
}

func (h Held) obstacle() string {
	switch {
	case h.Balancer == Unconfirmed:
		return "the balancer has not confirmed that it dropped the pod"
	case h.AwaitsBalancer():
		return "the balancer still sends to the pod, until another is ready and that change is applied"
	case h.Blind:
		return "this node's conntrack cannot see the pod's connections"
	case h.Open > 0:
		return fmt.Sprintf("%d open connections", h.Open)
	case h.RecentUDP:
		return "idle UDP flows may still lead to the pod"
	}
	return ""
}

// HoldBudget is how much of a deletion's grace period the hold may use. It
// leaves the application what it had before the webhook added to it. If
// whoever deletes the pod allows less, the two share what there is.
func HoldBudget(podGrace, added, deletionGrace time.Duration) time.Duration {
	own := max(podGrace-added, 0)
	return max(deletionGrace-own, min(deletionGrace/2, added))
}
