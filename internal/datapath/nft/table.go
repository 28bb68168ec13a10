// Package nft is the kernel's side of datapath.Table, Redirect and Shield. It forwards
// connections with an nftables ruleset whose size does not depend on what it serves.
package nft

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sync/errgroup"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// Table is a datapath.Table, which says what its methods promise.
type Table struct {
	config   datapath.Config
	netNS    int
	log      *slog.Logger
	families []family
	state    *state
	kernel   *kernel
	// guard is nil without a tunnel, and on a kernel that has no owned tables.
	guard *kernel
	// written has what the kernel holds of each Service that has been set since.
	written map[datapath.ServiceKey]datapath.Service
	// refused has the changes that were set aside.
	refused map[datapath.ServiceKey]datapath.Service
	// pinChains are the affinity timeouts that have a chain in the kernel.
	pinChains []time.Duration
	// hops are the elements of setHops in the kernel, each of which has a chain too.
	hops map[element]bool
	// batchSize is slotsPerBatch, but for tests.
	batchSize int
	// failedLoads counts the full loads that have failed in a row.
	failedLoads int
	// purged is true from a purge of pins until the next audit.
	purged bool

	sweeper *sweeper
	expirer *expirer
	monitor *monitor
	// auditDue asks the next Commit to look for damage, and damaged asks it to repair some.
	auditDue, damaged atomic.Bool
	// retryDue asks it to try what was set aside. Only the clock sets it: a try can
	// overflow the monitor, and so bring on an audit.
	retryDue  atomic.Bool
	attention wake.Signal
}

// NewTable touches nothing until the first Commit. A namespace's descriptor of zero means the caller's.
func NewTable(config datapath.Config, netNS int, log *slog.Logger) *Table {
	mover := newMover(config.Table, zonesOf(config), netNS)
	return &Table{
		config: config, netNS: netNS, log: log, families: hostFamilies(), state: newState(config.Secondary), batchSize: slotsPerBatch,
		written: map[datapath.ServiceKey]datapath.Service{}, refused: map[datapath.ServiceKey]datapath.Service{},
		sweeper: newSweeper(mover, log), expirer: newExpirer(mover, config.UDPIdle, log), attention: wake.New(),
	}
}

// SetService replaces a Service. The zero Service removes it.
func (t *Table) SetService(key datapath.ServiceKey, service datapath.Service) {
	if _, pending := t.written[key]; !pending {
		t.written[key] = t.state.spec(key)
	}
	delete(t.refused, key)
	t.state.setService(key, service)
}

// SetExclusive has an address refuse whatever matches no frontend, and relays it by the routes, if any.
func (t *Table) SetExclusive(ip netip.Addr, routes *relay.Routes) { t.state.setExclusive(ip, routes) }

// RemoveExclusive undoes SetExclusive.
func (t *Table) RemoveExclusive(ip netip.Addr) { t.state.removeExclusive(ip) }

// SetPeer lets a node send through the tunnel. The zero address removes it.
func (t *Table) SetPeer(node string, ip netip.Addr) { t.state.setPeer(node, ip) }

// SetIngress says where packets are taken from.
func (t *Table) SetIngress(ingress datapath.Ingress) { t.state.setIngress(ingress) }

// Reconfigure changes Pods, NodePortRanges and Balancer, at the next Commit.
func (t *Table) Reconfigure(config datapath.Config) {
	t.config.Pods, t.config.NodePortRanges, t.config.Balancer = config.Pods, config.NodePortRanges, config.Balancer
	t.state.changes.elements = nil
}

// Attention delivers a value when Commit should be called although nothing was Set.
func (t *Table) Attention() <-chan struct{} { return t.attention }

// OnSweep sets a function that is told of each pass over conntrack. It must be
// called before Run.
func (t *Table) OnSweep(observe func(datapath.Sweep)) { t.sweeper.observe = observe }

// Run clears stale flows and schedules audits until the context ends.
func (t *Table) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { t.sweeper.run(ctx); return nil })
	group.Go(func() error { t.expirer.run(ctx); return nil })
	group.Go(func() error {
		ticker := time.NewTicker(datapath.AuditInterval)
		defer ticker.Stop()
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-ticker.C:
				t.retryDue.Store(true)
				t.raise(&t.auditDue)
			}
		}
	})
	return group.Wait()
}

func (t *Table) raise(flag *atomic.Bool) {
	flag.Store(true)
	t.attention.Notify()
}

// Close releases the table's sockets. The rules stay, but for the guard.
func (t *Table) Close() {
	t.disconnect()
	if t.guard != nil {
		t.guard.close()
		t.guard = nil
	}
}

func (t *Table) disconnect() {
	t.stopMonitor()
	if t.kernel != nil {
		t.kernel.close()
		t.kernel = nil
	}
}

func (t *Table) stopMonitor() {
	if t.monitor != nil {
		t.monitor.close()
		t.monitor = nil
	}
}

// Commit applies what was Set, all at once. When it returns nil, no new
// connection goes to a backend that has left, unless its Service was Refused. After
// an error the kernel has the old state or the new, and Commit should be called again.
func (t *Table) Commit() (datapath.Outcome, error) {
	if t.retryDue.Swap(false) {
		t.retryRefused()
	}
	outcome, err := t.commit()
	for isTooLarge(err) && t.setAside(err) {
		outcome, err = t.commit()
	}
	if err != nil {
		t.disconnect()
		t.state.changes.elements = nil
	}
	return outcome, err
}

func (t *Table) commit() (datapath.Outcome, error) {
	changes := &t.state.changes
	if t.kernel == nil {
		k, err := dialKernel(t.config.Table, t.netNS)
		if err != nil {
			return datapath.Loaded, err
		}
		t.kernel, changes.elements = k, nil
	}
	isAudit, damaged := t.auditDue.Swap(false), t.damaged.Swap(false)
	if changes.elements != nil && (damaged || isAudit && !t.intact()) {
		t.log.Warn("something else changed our rules; restoring them", "table", t.config.Table)
		changes.elements = nil
	}

	outcome, write := datapath.Updated, t.update
	switch {
	case changes.elements == nil:
		outcome, write = datapath.Loaded, t.load
	case len(changes.elements) == 0:
		outcome, write = datapath.Unchanged, func() error { return nil }
	}
	if err := t.sweeper.follow(t.state, write); err != nil {
		return outcome, err
	}
	t.written = map[datapath.ServiceKey]datapath.Service{}
	// A flow that moved before the purge could follow its pin back.
	defer t.expirer.follow(t.state, changes.touched)
	changes.elements = map[element]int8{}
	changes.formerSizes = map[poolID]int{}
	changes.touched = map[datapath.Address]struct{}{}
	changes.sweep = map[datapath.Address]struct{}{}

	// A packet can pin its client just after a purge, so the next audit purges again.
	if changes.stalePins || isAudit && t.purged {
		if err := t.purgePins(); err != nil {
			return outcome, err
		}
		t.purged, changes.stalePins = changes.stalePins, false
	}
	return outcome, nil
}

func (t *Table) chains(f family, pinTimeouts []time.Duration) []chain {
	chains := f.chains(t.config)
	for _, timeout := range pinTimeouts {
		chains = append(chains, f.pinChain(timeout))
	}
	for e := range t.hops {
		if e.family == f {
			chains = append(chains, hopChain(e))
		}
	}
	return chains
}

func (t *Table) intact() bool {
	return t.monitor.alive() && t.hasAllRules(t.kernel)
}

func (t *Table) hasAllRules(k *kernel) bool {
	for _, f := range t.families {
		if !k.hasRules(f, t.chains(f, t.pinChains)) {
			return false
		}
	}
	return true
}

// Present reports, after a Commit has failed, whether the kernel still has the
// rules of the last that succeeded.
func (t *Table) Present() bool {
	k, err := dialKernel(t.config.Table, t.netNS)
	if err != nil {
		return false
	}
	defer k.close()
	return t.hasAllRules(k)
}

// noted lists what packets have written to a set. It is empty while commits fail.
func (t *Table) noted(f family, set string) []nftables.SetElement {
	if t.kernel == nil {
		return nil
	}
	// The set is missing only if the table is damaged, which the monitor reports.
	elements, _ := t.kernel.conn.GetSetElements(t.kernel.set(f, set))
	return elements
}

// supported leaves out elements of a family that the host lacks, and fits the rest to the copier.
func (t *Table) supported(elements iter.Seq[element]) iter.Seq[element] {
	return func(yield func(element) bool) {
		for e := range elements {
			e, isUsed := e.forCopier(t.config.Balancer)
			if isUsed && slices.Contains(t.families, e.family) && !yield(e) {
				return
			}
		}
	}
}

// chooseCopier does nothing for a table that has been given one, or has no tunnel.
func (t *Table) chooseCopier() (err error) {
	if b := t.config.Balancer; b != nil && b.TunnelIndex != 0 && b.Copier == datapath.AnyCopier {
		chosen := *b
		if chosen.Copier, err = t.kernel.findCopier(); err == nil {
			t.config.Balancer = &chosen
		}
	}
	return err
}

// ensureGuard cannot fail the commit: the rules are worth more than their guard.
func (t *Table) ensureGuard() {
	if b := t.config.Balancer; t.guard != nil || b == nil || b.TunnelIndex == 0 {
		return
	}
	var err error
	if t.guard, err = openGuard(t.config, t.netNS, t.families); err != nil {
		t.log.Warn("relayed packets will circle if something deletes our rules; Linux 5.12 can prevent that", "error", err)
	}
}

func hopsAmong(elements iter.Seq[element]) map[element]bool {
	hops := map[element]bool{}
	for e := range elements {
		if e.set == setHops {
			hops[e] = true
		}
	}
	return hops
}

// replace writes the whole of some families, in one transaction.
func (t *Table) replace(some []family, pinTimeouts []time.Duration) error {
	k := t.kernel
	var errs []error
	for _, f := range some {
		t.sweepFormerFrontends(f)
		// Something that we cannot replace piece by piece may be in the way.
		if t.failedLoads >= 2 {
			k.deleteTable(f)
			errs = append(errs, k.create(f, t.chains(f, pinTimeouts), f.sets(t.config)))
		} else {
			errs = append(errs, k.replace(f, t.chains(f, pinTimeouts), f.sets(t.config), setPins, setHostsPorts))
		}
		errs = append(errs, k.conn.SetAddElements(k.set(f, setActions), actions()))
	}
	errs = append(errs, k.addElements(func(yield func(element) bool) {
		for e := range t.supported(t.state.all()) {
			if slices.Contains(some, e.family) && !yield(e) {
				return
			}
		}
	}))
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return k.commit()
}

func (t *Table) load() error {
	// With a listener, the kernel would build a notification for every element.
	t.stopMonitor()
	t.ensureGuard()
	if err := t.chooseCopier(); err != nil {
		return err
	}
	k := t.kernel
	pinTimeouts, formerHops := slices.Sorted(maps.Keys(t.state.pinTimeouts)), t.hops
	t.hops = hopsAmong(t.supported(maps.Keys(t.state.shared)))
	// No packet meets both families, so where room is short each has a transaction of its own.
	atOnce := len(t.families)
	if k.limit != 0 {
		atOnce = 1
	}
	var err error
	for some := range slices.Chunk(t.families, atOnce) {
		if err = t.replace(some, pinTimeouts); err != nil {
			if !isTooLarge(err) {
				t.failedLoads++
			}
			t.hops = formerHops
			return err
		}
	}
	t.failedLoads, t.pinChains = 0, pinTimeouts
	t.state.changes.stalePins = true
	for address := range t.state.claims {
		t.state.changes.sweep[address] = struct{}{}
	}
	t.monitor, err = startMonitor(t.config.Table, t.netNS, k.port, func() { t.raise(&t.damaged) }, func() { t.raise(&t.auditDue) })
	return err
}

// sweepFormerFrontends finds what was removed while no process was running.
func (t *Table) sweepFormerFrontends(f family) {
	for _, name := range []string{setFrontends, setNodePorts} {
		// The set is missing on a first start, and then there is nothing to find.
		elements, _ := t.kernel.conn.GetSetElements(t.kernel.set(f, name))
		for _, e := range elements {
			if address, ok := decodeAddress(f, e.Key); ok {
				t.state.changes.sweep[address] = struct{}{}
			}
		}
	}
}

// switchOver writes all the changes but those for later, in one transaction.
func (t *Table) switchOver(later map[element]bool) error {
	k := t.kernel
	changed := func(delta int8) iter.Seq[element] {
		return t.supported(func(yield func(element) bool) {
			for e, d := range t.state.changes.elements {
				if d == delta && !later[e] && !yield(e) {
					return
				}
			}
		})
	}
	pinTimeouts := slices.Sorted(maps.Keys(t.state.pinTimeouts))
	err := k.deleteElements(changed(-1))
	for _, f := range t.families {
		for _, timeout := range missingFrom(pinTimeouts, t.pinChains) {
			k.deleteChain(f, pinChainName(timeout))
		}
		for _, timeout := range missingFrom(t.pinChains, pinTimeouts) {
			k.addChain(f, f.pinChain(timeout))
			k.addRules(f, f.pinChain(timeout))
		}
	}
	formerHops, newHops := hopsAmong(changed(-1)), hopsAmong(changed(+1))
	for e := range formerHops {
		k.deleteChain(e.family, e.chain)
	}
	for e := range newHops {
		k.addChain(e.family, hopChain(e))
		k.addRules(e.family, hopChain(e))
	}
	if err := errors.Join(err, k.addElements(changed(+1))); err != nil {
		return err
	}
	if err := k.commit(); err != nil {
		return err
	}
	t.pinChains = pinTimeouts
	maps.DeleteFunc(t.hops, func(e element, _ bool) bool { return formerHops[e] })
	maps.Copy(t.hops, newHops)
	return nil
}

// missingFrom returns the values that a list lacks.
func missingFrom(list, values []time.Duration) []time.Duration {
	return slices.DeleteFunc(slices.Clone(values), func(v time.Duration) bool { return slices.Contains(list, v) })
}
