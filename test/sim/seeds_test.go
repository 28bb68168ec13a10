package sim

import (
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/evenkeel-lb/evenkeel/internal/kube/agentlease"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
	"github.com/evenkeel-lb/evenkeel/test/sim/cluster"
)

var (
	seedsFlag = flag.String("seeds", "1-5", "the seeds to run: one, or a range such as 1-1000")
	nodesFlag = flag.Int("nodes", 0, "the size of every cluster, in place of the one that its seed draws")
	traceFlag = flag.Bool("print-trace", false, "print the trace of a seed that passes too")
)

// allSeeds is how many the long test plays.
const allSeeds = 1000

// settleLimit bounds each wait for the cluster to come to rest. The promises' own limits are well within it.
const settleLimit = 4 * time.Minute

func TestMain(m *testing.M) {
	// A seed's heap is small and short-lived. By default, collecting it would take a third of the time.
	debug.SetGCPercent(400)
	os.Exit(m.Run())
}

func TestSeeds(t *testing.T) {
	firstText, lastText, isRange := strings.Cut(*seedsFlag, "-")
	if !isRange {
		lastText = firstText
	}
	first, firstErr := strconv.ParseUint(firstText, 10, 64)
	last, lastErr := strconv.ParseUint(lastText, 10, 64)
	if firstErr != nil || lastErr != nil || last < first {
		t.Fatalf("-seeds is %q: give one number, or a range such as 1-1000", *seedsFlag)
	}
	playSeeds(t, first, last)
}

func playSeeds(t *testing.T, first, last uint64) {
	for seed := first; seed <= last; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			s := newScenario(seed, *nodesFlag)
			defer func() {
				if t.Failed() {
					t.Logf("to replay: go test ./test/sim -run TestSeeds -seeds %d -nodes %d", seed, s.config.Nodes)
				}
			}()
			cluster.Run(t, s.config, s.play)
		})
	}
}

// play starts the workloads, lets the events happen, mends everything, and takes the workloads away again.
func (s scenario) play(t *testing.T, c *cluster.Cluster) {
	r := &run{T: t, Cluster: c, scenario: s}
	c.Logf("%v", s)
	if s.filtersSources {
		c.FilterSources()
	}
	for _, w := range s.workloads {
		r.deploy(w)
	}
	r.await("the workloads to start", r.isServing)
	r.await("the reserve to form", r.hasReserve)
	r.pass(time.Second)
	for _, w := range s.workloads {
		c.StartLoad(w.load)
	}

	r.playEvents()
	r.await("the cluster to recover", func() bool { return c.Ready() && r.isServing() && len(c.Leftovers()) == 0 })
	c.StopLoads()
	if lost := c.Tally().Lost; s.isPlanned && len(lost) > 0 {
		t.Fatalf("nothing failed, yet %d connections were lost, the first %s", len(lost), lost[0])
	}
	for _, w := range s.workloads {
		r.await("a connection to "+w.name, func() bool { return r.connects(w.name) })
	}

	for _, w := range s.workloads {
		name := metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: w.name}
		c.Delete(&corev1.Service{ObjectMeta: name}, metav1.DeleteOptions{})
		c.Delete(&appsv1.Deployment{ObjectMeta: name}, metav1.DeleteOptions{})
	}
	r.await("everything to go", func() bool { return len(r.pods())+len(c.Leftovers()) == 0 })
	if *traceFlag {
		t.Logf("trace:\n%s", c.Trace())
	}
}

// run is a scenario that is being played.
type run struct {
	*testing.T
	Cluster *cluster.Cluster
	scenario
	// agenda has what is still to happen, in order.
	agenda []appointment
	// leaving counts the nodes that are being drained, and upgradedAt is when an agent was last replaced.
	leaving    int
	upgradedAt time.Time
}

// await stops the run at the first broken promise.
func (r *run) await(what string, done func() bool) {
	r.Helper()
	inTime := r.Cluster.Await(settleLimit, func() bool { return len(r.Cluster.Violations()) > 0 || done() })
	if violations := r.Cluster.Violations(); len(violations) > 0 {
		r.Fatal(violations[0])
	}
	if !inTime {
		r.Fatalf("waited %v for %s; left over: %q", settleLimit, what, r.Cluster.Leftovers())
	}
}

func (r *run) pass(duration time.Duration) {
	r.Helper()
	end := time.Now().Add(duration)
	r.await("time to pass", func() bool { return !time.Now().Before(end) })
}

func (r *run) apply(format string, args ...any) {
	r.Helper()
	if err := r.Cluster.Apply(fmt.Sprintf(format, args...)); err != nil {
		r.Fatal(err)
	}
}

func (r *run) deploy(w workload) {
	if w.podsComeFirst {
		r.apply("%s", w.deployment())
		r.await("the pods of "+w.name, func() bool { return r.Cluster.RolledOut(w.name) })
	}
	r.apply("%s", w.service())
	r.await("the address of "+w.name, func() bool { return cluster.Address(r.Cluster.Service(w.name)).IsValid() })
	r.apply("%s", w.deployment())
}

func (r *run) isServing() bool {
	for _, w := range r.workloads {
		if !r.Cluster.RolledOut(w.name) || r.Cluster.Owner(w.name) == nil {
			return false
		}
	}
	return true
}

// hasReserve reports whether all agents but the announcers are in reserve.
func (r *run) hasReserve() bool {
	inReserve := 0
	for _, lease := range apiserver.List[*coordinationv1.Lease](r.Cluster.API, cluster.Namespace) {
		if agentlease.InReserve(lease) {
			inReserve++
		}
	}
	return inReserve == max(r.config.Nodes-r.announcers, 0)
}

func (r *run) connects(service string) bool {
	conn := r.Cluster.Connect(service, cluster.Stream)
	conn.Close()
	return conn.Lost == ""
}

func (r *run) pods() []*corev1.Pod {
	return apiserver.List[*corev1.Pod](r.Cluster.API, metav1.NamespaceDefault)
}
