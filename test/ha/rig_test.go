//go:build e2e && long

package ha

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/bird"
	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/lab"
	"github.com/evenkeel-lb/evenkeel/test/netns"
)

var cluster *harness.Cluster

func TestMain(m *testing.M) {
	os.Exit(harness.MainWithCommand(4, func(c *harness.Cluster) int {
		cluster = c
		return m.Run()
	}))
}

const (
	routerNumber           = 250
	routerIPv4, routerIPv6 = "192.168.77.250", "fd00:77::250"
	routedRange            = "203.0.113.0/28"
	password               = "not a secret"

	masqueraded, local = corev1.ServiceExternalTrafficPolicyCluster, corev1.ServiceExternalTrafficPolicyLocal
)

// rig is a BGP router between the client and the nodes, and a pool for each way of announcing.
type rig struct {
	*harness.Scene
	router *netns.Namespace
	bird   *bird.Router
}

const birdConfig = `router id ` + routerIPv4 + `;
protocol kernel { ipv4 { export all; }; merge paths on; }
protocol bfd { interface "lab" { interval 200 ms; multiplier 3; }; }
template bgp node { local as 64500; passive on; bfd on; error wait time 1,1; password "` + password + `"; ipv4 { import all; export none; }; }
`

func newRig(t testing.TB) *rig {
	r := &rig{Scene: cluster.Scene(t), router: netns.New(t)}
	if nodes := len(r.Lab.Nodes()); nodes != 4 {
		t.Fatalf("the lab has %d nodes: start it with --nodes 4", nodes)
	}
	r.RestoreEvenkeel()
	// Otherwise four nodes share one daemon's claim on busy cores, and an agent
	// gets far less than it requests.
	r.FavourTraffic()
	r.Must(errors.Join(r.Lab.Plug(r.router, routerNumber), r.router.EnableForwarding()))
	for name, value := range map[string]string{"fib_multipath_hash_policy": "1", "conf/all/send_redirects": "0", "conf/lab/send_redirects": "0"} {
		r.Must(r.router.Sysctl("net/ipv4/"+name, value))
	}
	r.ip(r.Lab.Client(), "route replace "+routedRange+" via "+routerIPv4)
	config := birdConfig
	for _, node := range r.Lab.Nodes() {
		config += fmt.Sprintf("protocol bgp %s from node { neighbor %v as 64501; }\n", node.Name, node.IPv4)
	}
	r.bird = bird.Start(t, r.router, config)

	r.Create(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: lab.Namespace, Name: "evenkeel-bgp"}, StringData: map[string]string{"password": password}})
	r.Create(&v1alpha1.BGPPeer{ObjectMeta: metav1.ObjectMeta{Name: "router"}, Spec: v1alpha1.BGPPeerSpec{
		MyASN: 64501, PeerASN: 64500, PeerAddress: routerIPv4, PasswordSecret: &v1alpha1.SecretKey{Name: "evenkeel-bgp"}, BFD: &v1alpha1.BFD{},
	}})
	for name, spec := range map[string]v1alpha1.AddressPoolSpec{
		"arp": {Addresses: []string{"192.168.77.160-192.168.77.169"}, Announce: []v1alpha1.Announcement{v1alpha1.AnnounceLayer2}},
		"ndp": {Addresses: []string{"fd00:77::100-fd00:77::110"}, Announce: []v1alpha1.Announcement{v1alpha1.AnnounceLayer2}},
		"bgp": {Addresses: []string{routedRange}, Announce: []v1alpha1.Announcement{v1alpha1.AnnounceBGP}},
	} {
		spec.AutoAssign = new(false)
		r.Create(&v1alpha1.AddressPool{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: spec})
	}
	r.awaitSessions()
	return r
}

func (r *rig) awaitSessions() {
	r.T.Helper()
	r.Eventually("every node to peer", func() error {
		if up, watched := r.bird.Established(), r.bird.BFDUp(); len(up) != 4 || len(watched) != 4 {
			return fmt.Errorf("BGP is up with %v, and BFD with %v", up, watched)
		}
		return nil
	})
}

func (r *rig) ip(host *lab.Host, args string) {
	r.T.Helper()
	if out, err := host.Command(r.T.Context(), "ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		r.T.Fatalf("ip %s: %v\n%s", args, err, out)
	}
}

// apps are deployed together.
type apps []*harness.App

var allWays = []string{"arp", "ndp", "bgp"}

func spec(way string, policy corev1.ServiceExternalTrafficPolicy, replicas int32, annotations map[string]string) harness.Spec {
	spec := harness.Spec{Name: way + "-" + strings.ToLower(string(policy)), Replicas: replicas, Annotations: map[string]string{v1alpha1.AnnotationPool: way}}
	maps.Copy(spec.Annotations, annotations)
	spec.EditService = func(s *corev1.Service) {
		if s.Spec.ExternalTrafficPolicy = policy; way == "ndp" {
			s.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol}
		}
	}
	return spec
}

// deploy makes an app for each way of announcing, by default all three.
func (r *rig) deploy(policy corev1.ServiceExternalTrafficPolicy, replicas int32, annotations map[string]string, ways ...string) apps {
	r.T.Helper()
	if ways == nil {
		ways = allWays
	}
	var specs []harness.Spec
	for _, way := range ways {
		specs = append(specs, spec(way, policy, replicas, annotations))
	}
	return r.deployOnFirstNode(specs)
}

// deployBoth makes one for each way and each policy. The edit may be nil.
func (r *rig) deployBoth(replicas int32, edit func(*appsv1.Deployment)) apps {
	r.T.Helper()
	var specs []harness.Spec
	for _, way := range allWays {
		specs = append(specs, spec(way, masqueraded, replicas, nil), spec(way, local, replicas, nil))
	}
	for i := range specs {
		specs[i].EditDeployment = edit
	}
	return r.deployOnFirstNode(specs)
}

// deployOnFirstNode has the addresses all start there.
func (r *rig) deployOnFirstNode(specs []harness.Spec) apps {
	r.T.Helper()
	undo := r.Drain("n2", "n3", "n4")
	var all apps
	for _, spec := range specs {
		all = append(all, r.Deploy(spec))
	}
	undo()
	for _, app := range all {
		r.T.Cleanup(func() { r.forgetFlows(app) })
		if owner := app.Announcer().Node; owner != "n1" {
			r.T.Fatalf("service/%s is on %s", app.Service.Name, owner)
		}
		r.awaitRoutes(app, "three nodes", func(hops []string) bool { return len(hops) == 3 })
	}
	return all
}

// awaitRoutes does nothing for an app that does not use BGP.
func (r *rig) awaitRoutes(app *harness.App, what string, wanted func(hops []string) bool) {
	r.T.Helper()
	r.Eventually("the router to use "+what, func() error {
		if hops := r.bird.NextHops(harness.AddressOf(app.Service).String() + "/32"); strings.HasPrefix(app.Service.Name, "bgp") && !wanted(hops) {
			return fmt.Errorf("it uses %v", hops)
		}
		return nil
	})
}

func (r *rig) awaitRouteVia(app *harness.App, node string, used bool) {
	r.T.Helper()
	r.awaitRoutes(app, fmt.Sprint(node, ": ", used), func(hops []string) bool { return slices.Contains(hops, r.Lab.Node(node).IPv4.String()) == used })
}

// load starts the main job's load and long-lived flows on every app.
func (all apps) load(plan harness.FlowPlan) (wantNoLoss func()) {
	var checks []func()
	for _, app := range all {
		checks = append(checks, app.StartFlows(plan).WantNoLoss, app.StartLoad().WantNoLoss)
	}
	return func() {
		// Each waits for its long requests, so they wait together.
		var running sync.WaitGroup
		for _, check := range checks {
			running.Go(check)
		}
		if running.Wait(); all[0].T.Failed() {
			all[0].T.FailNow()
		}
	}
}

func (all apps) each(step func(*harness.App)) {
	for _, app := range all {
		step(app)
	}
}

func eachPolicy(t *testing.T, test func(*rig, corev1.ServiceExternalTrafficPolicy)) {
	for _, policy := range []corev1.ServiceExternalTrafficPolicy{masqueraded, local} {
		t.Run(string(policy), func(t *testing.T) { test(newRig(t), policy) })
	}
}

// powerOff returns the way to boot the node again, which the end of the test does anyway.
func (r *rig) powerOff(name string) (powerOn func()) {
	node := r.Lab.Node(name)
	r.Cleanup(node.PowerOn)
	r.Must(node.PowerOff(r.T.Context()))
	return func() { r.Must(node.PowerOn(r.T.Context())) }
}

// awaitCleanService waits for a hundred answers in a row.
func awaitCleanService(app *harness.App) {
	app.T.Helper()
	app.Eventually("service/"+app.Service.Name+" to answer every time", func() error {
		for range 100 {
			if err := app.CheckAnswers(); err != nil {
				return err
			}
		}
		return nil
	})
}

// forgetFlows deletes the conntrack entries of an app's address. A dead one would cost a second SYN to a later test that has the same address.
func (r *rig) forgetFlows(app *harness.App) {
	for _, node := range r.Lab.Nodes() {
		// It also fails if there was nothing to delete, or the node is off.
		_ = node.Command(context.WithoutCancel(r.T.Context()), "conntrack", "--delete", "--orig-dst", harness.AddressOf(app.Service).String()).Run()
	}
}

// condition is as the app's Service was last read. It is zero if there is none.
func condition(app *harness.App, kind string) metav1.Condition {
	return ptr.Deref(meta.FindStatusCondition(app.Service.Status.Conditions, kind), metav1.Condition{})
}
