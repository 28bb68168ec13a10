package heartbeat

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

var (
	key     = []byte("the cluster's key")
	claimed = netip.MustParseAddr("192.0.2.100")
)

func at(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(1 + i)}) }

// world is three agents that watch each other, on a network without delay.
type world struct {
	agents [3]*detector
	frozen [3]bool
	cut    map[[2]int]bool
	// deaf drops every heartbeat, while kernels answer.
	deaf     bool
	sessions uint64
	// sent has every datagram that agent 0 has received.
	sent [][]byte
}

func newWorld() *world {
	w := &world{cut: map[[2]int]bool{}}
	for i := range w.agents {
		w.start(i, Self{Ready: true})
	}
	w.agents[1].self.Claims = map[netip.Addr]int64{claimed: 7}
	w.run(4)
	return w
}

func (w *world) start(i int, self Self) {
	w.sessions++
	w.agents[i], w.frozen[i] = newDetector(at(i), w.sessions), false
	w.agents[i].self = self
	w.agents[i].watch(map[netip.Addr]bool{at(0): true, at(1): true, at(2): true})
}

func (w *world) sever(cut bool, a int, others ...int) {
	for _, b := range others {
		w.cut[[2]int{a, b}], w.cut[[2]int{b, a}] = cut, cut
	}
}

func (w *world) deliver(from int, messages []message) {
	for _, m := range messages {
		to := int(m.To[15]) - 1
		if w.cut[[2]int{from, to}] || w.frozen[to] || w.deaf {
			continue
		}
		datagram := m.encode(key)
		if to == 0 {
			w.sent = append(w.sent, datagram)
		}
		in, _ := decode(datagram, [][]byte{key})
		w.deliver(to, w.agents[to].receive(in))
	}
}

func (w *world) run(ticks int) {
	for range ticks {
		for i, d := range w.agents {
			if w.frozen[i] {
				continue
			}
			suspects, beats := d.advance()
			for _, address := range suspects {
				if !w.cut[[2]int{i, int(address.As4()[3]) - 1}] {
					d.kernelAnswered(address)
				}
			}
			w.deliver(i, beats)
		}
	}
}

// want checks agent 0's verdict on agent 1.
func (w *world) want(t *testing.T, step string, agent, path Status) {
	t.Helper()
	if got := w.agents[0].view().Peers[at(1)]; got.Agent != agent || got.Path != path {
		t.Fatalf("%s: the agent is %v and the path %v, want %v and %v", step, got.Agent, got.Path, agent, path)
	}
}

func TestAPowerCutAndAReboot(t *testing.T) {
	w := newWorld()
	if v := w.agents[0].view(); !v.Settled || v.Peers[at(1)].Claims[claimed] != 7 {
		t.Fatalf("at first: %+v", v)
	}
	w.frozen[1] = true
	w.sever(true, 1, 0, 2)
	w.run(hurriedDeadAfter - 1)
	w.want(t, "just before the limit", Up, Up)
	w.run(2)
	w.want(t, "at the limit", Dead, Dead)

	w.sever(false, 1, 0, 2)
	w.run(silentAfter)
	w.want(t, "the kernel has booted", Dead, Dead)
	w.start(1, Self{})
	w.run(4)
	w.want(t, "the agent is starting", Dead, Dead)
	if !w.agents[1].view().Settled {
		t.Error("the starting agent has not learnt its peers' claims")
	}
	w.agents[1].self.Ready = true
	w.run(4)
	w.want(t, "the agent is ready", Up, Up)
	if claims := w.agents[0].view().Peers[at(1)].Claims; len(claims) > 0 {
		t.Errorf("its former claims remain: %v", claims)
	}
}

func TestAQuietAgentIsNotADeadNode(t *testing.T) {
	w := newWorld()
	w.frozen[1] = true
	w.run(silentAfter - beatEvery - 1)
	w.want(t, "starved", Paused, Paused)
	w.run(10 * silentAfter)
	w.want(t, "gone for long", Silent, Silent)
	w.frozen[1] = false
	w.run(4)
	w.want(t, "thawed", Up, Up)
	if got := w.agents[1].view(); got.Peers[at(0)].Path != Up || got.Isolated {
		t.Errorf("the thawed agent blames the others: %+v", got)
	}
	w.agents[1].self.Resigned = true
	w.run(beatEvery + 1)
	w.want(t, "resigned", Silent, Silent)
}

func TestOneBrokenLinkKillsNobody(t *testing.T) {
	w := newWorld()
	w.sever(true, 0, 1)
	w.run(silentAfter)
	w.want(t, "one link", Up, Dead)
	w.sever(true, 0, 2)
	w.run(deadAfter + 1)
	w.sever(false, 0, 1, 2)
	w.run(4)
	if v := w.agents[1].view(); v.Isolated || !v.Peers[at(0)].Isolated {
		t.Errorf("after a partition: %+v", v)
	}
	if w.run(isolatedFor); w.agents[1].view().Peers[at(0)].Isolated {
		t.Error("the node is isolated for ever")
	}
}

func TestAPeerBehindAFirewallIsNotDead(t *testing.T) {
	w := newWorld()
	w.sever(true, 0, 1, 2)
	w.start(0, Self{Ready: true})
	w.run(silentAfter)
	w.want(t, "never heard", Unreachable, Unreachable)
}

func TestNoForgedOrReplayedDatagramChangesAnything(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld()
		w.start(1, Self{Ready: true, Claims: map[netip.Addr]int64{claimed: 8}})
		w.run(rapid.IntRange(4, 2*freshFor).Draw(t, "ticks"))
		if rapid.Bool().Draw(t, "the peer dies") {
			w.frozen[1] = true
			w.sever(true, 1, 0, 2)
			w.run(deadAfter + 1)
		}
		victim := w.agents[0]
		before := fmt.Sprint(victim.view(), *victim.peers[at(1)])
		for range 20 {
			datagram := slices.Clone(rapid.SampledFrom(w.sent).Draw(t, "datagram"))
			switch rapid.IntRange(0, 4).Draw(t, "kind") {
			case 1:
				datagram[rapid.IntRange(0, len(datagram)-1).Draw(t, "at")] ^= 1
			case 2:
				datagram = datagram[:rapid.IntRange(0, len(datagram)-1).Draw(t, "length")]
			case 3:
				forger := newDetector(at(1), 99)
				forger.self = Self{Ready: true, Resigned: true}
				datagram = forger.message(at(0), victim.now, &peer{}, flagState).encode([]byte("a guess"))
			case 4:
				body := rapid.SliceOf(rapid.Byte()).Draw(t, "noise")
				datagram = slices.Concat(body, sign(key, body))
			}
			if m, ok := decode(datagram, [][]byte{key}); ok {
				victim.receive(m)
			}
		}
		if after := fmt.Sprint(victim.view(), *victim.peers[at(1)]); after != before {
			t.Fatalf("before: %s\nafter:  %s", before, after)
		}
	})
}

func TestTheLargestStateFitsADatagram(t *testing.T) {
	m := message{header{Flags: flagState}, state{map[netip.Addr]int64{}, map[netip.Addr]Status{}}}
	for ip := netip.MustParseAddr("fd00::"); len(m.state.claims) < 2*maxClaims; ip = ip.Next() {
		m.state.claims[ip], m.state.opinions[ip] = 1, Up
	}
	const largestUDP = 65507
	if got, ok := decode(m.encode(key), [][]byte{key}); !ok || len(got.state.claims) != maxClaims || len(m.encode(key)) > largestUDP {
		t.Errorf("%d bytes gave %d claims", len(m.encode(key)), len(got.state.claims))
	}
}

func TestAnAgentThatSpeaksByAnotherWayIsUp(t *testing.T) {
	w := newWorld()
	w.deaf = true
	for range 10 {
		w.agents[0].vouch(at(1))
		w.run(silentAfter / 2)
		w.want(t, "vouched for", Up, Up)
	}
	if peer := w.agents[0].view().Peers[at(1)]; !peer.Deaf || !peer.Blocked || peer.Claims != nil {
		t.Errorf("the verdict is %+v", peer)
	}
	w.run(silentAfter)
	w.want(t, "no longer vouched for", Silent, Silent)

	w.sever(true, 1, 0, 2)
	w.agents[0].vouch(at(1))
	w.run(2 * deadAfter)
	w.want(t, "vouched for, but cut off", Dead, Dead)
	w.sever(false, 1, 0, 2)
	w.agents[0].vouch(at(1))
	w.run(deadAfter + 1)
	w.want(t, "back", Up, Up)
}

func TestANodeThatOwnsNothingIsGivenLonger(t *testing.T) {
	w := newWorld()
	w.agents[1].self.Claims = nil
	w.run(beatEvery)
	w.frozen[1] = true
	w.sever(true, 1, 0, 2)
	w.run(deadAfter - beatEvery - 1)
	w.want(t, "just before the limit", Up, Up)
	w.run(beatEvery + 2)
	w.want(t, "at the limit", Dead, Dead)
}

func TestBadNewsIsNeverLeftOutOfAState(t *testing.T) {
	m := message{header{Flags: flagState}, state{opinions: map[netip.Addr]Status{}}}
	ip := netip.MustParseAddr("fd00::")
	for ; len(m.state.opinions) < 5000; ip = ip.Next() {
		m.state.opinions[ip] = Up
	}
	m.state.opinions[ip] = Dead
	if got, _ := decode(m.encode(key), [][]byte{key}); got.state.opinions[ip] != Dead {
		t.Errorf("the last of 5,001 nodes is %v", got.state.opinions[ip])
	}
}
