package cluster

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
)

// Promise is one of the things that the cluster checks at every step. The file of each says exactly what.
type Promise string

// The promises.
const (
	OnlyVerifiedPods     Promise = "no connection goes to an unverified pod while a verified one exists"
	NoReleaseWithTraffic Promise = "no pod is released with traffic"
	OneOwner             Promise = "each address ends with one owner"
	NoHastyReset         Promise = "no connection is reset while a node that has it may yet answer"
	NothingLeftOver      Promise = "nothing is left over"
)

// Violation is a promise that was broken.
type Violation struct {
	Promise Promise
	At      time.Duration
	Detail  string
}

func (v Violation) String() string {
	return fmt.Sprintf("at %v, %q is broken: %s", v.At, v.Promise, v.Detail)
}

type promises struct {
	violations []Violation
	// unowned has the Services without exactly one owner, and leftovers what should be gone.
	unowned, leftovers deadlines
}

// podHistory is what the promises must know of a sandbox.
type podHistory struct {
	startedAt, stopBegan time.Time
	// answeredAt is when it first answered a health check, and releasedAt when the hold called it drained.
	answeredAt, releasedAt time.Time
	// inServiceSince is zero unless the pod is fit for traffic. See isFit.
	inServiceSince time.Time
	// droppedAt is the last step of its drain at which no new connection could go to it.
	droppedAt time.Time
	// lastPodUntil is zero unless, while it drained, one of its Services had no other pod and none on its way.
	// New connections never stop coming then, and it waits only for those from before this time.
	lastPodUntil time.Time
	// connections are those that are open, or lately were.
	connections []*Connection
}

// Violations lists the first breach of each promise. Switching a protection off excuses none.
func (c *Cluster) Violations() []Violation {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.promises.violations)
}

func (c *Cluster) violateLocked(promise Promise, format string, args ...any) {
	if slices.ContainsFunc(c.promises.violations, func(v Violation) bool { return v.Promise == promise }) {
		return
	}
	v := Violation{promise, time.Since(c.trace.start), fmt.Sprintf(format, args...)}
	c.promises.violations = append(c.promises.violations, v)
	c.Logf("VIOLATION %v", v)
}

func (c *Cluster) checkPromisesLocked() {
	services := c.balancedServices()
	c.followPodsLocked(services)
	for _, svc := range services {
		for _, route := range c.routesLocked(svc, 1) {
			c.checkChoiceLocked(svc, route)
		}
	}
	c.checkOwnersLocked(services)
	c.checkLeftoversLocked()
}

// balancedServices are those that have an address, and are going to keep it.
func (c *Cluster) balancedServices() []*corev1.Service {
	return slices.DeleteFunc(apiserver.List[*corev1.Service](c.API, ""), func(svc *corev1.Service) bool {
		return !Address(svc).IsValid() || svc.DeletionTimestamp != nil
	})
}

// deadlines has, for each thing that is wrong, for how long it has been so while it could have been put right.
type deadlines map[string]time.Duration

// advance forgets all that is no longer wrong, counts a step against the rest, and returns those past the limit.
// While evenkeel cannot be expected to act, their time starts again.
func (d *deadlines) advance(wrong []string, couldAct func() bool, limit time.Duration) (overdue []string) {
	last := *d
	*d = nil
	if len(wrong) == 0 || !couldAct() {
		return nil
	}
	*d = deadlines{}
	for _, what := range wrong {
		(*d)[what] = last[what] + Step
		if (*d)[what] > limit {
			overdue = append(overdue, what)
		}
	}
	return overdue
}
