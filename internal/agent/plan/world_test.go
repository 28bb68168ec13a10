package plan

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/agent/elect"
	"github.com/evenkeel-lb/evenkeel/internal/agent/heartbeat"
	"github.com/evenkeel-lb/evenkeel/internal/agent/snapshot"
	"github.com/evenkeel-lb/evenkeel/internal/core/election"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
)

type trafficPolicy string

const (
	policyCluster trafficPolicy = "Cluster"
	policyLocal   trafficPolicy = "Local"
)

// world is four agents and the Services on one address. It carries their
// reports and heartbeats, and nothing else.
type world struct {
	now      time.Time
	agents   map[string]*Planner
	services []*snapshot.Service
	spec     v1alpha1.AddressPoolSpec
	peers    []v1alpha1.BGPPeer
	// cut nodes hear nobody, and off ones do nothing either. Neither reaches the API.
	cut, off, leaving, starting, wasCut map[string]bool
	// unlisted nodes are heard, but have no Lease and cannot report. offLink ones lack the address's subnet.
	unlisted, offLink, cordoned map[string]bool
	// A stopped agent's kernel runs on.
	reserve, stopped, sessionDown map[string]bool
	apiDown, unprobed             bool
	// idleAt is when each node's conntrack last had no flow to the address.
	idleAt  map[string]time.Time
	layouts map[string]*relay.Layout
}

var nodes = []string{"a", "b", "c", "d"}

func ipOf(node string) netip.Addr { return netip.AddrFrom4([4]byte{10, 9, 0, node[0]}) }

func newService(name string, policy trafficPolicy, ports ...model.Port) *model.Service {
	return &model.Service{
		Key:     model.Key{Name: name},
		Routing: model.Routing{Ports: ports, ExternalLocal: policy == policyLocal},
		Settings: model.Settings{
			Check:      v1alpha1.HealthCheck{Kind: v1alpha1.HealthCheckConnect, Interval: metav1.Duration{Duration: time.Second}},
			Forwarding: model.Forwarding{Relay: true, RetryRefused: true, ExpireIdleUDP: true, MoveUDP: true, DelayUDP: true, DrainWithNode: true, VerifyPaths: true},
		},
	}
}

func newWorld(policy trafficPolicy, pods ...model.Endpoint) *world {
	w := &world{
		now: time.Unix(1e9, 0), agents: map[string]*Planner{}, layouts: map[string]*relay.Layout{}, idleAt: map[string]time.Time{},
		cut: map[string]bool{}, off: map[string]bool{}, leaving: map[string]bool{}, starting: map[string]bool{},
		wasCut: map[string]bool{}, unlisted: map[string]bool{}, offLink: map[string]bool{}, cordoned: map[string]bool{},
		reserve: map[string]bool{}, stopped: map[string]bool{}, sessionDown: map[string]bool{},
	}
	w.spec.Addresses = append(w.spec.Addresses, "192.0.2.0/24")
	for name, port := range map[string]model.Port{"web": httpPort, "dns": dnsPort} {
		w.services = append(w.services, &snapshot.Service{
			Service: newService(name, policy, port), IPs: []netip.Addr{address}, Endpoints: pods, Reports: map[string]*v1alpha1.Report{},
		})
	}
	for _, node := range nodes {
		w.boot(node)
	}
	return w
}

func (w *world) boot(node string) {
	w.agents[node] = New(ipOf(node), nil, model.AssumedPolicy())
	w.off[node], w.starting[node] = false, true
}

// clusterOf is what one node's watches and heartbeats would tell it.
func (w *world) clusterOf(node string) *snapshot.Cluster {
	c := snapshot.NewCluster(node, []v1alpha1.AddressPoolSpec{w.spec}, w.peers)
	c.Relay, c.Starting, c.Whole = true, w.starting[node], !w.reserve[node] || !w.services[0].Settings.Forwarding.Relay
	c.Health = heartbeat.View{Peers: map[netip.Addr]heartbeat.Peer{}, Isolated: w.cut[node] || w.wasCut[node]}
	for _, other := range nodes {
		agent := election.Agent{IP: ipOf(other), Reserve: w.reserve[other], Cordoned: w.cordoned[other], Labels: map[string]string{"name": other}}
		if w.leaving[other] {
			agent.State = lifecycle.Leaving
		}
		if w.sessionDown[other] {
			agent.Reach.PeersDown = []string{w.peers[0].Name}
		}
		if !w.offLink[other] {
			agent.Reach.Subnets = []netip.Prefix{netip.PrefixFrom(address, 24)}
		}
		known := c.Whole || other == node || !w.reserve[other] || w.services[0].Reports[other] != nil
		c.SetNode(other, snapshot.Node{Agent: agent, HasAgent: known && (!w.unlisted[other] || w.unlisted[node])})
		peer := heartbeat.Peer{Agent: heartbeat.Up, Path: heartbeat.Up, Isolated: w.wasCut[other], Claims: map[netip.Addr]int64{}}
		if w.cut[node] || w.cut[other] || w.off[other] {
			peer.Agent, peer.Path = heartbeat.Dead, heartbeat.Dead
		} else if w.stopped[other] {
			peer.Agent, peer.Path = heartbeat.Silent, heartbeat.Silent
		} else if role := w.agents[other].roles[address]; role != nil && role.Owner() {
			peer.Claims[address] = role.Epoch()
		}
		c.Health.Peers[ipOf(other)] = peer
	}
	return c
}

// step has one agent make a pass.
func (w *world) step(node string) {
	batch := snapshot.Batch{Services: map[model.Key]*snapshot.Service{}, Addresses: map[netip.Addr][]*snapshot.Service{address: w.services}}
	for _, s := range w.services {
		batch.Services[s.Key] = s
	}
	pass := w.agents[node].Begin(w.clusterOf(node), batch, w.now)
	found := map[model.Key]Checks{}
	for key := range batch.Services {
		found[key] = pass.Checks(key)
		if !w.unprobed {
			found[key] = probed(found[key])
		}
	}
	next := pass.Finish(found, map[netip.Addr]time.Time{address: w.idleAt[node]})

	w.layouts[node], w.starting[node] = next.Layouts[address], false
	for _, s := range w.services {
		switch {
		case w.unlisted[node]:
			delete(s.Reports, node)
		case w.apiDown || w.cut[node]:
		case next.Reports[s.Key] == nil:
			delete(s.Reports, node)
		default:
			s.Reports[node] = next.Reports[s.Key]
		}
	}
}

// those lists the running nodes whose roles pass a test.
func (w *world) those(test func(*elect.Role) bool) string {
	var names []string
	for _, node := range nodes {
		if role := w.agents[node].roles[address]; role != nil && !w.off[node] && test(role) {
			names = append(names, node)
		}
	}
	return strings.Join(names, "")
}

func (w *world) settle() {
	for range 8 {
		w.now = w.now.Add(time.Second)
		for _, node := range nodes {
			if !w.off[node] && !w.stopped[node] {
				w.step(node)
			}
		}
	}
}

func (w *world) owners() string { w.settle(); return w.those((*elect.Role).Owner) }

// walk is a node's layout, as in "a:1 b:0".
func (w *world) walk(node string) string {
	weights := map[string]int{}
	for _, m := range w.layouts[node].Carriers {
		weights[string(m.Node.As4()[3])] = m.Weight
	}
	var words []string
	for _, name := range slices.Sorted(maps.Keys(weights)) {
		words = append(words, fmt.Sprintf("%s:%d", name, weights[name]))
	}
	return strings.Join(words, " ")
}

func want[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
