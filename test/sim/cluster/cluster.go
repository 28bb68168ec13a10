// Package cluster runs the real controller, agents and holds in a model of a Kubernetes cluster,
// inside one synctest bubble. A test applies YAML, acts, advances time and reads what has become
// of it. At every step, the cluster checks evenkeel's promises.
//
// Its methods are for the bubble's root goroutine.
package cluster

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/internal/daemon"
	"github.com/evenkeel-lb/evenkeel/internal/datapath/fake"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
	"github.com/evenkeel-lb/evenkeel/test/sim/draw"
	"github.com/evenkeel-lb/evenkeel/test/sim/network"
)

const (
	// Step is how often clients act and the promises are checked.
	Step = 100 * time.Millisecond
	// reactionTime is how long Kubernetes' own controllers and kubelets take to notice a change.
	reactionTime = 10 * time.Millisecond

	// Pool is the default AddressPool's range. It is on the nodes' subnet, 10.0.0.0/16.
	Pool = "10.0.200.1-10.0.200.100"
)

// Config describes a cluster. The zero value has three nodes and the chart's defaults.
type Config struct {
	Seed uint64
	// Nodes are named n1, n2 and so on.
	Nodes int
	// Values are the chart's, as in protection.gate=false or agent.announcers=2.
	Values []string
}

// Cluster is one simulated cluster.
type Cluster struct {
	API     *apiserver.Server
	Network *network.Network

	seed    draw.Seed
	values  values
	trace   trace
	kernels *fake.Network
	// apiHost is where the API server calls webhooks from.
	apiHost *network.Host
	// ctx ends with the test, and running counts the goroutines that must end after it.
	ctx     context.Context
	running sync.WaitGroup
	// changed wakes the models of Kubernetes' controllers and kubelets.
	changed chan struct{}

	// mu guards the fields below, and those of nodes, daemons, sandboxes and connections.
	// Nothing waits for time to pass while holding it.
	mu              sync.Mutex
	nodes           []*Node
	nodeNamed       map[string]*Node
	controllers     []*Daemon
	sandboxes       map[types.UID]*sandbox
	sandboxAt       map[netip.Addr]*sandbox
	podAddresses    int
	busyDeployments map[types.UID]bool
	// partitioned is true from a partition until it heals.
	partitioned bool
	// hasHadFirewall spares large clusters the search for one.
	hasHadFirewall bool
	healedAt       time.Time
	clients        clients
	promises       promises
}

// prepareProcess silences the libraries' own logs. It also removes their pause after an error,
// which remembers the time across bubbles, whose clocks all start at the same moment.
var prepareProcess = sync.OnceFunc(func() {
	utilruntime.ErrorHandlers = nil
	daemon.NewLogger(io.Discard, slog.LevelError+1)
})

// Run installs evenkeel in a new cluster, waits until it is ready, and calls test. If the test fails,
// the trace is logged. A goroutine that a daemon leaves behind fails it too.
func Run(t *testing.T, config Config, test func(*testing.T, *Cluster)) {
	t.Helper()
	prepareProcess()
	chart, err := renderChart(append([]string{"pool.addresses=[" + Pool + "]"}, config.Values...))
	if err != nil {
		t.Fatal(err)
	}
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(context.Background())
		c := newCluster(ctx, draw.Seed(config.Seed), chart.values)
		defer func() {
			if t.Failed() {
				t.Logf("trace:\n%s", c.Trace())
			}
			cancel()
			c.running.Wait()
			c.API.Close()
			// client-go sleeps through some back-offs whatever its context says.
			time.Sleep(2 * time.Minute)
		}()
		if err := c.start(chart.manifest, cmp.Or(config.Nodes, 3)); err != nil {
			t.Fatal(err)
		}
		test(t, c)
	})
}

func newCluster(ctx context.Context, seed draw.Seed, values values) *Cluster {
	c := &Cluster{
		Network:         network.New(),
		seed:            seed,
		values:          values,
		trace:           trace{start: time.Now()},
		kernels:         fake.NewNetwork(),
		ctx:             ctx,
		changed:         make(chan struct{}, 1),
		nodeNamed:       map[string]*Node{},
		sandboxes:       map[types.UID]*sandbox{},
		sandboxAt:       map[netip.Addr]*sandbox{},
		busyDeployments: map[types.UID]bool{},
	}
	c.apiHost = c.Network.AddHost("apiserver", netip.MustParsePrefix("10.0.0.1/16"))
	c.kernels.SetReachable(c.Network.Reachable)
	c.API = apiserver.New(seed, c.dialService)
	c.API.Observe(func(old, current client.Object) {
		switch cmp.Or(current, old).(type) {
		case *corev1.Pod, *corev1.Node, *corev1.Service, *appsv1.Deployment, *policyv1.PodDisruptionBudget:
			c.wakeModels()
		}
	})
	return c
}

func (c *Cluster) start(manifest string, nodes int) error {
	if err := c.install(manifest); err != nil {
		return fmt.Errorf("installing the chart: %w", err)
	}
	c.running.Go(c.runModels)
	for i := range c.values.Controller.Replicas {
		c.addController(i + 1)
	}
	// Nodes join in waves. All at once, each agent would find no announcers, and list the whole cluster.
	firstWave := min(nodes, c.values.Agent.Announcers+8)
	for _, total := range []int{firstWave, nodes} {
		for len(c.Nodes()) < total {
			c.AddNode()
		}
		if !c.Await(time.Minute, c.Ready) {
			return fmt.Errorf("evenkeel is not ready on %d nodes after a minute", total)
		}
		if total < nodes {
			c.Advance(3 * time.Second)
		}
	}
	c.Logf("evenkeel is ready on %d nodes", nodes)
	return nil
}

// Ready reports whether each controller, and the agent and the hold of each node that has power, is ready.
func (c *Cluster) Ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range c.daemonsLocked() {
		if d.process == nil || !d.process.ready {
			return false
		}
	}
	return true
}

// Advance lets time pass, in whole steps.
func (c *Cluster) Advance(duration time.Duration) { c.Await(duration, func() bool { return false }) }

// Await lets time pass until done says so after a step, and reports whether that was within the limit.
func (c *Cluster) Await(limit time.Duration, done func() bool) bool {
	synctest.Wait()
	for deadline := time.Now().Add(limit); !done(); {
		if !time.Now().Before(deadline) {
			return false
		}
		time.Sleep(Step)
		synctest.Wait()
		c.mu.Lock()
		c.stepClientsLocked()
		c.checkPromisesLocked()
		c.mu.Unlock()
	}
	return true
}

func (c *Cluster) wakeModels() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
}

// update changes the models' state, and has them react.
func (c *Cluster) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.wakeModels()
}

// runModels is all of Kubernetes but its API server. Each pass starts from the present state.
func (c *Cluster) runModels() {
	for {
		select {
		case <-c.ctx.Done():
			return
		case <-c.changed:
		}
		time.Sleep(reactionTime)
		c.mu.Lock()
		c.syncLocked()
		c.mu.Unlock()
	}
}

func (c *Cluster) syncLocked() {
	c.syncNodesLocked()
	c.syncKubeletsLocked()
	pods := apiserver.List[*corev1.Pod](c.API, "")
	for _, d := range apiserver.List[*appsv1.Deployment](c.API, "") {
		c.syncDeploymentLocked(d, pods)
	}
	for _, budget := range apiserver.List[*policyv1.PodDisruptionBudget](c.API, "") {
		c.syncBudget(budget, pods)
	}
	for _, svc := range apiserver.List[*corev1.Service](c.API, "") {
		c.syncSlices(svc, pods)
	}
	c.schedule(pods)
}

// pause is false if the context ends first.
func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
