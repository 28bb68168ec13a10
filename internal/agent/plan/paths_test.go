package plan

import (
	"strings"
	"testing"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/agent/elect"
)

func bgpWorld(policy trafficPolicy) *world {
	w := newWorld(policy, readyPod(1, "a"), readyPod(2, "b"), readyPod(3, "c"), readyPod(4, "d"))
	w.spec.Announce = []v1alpha1.Announcement{v1alpha1.AnnounceBGP}
	w.peers = []v1alpha1.BGPPeer{{Spec: v1alpha1.BGPPeerSpec{PeerAddress: "192.0.2.1"}}}
	return w
}

func TestTheElectionPrefersANodeWhoseSessionIsUp(t *testing.T) {
	w := bgpWorld(policyCluster)
	old := w.owners()
	w.sessionDown[old] = true
	heir := w.owners()
	want(t, "it moves", heir != old && len(heir) == 1, true)
	advertisers := w.those((*elect.Role).Advertising)
	want(t, "the advertisers are the other three", len(advertisers) == 3 && !strings.Contains(advertisers, old), true)

	for _, node := range nodes {
		w.sessionDown[node] = true
	}
	want(t, "the owner with every session down", w.owners(), heir)
}

func TestOnlyANodeThatIsWhereAnAnnouncerIsRepliesDirectly(t *testing.T) {
	for _, policy := range []trafficPolicy{policyCluster, policyLocal} {
		for name, w := range map[string]*world{"BGP": bgpWorld(policy), "ARP": newWorld(policy, readyPod(1, "d"))} {
			for _, s := range w.services {
				s.Stateless = true
			}
			w.reserve["d"] = true
			w.settle()
			scene := string(policy) + " by " + name
			want(t, scene+", on the network: replies are tunnelled", w.layouts["d"].Exit.TunnelsReplies, false)

			w.offLink["d"], w.sessionDown["d"] = true, name == "BGP"
			owner := w.owners()
			want(t, scene+", off the network: replies are tunnelled", w.layouts["d"].Exit.TunnelsReplies, true)
			want(t, scene+": they leave by", w.layouts["d"].Exit.Announcer, ipOf(owner))
		}
	}
}

func TestOnlyTheOwnerKeepsAPodWhoseNodeHasNoAgent(t *testing.T) {
	w := bgpWorld(policyCluster)
	for _, s := range w.services {
		s.Stateless, s.Endpoints = true, append(s.Endpoints, readyPod(5, "elsewhere"))
	}
	owner := w.owners()
	walk := strings.Replace("a:1 b:1 c:1 d:1", owner+":1", owner+":2", 1)
	for _, node := range nodes {
		want(t, node+"'s walk", w.walk(node), walk)
	}
}

func TestANodeThatLosesAllItsPeersStillOffersThemPacketsAtFirst(t *testing.T) {
	w := newWorld(policyLocal, readyPod(1, "a"), readyPod(2, "b"), readyPod(3, "c"))
	w.settle()
	w.cut["a"] = true
	w.step("a")
	want(t, "the walk at first", w.walk("a"), "a:1 b:0 c:0")
	w.settle()
	want(t, "the walk later", w.walk("a"), "a:1")
	want(t, "it is still in doubt", w.layouts["a"].InDoubt, true)
}
