package plan

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/agent/elect"
	"github.com/evenkeel-lb/evenkeel/internal/agent/snapshot"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/core/report"
)

var policies = []trafficPolicy{policyCluster, policyLocal}

func TestWhenUDPFlowsMove(t *testing.T) {
	game := func(s *serviceOnAddress) { s.service.Ports[0].IsDNS = false }
	timeIsUp := func(s *serviceOnAddress) { game(s); s.moving = map[model.UID]bool{"1": true} }
	local := func(elsewhere lifecycle.State) func(*serviceOnAddress) {
		return func(s *serviceOnAddress) {
			s.service.ExternalLocal, s.bestElsewhere = true, elsewhere
		}
	}
	for name, c := range map[string]struct {
		change func(*serviceOnAddress)
		moves  bool
	}{
		"DNS":                             {func(*serviceOnAddress) {}, true},
		"switched off":                    {func(s *serviceOnAddress) { s.movesUDP = false }, false},
		"a pod that stays":                {func(s *serviceOnAddress) { *s.endpoints[0] = readyPod(1, "here") }, false},
		"a session":                       {game, false},
		"a session whose time is up":      {timeIsUp, true},
		"TCP":                             {func(s *serviceOnAddress) { timeIsUp(s); s.service.Ports[0] = httpPort }, false},
		"no other pod":                    {func(s *serviceOnAddress) { s.endpoints = s.endpoints[:1] }, false},
		"the other is terminating too":    {func(s *serviceOnAddress) { s.endpoints[1].Ready, s.endpoints[1].Terminating = false, true }, false},
		"Local, with a pod by the relay":  {local(lifecycle.Active), true},
		"Local, with only a draining one": {local(lifecycle.Draining), false},
		"Local, without the relay":        {local(lifecycle.Unverified), false},
	} {
		s := twoPods()
		s.movesUDP, s.service.Ports = true, []model.Port{dnsPort}
		s.endpoints[0].Ready, s.endpoints[0].Terminating = false, true
		c.change(s)
		forwarding, _ := s.plan(probed(checksOf(s)))
		if got, want := fmt.Sprint(forwarding[0].Moving), map[bool]string{true: "[10.0.0.1:5353]", false: "[]"}[c.moves]; got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
		if got := forwarding[0].MovesInherited; got != s.movesUDP {
			t.Errorf("%s: a new process would move flows: %t", name, got)
		}
	}
}

func endsOf(drains map[model.UID]model.Drain) lifecycle.PodEnds {
	return lifecycle.PodEnds{Drains: drains, TakesPods: func(string) bool { return false }}
}

func TestOnlyItsOwnNodeMovesAPodsFlows(t *testing.T) {
	s := &snapshot.Service{Service: newService("dns", policyCluster, dnsPort)}
	moving := model.Drain{Node: "a", MoveFlows: true}
	drains := map[model.UID]model.Drain{"1": moving, "2": moving, "3": {Node: "a"}}
	s.SetEndpoints([]model.Endpoint{readyPod(1, "a"), readyPod(2, "b"), readyPod(3, "a")}, endsOf(drains), lifecycle.Left{})
	want(t, "the moving pods", fmt.Sprint(slices.Sorted(maps.Keys(s.Moving))), "[1]")
}

// release is what the hold makes of the reports on a pod.
func (w *world) confirmation(uid string) lifecycle.Confirmation {
	var views []lifecycle.View
	for _, r := range w.services[0].Reports {
		views = append(views, report.View(r))
	}
	return lifecycle.ConfirmationOf(uid, views)
}

func (w *world) setPods(ends lifecycle.PodEnds, left lifecycle.Left, pods ...model.Endpoint) {
	for _, s := range w.services {
		s.SetEndpoints(pods, ends, left)
	}
}

func TestANodesOnlyPodIsReleasedWhileAnotherNodeHasOne(t *testing.T) {
	for _, relay := range []string{"true", "false"} {
		for i, node := range nodes {
			var pods []model.Endpoint
			for j, node := range nodes {
				pods = append(pods, readyPod(byte(j), node))
			}
			w := newWorld(policyLocal, pods...)
			for _, s := range w.services {
				s.Settings.Forwarding.Relay = relay == "true"
			}
			w.settle()
			pods[i].Ready, pods[i].Terminating = false, true
			w.settle()
			want(t, fmt.Sprintf("the pod on %s, with the relay %s", node, relay), w.confirmation(fmt.Sprint(i)), lifecycle.Dropped)
		}
	}
}

func TestAPodThatKubeletRestartsLeavesAndComesBackInOneStep(t *testing.T) {
	for _, policy := range policies {
		pods := []model.Endpoint{readyPod(1, "a"), readyPod(2, "b")}
		w := newWorld(policy, pods...)
		w.settle()
		stopping := map[model.UID]model.Drain{"1": {Node: "a"}}
		for _, drains := range []map[model.UID]model.Drain{stopping, nil} {
			w.setPods(endsOf(drains), lifecycle.Left{}, pods...)
			for _, node := range nodes {
				w.step(node)
			}
			want(t, string(policy)+": it is released", w.confirmation("1") == lifecycle.Dropped, drains != nil)
			want(t, string(policy)+": it is in rotation", slices.Contains(w.inRotation(), "1"), drains == nil)
		}
	}
}

// inRotation lists the pods that the owner's traffic can end up at.
func (w *world) inRotation() (uids []string) {
	owner := w.those((*elect.Role).Owner)
	for _, m := range w.layouts[owner].Carriers {
		for _, member := range w.services[0].Reports[string(m.Node.As4()[3])].Members {
			if member.InRotation {
				uids = append(uids, string(member.UID))
			}
		}
	}
	return slices.Sorted(slices.Values(uids))
}

// switchSelector moves a Service from a pod on one node to a pod on another, a
// step of one agent at a time. It reports whether some moment had no pod in rotation.
func switchSelector(t *testing.T, policy trafficPolicy, from, to string, remember bool) (refused bool) {
	blue, green := readyPod(1, from), readyPod(2, to)
	blue.Pod = "blue"
	w := newWorld(policy, blue)
	w.settle()
	var leavers lifecycle.Leavers
	var left lifecycle.Left
	for _, pod := range []model.Endpoint{blue, green} {
		selection := lifecycle.Selection{Selector: map[string]string{"is": string(pod.UID)}, Timeout: time.Minute}
		if remember {
			left = leavers.Follow(selection, []model.Endpoint{pod}, func(model.Endpoint) bool { return false }, w.now)
		}
	}
	w.setPods(endsOf(nil), left, green)
	for _, w.unprobed = range []bool{true, false, false, false} {
		for _, node := range nodes {
			w.step(node)
			refused = refused || len(w.inRotation()) == 0
		}
	}
	want(t, "the rotation afterwards", fmt.Sprint(w.inRotation()), "[2]")
	want(t, "the old pod", w.confirmation("1"), lifecycle.Dropped)
	if remember && policy == policyLocal {
		want(t, "its node is in the relay", w.agents[from].roles[address].Carrying(), true)
	}
	return refused
}

func TestNothingIsRefusedAtANewSelector(t *testing.T) {
	refusedWithoutLeavers := false
	for _, policy := range policies {
		for _, from := range nodes {
			for _, to := range nodes {
				if switchSelector(t, policy, from, to, true) {
					t.Errorf("%s, from %s to %s: no pod was in rotation", policy, from, to)
				}
				refusedWithoutLeavers = switchSelector(t, policy, from, to, false) || refusedWithoutLeavers
			}
		}
	}
	want(t, "forgetting the old pods at once refuses", refusedWithoutLeavers, true)
}
