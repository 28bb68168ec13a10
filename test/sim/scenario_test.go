package sim

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/election"
	"github.com/evenkeel-lb/evenkeel/test/sim/cluster"
	"github.com/evenkeel-lb/evenkeel/test/sim/draw"
)

// eventsLast is the time within which all of a scenario's events begin.
const eventsLast = 30 * time.Second

// scenario is all that a seed decides before the cluster starts.
type scenario struct {
	config     cluster.Config
	announcers int
	workloads  []workload
	events     []event
	// isPlanned is true if nothing fails. Then no connection may be lost.
	isPlanned bool
	// filtersSources keeps every node but the announcer from replying directly.
	filtersSources bool
}

func (s scenario) String() string {
	return fmt.Sprintf("%+v, planned: %t, filters sources: %t, workloads: %+v", s.config, s.isPlanned, s.filtersSources, s.workloads)
}

// workload is a Service, its Deployment and its clients.
type workload struct {
	name, policy string
	replicas     int
	// isGated is false for a Service that switches the gate off, so that only the agents keep traffic from new pods.
	isGated bool
	// ownHook gives the pods a preStop hook, which gets wrapped.
	ownHook bool
	// podsComeFirst leaves the first pods with a provisional hook, or with a hook of their own to the stall.
	podsComeFirst bool
	load          cluster.Load
}

func newScenario(seed uint64, nodes int) scenario {
	luck := draw.Seed(seed)
	s := scenario{
		config:     cluster.Config{Seed: seed, Nodes: cmp.Or(nodes, drawSize(luck.For("size").Rand()))},
		announcers: election.DefaultAnnouncers,
		isPlanned:  luck.For("planned").Chance(0.25),

		filtersSources: luck.For("sources").Chance(0.25),
	}
	// With the default, only the large clusters would have a reserve.
	if s.config.Nodes > 4 && s.config.Nodes <= s.announcers {
		s.announcers = 3 + luck.For("announcers").Below(2)
		s.config.Values = []string{fmt.Sprint("agent.announcers=", s.announcers)}
	}
	random := luck.For("workloads").Rand()
	for _, name := range []string{"web", "api"}[:1+random.IntN(2)] {
		w := drawWorkload(random, name)
		// Where nothing fails, even one retransmission counts as loss.
		if w.load.Kind == cluster.Stream && !s.isPlanned {
			w.load.Kind = cluster.Patient
		}
		s.workloads = append(s.workloads, w)
	}
	random = luck.For("events").Rand()
	for i := range 4 + random.IntN(8) {
		kinds := plannedEvents
		if !s.isPlanned && random.IntN(2) == 0 {
			kinds = failures
		}
		s.events = append(s.events, event{
			happen: pick(random, kinds...), at: time.Duration(random.Int64N(int64(eventsLast))), luck: luck.For("event").Nth(i),
		})
	}
	return s
}

// drawSize makes most clusters small, as a seed's cost grows with its nodes.
func drawSize(random *rand.Rand) int {
	switch thousandth := random.IntN(1000); {
	case thousandth < 2:
		return 500
	case thousandth < 5:
		return 100 + random.IntN(150)
	case thousandth < 20:
		return 33 + random.IntN(30)
	case thousandth < 150:
		return 7 + random.IntN(10)
	}
	return 3 + random.IntN(4)
}

func TestTheSeedsSpanAllSizes(t *testing.T) {
	var sizes []int
	for seed := range uint64(allSeeds) {
		sizes = append(sizes, newScenario(seed+1, 0).config.Nodes)
	}
	if slices.Min(sizes) != 3 || slices.Max(sizes) != 500 {
		t.Errorf("the clusters have %d to %d nodes", slices.Min(sizes), slices.Max(sizes))
	}
}

func pick[T any](random *rand.Rand, options ...T) T { return options[random.IntN(len(options))] }

func drawWorkload(random *rand.Rand, name string) workload {
	return workload{
		name:          name,
		policy:        pick(random, "Cluster", "Local"),
		replicas:      2 + random.IntN(4),
		isGated:       random.IntN(4) > 0,
		ownHook:       random.IntN(4) == 0,
		podsComeFirst: random.IntN(5) == 0,
		load: cluster.Load{
			Service: name,
			Kind:    pick(random, cluster.Stream, cluster.Stream, cluster.KeepAlive),
			// With sparse traffic, a pod's quiet proves nothing.
			Every: pick(random, cluster.Step, 500*time.Millisecond, 3*time.Second),
			Lasts: pick(random, cluster.Step, 3*time.Second, 8*time.Second),
		},
	}
}

func (w workload) service() string {
	return fmt.Sprintf(`
apiVersion: v1
kind: Service
metadata: {name: %[1]s, annotations: {evenkeel.io/gate: "%[2]t"}}
spec:
  type: LoadBalancer
  externalTrafficPolicy: %[3]s
  selector: {app: %[1]s}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: %[1]s}
spec: {maxUnavailable: 1, selector: {matchLabels: {app: %[1]s}}}
`, w.name, w.isGated, w.policy)
}

func (w workload) deployment() string {
	hooks := "{}"
	if w.ownHook {
		hooks = "{preStop: {exec: {command: [/bin/flush]}}}"
	}
	return fmt.Sprintf(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: %[1]s}
spec:
  replicas: %[2]d
  template:
    metadata: {labels: {app: %[1]s}}
    spec:
      containers: [{name: app, ports: [{containerPort: 8080}], lifecycle: %[3]s}]
`, w.name, w.replicas, hooks)
}
