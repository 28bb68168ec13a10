package lifecycle

import (
	"slices"
	"time"
)

const (
	// Quiet is how long no connection must arrive before those who confirm nothing,
	// such as kube-proxy, are taken to have dropped a pod. That syncs at most once a second.
	Quiet = 1500 * time.Millisecond
	// ProxySync is how long a busy node's proxy is given to finish a sync that it began before a pod was serving.
	ProxySync = 3 * time.Second
	// UDPIdle is how long a UDP flow counts after its last packet. It is the
	// usual time that a DNS client waits for an answer.
	UDPIdle = 5 * time.Second
	// UDPExpiry is how much longer nodes are given to forget such a flow. Until
	// they have, a client that uses the same port again still reaches the pod.
	UDPExpiry = 3 * time.Second
	// RestartGrace bounds the hold of a container that is stopped for a failed probe.
	RestartGrace = 2 * time.Second
	// ShutdownNotice is how long even an idle such pod waits. Kubelet stops pods
	// for a node's shutdown without waiting for the API to hear of it.
	ShutdownNotice = time.Second
	// ShutdownLimit bounds a hold during a shutdown or an eviction by kubelet, whose own limits the API does not show.
	ShutdownLimit = 10 * time.Second
)

// Confirmation is what the balancers have confirmed of a pod that is going.
type Confirmation uint8

// They are ordered from least to most, so the lowest of several is the one to go by.
const (
	// Unconfirmed means that a balancer may still pick the pod, as it has not heard that the pod is going.
	Unconfirmed Confirmation = iota
	// LastResort means that the balancer knows that the pod is terminating,
	// and has nothing better.
	LastResort
	// Dropped means that no balancer sends the pod new connections.
	Dropped
)

// ConfirmationOf reads the reports on one Service, and returns the lowest of their answers:
//
//	The report's pod is            Its writer     Answer
//	in rotation, not terminating   (any)          Unconfirmed
//	listed, not terminating        announces      Unconfirmed
//	in rotation, terminating       (any)          LastResort
//	listed, not terminating        stands by      Dropped
//	terminating, out of rotation   (any)          Dropped
//	not listed                     (any)          Dropped
//
// While no report says who announces, every agent counts as announcing: it may have taken over, and failed to say so.
// Without any report the answer is Dropped: a balancer must report before it sends to a pod.
// A dead agent's report counts until the controller deletes it, as its kernel may still forward.
func ConfirmationOf(uid string, views []View) Confirmation {
	confirmation := Dropped
	hasAnnouncer := slices.ContainsFunc(views, func(v View) bool { return v.Announcing })
	for _, v := range views {
		mayAnnounce := v.Announcing || !hasAnnouncer && !v.External
		switch m, known := v.Members[uid]; {
		case known && !m.Terminating && (mayAnnounce || m.InRotation):
			return Unconfirmed
		case m.InRotation:
			confirmation = LastResort
		}
	}
	return confirmation
}

// HoldBudget is how much of a deletion's grace period the hold may use. It
// leaves the application what it had before the webhook added to it. If
// whoever deletes the pod allows less, the two share what there is.
func HoldBudget(podGrace, added, deletionGrace time.Duration) time.Duration {
	own := max(podGrace-added, 0)
	return max(deletionGrace-own, min(deletionGrace/2, added))
}

// HasSuccessor reports whether a flow that leaves the pod would reach another pod of this Service.
// Some agent must have heard that the pod is going, though that of its own node may be down.
func HasSuccessor(uid string, views []View) bool {
	fallsBack := func(v View) bool { return v.Members[uid].Terminating && v.Members[uid].InRotation }
	if slices.ContainsFunc(views, fallsBack) {
		return false
	}
	for _, v := range views {
		if v.External || !v.Members[uid].Terminating {
			continue
		}
		for _, m := range v.Members {
			if m.State == Active && !m.Terminating {
				return true
			}
		}
	}
	return false
}
