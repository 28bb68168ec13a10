//go:build privileged

package nft

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

func only(prefixes ...netip.Prefix) *datapath.Sources { return &datapath.Sources{Prefixes: prefixes} }

// strangers are single addresses of no host, no two of them adjacent.
func (f family) strangers(count int) []netip.Prefix {
	prefixes := make([]netip.Prefix, count)
	ip := f.ip(100, 0)
	for i := range prefixes {
		prefixes[i], ip = netip.PrefixFrom(ip, ip.BitLen()), ip.Next().Next()
	}
	return prefixes
}

func (n *network) host(number int) netip.Prefix {
	ip := n.family.ip(1, number)
	return netip.PrefixFrom(ip, ip.BitLen())
}

// restricted has ports from 80 up.
func (n *network) restricted(ports int, sources *datapath.Sources) []datapath.Frontend {
	frontends := slices.Repeat([]datapath.Frontend{n.frontend(datapath.TCP, 0)}, ports)
	for i := range frontends {
		frontends[i].Port, frontends[i].Sources = uint16(80+i), sources
	}
	return frontends
}

func (n *network) wantDropped(source netip.Addr, to datapath.Address) {
	n.t.Helper()
	if _, err := try(n.client, source, to, patience); !isTimeout(err) {
		n.t.Errorf("%v got %v from %v, want silence", source, err, to)
	}
}

func TestSourcesCostPortsPlusRanges(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		for _, size := range []struct{ ports, ranges int }{{100, 100}, {2, 5000}} {
			frontends := n.restricted(size.ports, only(append(n.family.strangers(size.ranges), n.host(10))...))
			n.apply(frontends...)
			if got, most := len(slices.Collect(n.table.state.all())), 3*size.ports+size.ranges+10; got > most {
				t.Errorf("%+v takes %d elements, want at most %d", size, got, most)
			}
			last := frontends[size.ports-1].Address
			n.ask(n.client, n.host(10).Addr(), last)
			n.wantDropped(n.host(15).Addr(), last)
		}
	})
}

func TestBlocksCoverExactlyTheirPrefix(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		size := rapid.SampledFrom([]int{4, 16}).Draw(t, "size")
		ip, _ := netip.AddrFromSlice(rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "ip"))
		prefix := netip.PrefixFrom(ip, rapid.IntRange(0, ip.BitLen()).Draw(t, "length")).Masked()
		blocks := appendBlocks(nil, prefix)
		for i, block := range blocks {
			isLookedUp := block.Bits() > 0 && block.Bits()%lengthStep == 0
			isItsShare := len(blocks) == 1<<(block.Bits()-prefix.Bits()) && prefix.Contains(block.Addr())
			if !isLookedUp || !isItsShare || slices.ContainsFunc(blocks[:i], block.Overlaps) {
				t.Fatalf("%v became %v", prefix, blocks)
			}
		}
	})
}

func TestEveryPrefixLengthAdmitsItsClients(t *testing.T) {
	eachFamily(t, func(t *testing.T, n *network) {
		client := n.host(11)
		var frontends []datapath.Frontend
		for length := range client.Bits() + 1 {
			f := n.frontend(datapath.TCP, 0)
			f.Port, f.Sources = uint16(1000+length), &datapath.Sources{Name: fmt.Sprint(length), Prefixes: []netip.Prefix{netip.PrefixFrom(client.Addr(), length)}}
			frontends = append(frontends, f)
		}
		n.apply(frontends...)
		for _, f := range frontends {
			n.ask(n.client, client.Addr(), f.Address)
		}
		// It differs in the last bit, and is in every other port's list.
		n.wantDropped(n.host(10).Addr(), frontends[client.Bits()].Address)
	})
}

func TestARestrictedFrontendKeepsItsInsideRoute(t *testing.T) {
	n := newNetwork(t, ipv4)
	f := n.restricted(1, only(n.subnet(1)))[0]
	f.Inside = datapath.Route{Pool: &datapath.Pool{Name: "inside", Backends: []datapath.Backend{n.backend(1)}}, Masquerade: datapath.FromHost}
	n.apply(f)
	outside, inside := n.ask(n.client, anySource, f.Address), n.ask(n.router, n.family.ip(1, 1), f.Address)
	if outside.server != n.backend(0).Addr() || inside != (answer{n.backend(1).Addr(), n.family.ip(2, 1)}) {
		t.Errorf("got %v from outside and %v from the host", outside, inside)
	}
}

// restrictAsBefore leaves the table as older versions wrote it, with a set of ranges for each frontend.
func (n *network) restrictAsBefore(admitted netip.Addr) {
	const setAdmitted = "admitted"
	f, config := n.family, n.table.config
	chains := slices.DeleteFunc(f.chains(config), func(c chain) bool { return c.name == chainAdmit || strings.HasSuffix(c.name, "-restricted") })
	for i, c := range chains {
		switch {
		case strings.HasSuffix(c.name, "-found"):
			chains[i].rules = slices.Delete(c.rules, 1, 2)
		case c.name == chainChoose:
			check := rule(load(f.frontend()...).in(setRestricted), load(append(f.frontend(), f.source())...).notIn(setAdmitted), drop())
			chains[i].rules = slices.Insert(c.rules, 0, check)
		}
	}
	isNew := func(set string) bool { return set == setSources || set == setSourceLists }
	sets := append(slices.DeleteFunc(f.sets(config), func(s *nftables.Set) bool { return isNew(s.Name) }), &nftables.Set{
		Name: setAdmitted, KeyType: concat(f.addressType(), nftables.TypeInetProto, nftables.TypeInetService, f.addressType()), Interval: true, Concatenation: true,
	})
	k, key := n.table.kernel, []byte(encodeAddress(n.address(datapath.TCP))+string(admitted.AsSlice()))
	must(n.t, errors.Join(
		k.replace(f, chains, sets, setPins),
		k.conn.SetAddElements(k.set(f, setActions), actions()),
		k.addElements(slices.Values(slices.DeleteFunc(slices.Collect(n.table.state.all()), func(e element) bool { return isNew(e.set) }))),
		k.conn.SetAddElements(k.set(f, setAdmitted), []nftables.SetElement{{Key: key, KeyEnd: key}}),
		k.commit(),
	))
}

func TestNoChangeOrUpgradeLetsAStrangerInOrAClientDown(t *testing.T) {
	n := newNetwork(t, ipv4)
	client, stranger := n.host(10), n.host(15)
	n.apply(n.restricted(1, only(client))...)
	// No answer could tell the stranger in time, so the backends count its packets.
	must(t, n.pods.Command(t.Context(), "nft", "add table ip spy; add chain ip spy in { type filter hook input priority 0; };",
		"add rule ip spy in ip saddr", stranger.Addr().String(), "counter").Run())
	stop, done := make(chan struct{}), make(chan error, 2)
	repeat := func(step func() error) {
		var err error
		for err == nil {
			select {
			case <-stop:
				done <- nil
				return
			default:
				err = step()
			}
		}
		done <- err
	}
	// On older kernels, the earlier release's kind of set is empty for a moment after it is made.
	// That step only sets the scene for an upgrade, so the client sits it out.
	var goingBack sync.Mutex
	go repeat(func() error {
		goingBack.Lock()
		defer goingBack.Unlock()
		// A second SYN would come after a second.
		_, err := try(n.client, client.Addr(), n.address(datapath.TCP), 950*time.Millisecond)
		return err
	})
	go repeat(func() error {
		_, _ = try(n.client, stranger.Addr(), n.address(datapath.TCP), time.Millisecond)
		return nil
	})
	for i := range 30 {
		if i%10 == 5 {
			goingBack.Lock()
			n.restrictAsBefore(client.Addr())
			goingBack.Unlock()
			n.restart(datapath.Config{})
		}
		n.apply(n.restricted(1, only(netip.PrefixFrom(client.Addr(), 30+2*(i%2))))...)
	}
	close(stop)
	must(t, errors.Join(<-done, <-done))
	if counted, err := n.pods.Command(t.Context(), "nft", "list table ip spy").Output(); !strings.Contains(string(counted), "packets 0 ") {
		t.Errorf("the stranger reached a backend: %s %v", counted, err)
	}
	if strings.Contains(n.nft("list", "sets"), "admitted") {
		t.Error("the older set is still there")
	}
}

// limitWrites makes the kernel refuse any transaction of more than twice this size.
func (n *network) limitWrites(bytes int) {
	raw, err := n.table.kernel.socket.SyscallConn()
	must(n.t, err)
	must(n.t, raw.Control(func(fd uintptr) {
		must(n.t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bytes))
	}))
}

func TestARefusedServiceHoldsUpNoOther(t *testing.T) {
	n := newNetwork(t, ipv4)
	kept, struck, added := n.host(10), n.host(11), n.host(12)
	tenant := func(prefixes ...netip.Prefix) datapath.Address {
		f := n.restricted(1, only(prefixes...))[0]
		f.Port = 81
		n.table.SetService(keyOf("tenant"), datapath.Service{Frontends: []datapath.Frontend{f}})
		return f.Address
	}
	commit := func(when string, want datapath.Outcome, refused bool) {
		t.Helper()
		if got, err := n.table.Commit(); got != want || err != nil || n.table.Refused(keyOf("tenant")) != refused || n.table.Refused(keyOf("service")) {
			t.Fatalf("%s: got outcome %d, error %v, refused %v", when, got, err, n.table.Refused(keyOf("tenant")))
		}
	}
	tenant(kept, struck)
	n.apply(n.frontend(datapath.TCP, 0))
	n.limitWrites(150_000)

	address := tenant(append(n.family.strangers(20_000), kept, added)...)
	n.table.SetService(keyOf("service"), datapath.Service{Frontends: []datapath.Frontend{n.frontend(datapath.TCP, 1)}})
	commit("beside another change", datapath.Updated, true)
	if got := n.ask(n.client, anySource, n.address(datapath.TCP)); got.server != n.backend(1).Addr() {
		t.Errorf("the other Service still goes to %v", got.server)
	}
	n.ask(n.client, kept.Addr(), address)
	n.wantDropped(struck.Addr(), address)

	n.table.retryDue.Store(true)
	commit("at the next try", datapath.Unchanged, true)

	n.limitWrites(socketBuffer)
	n.table.auditDue.Store(true)
	commit("after lost notifications", datapath.Unchanged, true)
	n.table.retryDue.Store(true)
	commit("once there is room", datapath.Updated, false)
	n.ask(n.client, added.Addr(), address)
}

func TestTheAnswersDecideHoweverLateTheyAreRead(t *testing.T) {
	n := newNetwork(t, ipv4)
	n.apply(n.frontend(datapath.TCP, 0))
	k, peer := n.table.kernel, []nftables.SetElement{{Key: n.family.ip(9, 2).AsSlice()}}
	for _, want := range []error{nil, unix.ENOENT} {
		if want == nil {
			must(t, k.conn.SetAddElements(k.set(ipv4, setExclusive), peer))
		} else {
			must(t, k.conn.SetAddElements(k.set(ipv4, "missing"), peer))
		}
		// This is how a transaction ends that takes longer than the library is given.
		if got := k.commitBy(time.Now().Add(-time.Second)); !errors.Is(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
	if !n.table.intact() {
		t.Error("answers were left for the next request")
	}
}
