package nft

import (
	"cmp"
	"hash/fnv"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/relay"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// state is what the kernel should hold. It does no I/O, and the work of a
// change is in proportion to the Service that changes.
type state struct {
	// table is the top bit of every pool's ID.
	table    poolID
	services map[datapath.ServiceKey]*service
	pools    map[poolID]*pool
	lists    map[listID]*sourceList
	// exclusives has each exclusive address, with its routes or nil.
	exclusives map[netip.Addr]*relay.Routes
	// peers has the address of each node that may use the tunnel.
	peers   map[string]netip.Addr
	ingress datapath.Ingress
	// claims lists the Services that want each address. The first has it.
	claims map[datapath.Address][]claim
	// shared counts the users of elements that several Services may need.
	shared map[element]int
	// pinTimeouts counts the pools that use each affinity timeout.
	pinTimeouts map[time.Duration]int

	changes changes
}

type service struct {
	datapath.Service
	pools []*pool
	lists map[partName]*sourceList
}

// partName tells one Service's pools apart, and its lists.
type partName struct {
	name   string
	family family
}

type pool struct {
	id poolID
	partName
	affinity       time.Duration
	refusedPercent int
	// slots has no holes, so that most draws hit.
	slots []datapath.Backend
}

type claim struct {
	service  datapath.ServiceKey
	frontend *datapath.Frontend
	// inside is zero if the frontend has no such route.
	route, inside token
	// sources is zero if it admits everyone.
	sources listID
}

// changes is what separates the state from the kernel's.
type changes struct {
	// elements has +1 for those to add and -1 for those to delete. It is nil
	// while the kernel's state is unknown and everything must be loaded.
	elements map[element]int8
	// formerSizes has the size that the kernel knows of each pool that has been set.
	formerSizes map[poolID]int
	// sweep lists the addresses whose flows may have gone stale, and touched
	// all whose frontend was replaced.
	sweep, touched map[datapath.Address]struct{}
	// stalePins is set when a pin may point at a backend that has left.
	stalePins bool
}

func newState(secondary bool) *state {
	var table poolID
	if secondary {
		table = secondaryBit
	}
	return &state{
		table:       table,
		services:    map[datapath.ServiceKey]*service{},
		pools:       map[poolID]*pool{},
		lists:       map[listID]*sourceList{},
		exclusives:  map[netip.Addr]*relay.Routes{},
		peers:       map[string]netip.Addr{},
		claims:      map[datapath.Address][]claim{},
		shared:      map[element]int{},
		pinTimeouts: map[time.Duration]int{},
		changes: changes{
			formerSizes: map[poolID]int{},
			sweep:       map[datapath.Address]struct{}{},
			touched:     map[datapath.Address]struct{}{},
		},
	}
}

func (s *state) record(delta int8, e element) {
	elements := s.changes.elements
	if elements == nil {
		return
	}
	elements[e] += delta
	if elements[e] == 0 {
		delete(elements, e)
	}
}

// count adds delta to a key's count, and reports whether the key came or went.
func count[K comparable](counts map[K]int, key K, delta int8) bool {
	before := counts[key]
	counts[key] += int(delta)
	if counts[key] == 0 {
		delete(counts, key)
		return true
	}
	return before == 0
}

func (s *state) share(delta int8, e element) {
	if count(s.shared, e, delta) {
		s.record(delta, e)
	}
}

func (s *state) replaceShared(old, next []element) {
	for _, e := range next {
		s.share(+1, e)
	}
	for _, e := range old {
		s.share(-1, e)
	}
}

func (s *state) setExclusive(ip netip.Addr, routes *relay.Routes) {
	s.removeExclusive(ip)
	s.exclusives[ip] = routes
	s.replaceShared(nil, exclusiveElements(ip, routes))
}

func (s *state) removeExclusive(ip netip.Addr) {
	if routes, exists := s.exclusives[ip]; exists {
		delete(s.exclusives, ip)
		s.replaceShared(exclusiveElements(ip, routes), nil)
	}
}

func (s *state) setPeer(node string, ip netip.Addr) {
	if old, exists := s.peers[node]; exists {
		delete(s.peers, node)
		s.replaceShared(peerElements(old), nil)
	}
	if ip.IsValid() {
		s.peers[node] = ip
		s.replaceShared(nil, peerElements(ip))
	}
}

func (s *state) setIngress(ingress datapath.Ingress) {
	s.replaceShared(ingressElements(s.ingress), ingressElements(ingress))
	s.ingress = ingress
}

// spec is the zero Service for an unknown key.
func (s *state) spec(key datapath.ServiceKey) datapath.Service {
	if known := s.services[key]; known != nil {
		return known.Service
	}
	return datapath.Service{}
}

// setService replaces a Service. One without frontends is removed.
func (s *state) setService(key datapath.ServiceKey, spec datapath.Service) {
	old := s.services[key]
	if old == nil {
		old = &service{}
	}
	next := &service{Service: spec}
	pools := poolUpdate{state: s, key: key, former: make(map[partName]*pool, len(old.pools)), current: map[partName]*pool{}}
	for _, p := range old.pools {
		pools.former[p.partName] = p
	}

	claims := make(map[datapath.Address]claim, len(spec.Frontends))
	for i := range spec.Frontends {
		f := &spec.Frontends[i]
		first, taken := claims[f.Address]
		isOutranked := taken && first.frontend.Rank <= f.Rank
		if isOutranked || f.Route.Pool == nil {
			continue
		}
		c := claim{service: key, frontend: f, route: pools.route(f.IP, f.Route)}
		if f.Inside.Pool != nil {
			c.inside = pools.route(f.IP, f.Inside)
		}
		if f.Sources != nil && !f.IsNodePort() {
			c.sources = s.restrict(key, old, next, familyOf(f.IP), f.Sources)
		}
		claims[f.Address] = c
	}
	next.pools = slices.Collect(maps.Values(pools.current))
	for _, p := range old.pools {
		if pools.current[p.partName] == nil {
			s.updatePool(p, &datapath.Pool{})
			delete(s.pools, p.id)
		}
	}
	for name, list := range old.lists {
		if next.lists[name] == nil {
			s.updateList(list, nil)
			delete(s.lists, list.id)
		}
	}
	for i := range old.Frontends {
		if address := old.Frontends[i].Address; claims[address].frontend == nil {
			s.setClaim(address, claim{service: key})
		}
	}
	for address, c := range claims {
		s.setClaim(address, c)
	}
	shared := sharedElements(spec)
	s.replaceShared(sharedElements(old.Service), shared)

	s.services[key] = next
	if len(spec.Frontends)+len(shared) == 0 {
		delete(s.services, key)
	}
}

// poolUpdate takes one Service's pools from what they were to what they are.
type poolUpdate struct {
	*state
	key             datapath.ServiceKey
	former, current map[partName]*pool
}

// route brings a route's pool up to date, once, and returns its token.
func (u poolUpdate) route(ip netip.Addr, r datapath.Route) token {
	name := partName{r.Pool.Name, familyOf(ip)}
	p := u.current[name]
	if p == nil {
		p = u.former[name]
		if p == nil {
			p = u.newPool(u.key, name.name, name.family)
		}
		u.updatePool(p, r.Pool)
		u.current[name] = p
	}
	return newToken(p.id, len(p.slots), r)
}

// newPool derives the ID from the names, so that pins outlive a restart.
func (s *state) newPool(key datapath.ServiceKey, name string, f family) *pool {
	h := fnv.New32a()
	h.Write(append([]byte(key.String()+"\x00"+name), byte(f)))
	// An ID that is taken, or zero, gives way to the next.
	var id poolID
	for n := poolID(h.Sum32()); id == 0 || s.pools[id] != nil; n += 1 << poolShift {
		id = (n & poolMask &^ secondaryBit) | s.table
	}
	s.pools[id] = &pool{id: id, partName: partName{name, f}}
	return s.pools[id]
}

func (s *state) updatePool(p *pool, spec *datapath.Pool) {
	if _, isSet := s.changes.formerSizes[p.id]; !isSet {
		s.changes.formerSizes[p.id] = len(p.slots)
	}
	s.updateSlots(p, spec.Backends)
	s.replaceShared(refusalElements(p.family, p.id, p.refusedPercent), refusalElements(p.family, p.id, spec.RefusedPercent))
	p.refusedPercent = spec.RefusedPercent
	if p.affinity == spec.Affinity {
		return
	}
	if p.affinity != 0 {
		s.record(-1, affinityElement(p.family, p.id, p.affinity))
		count(s.pinTimeouts, p.affinity, -1)
		s.changes.stalePins = true
	}
	p.affinity = spec.Affinity
	if p.affinity != 0 {
		s.record(+1, affinityElement(p.family, p.id, p.affinity))
		count(s.pinTimeouts, p.affinity, +1)
	}
}

// updateSlots moves as few backends as it can: a newcomer takes a leaver's
// slot, and the last backends fill what holes remain.
func (s *state) updateSlots(p *pool, backends []datapath.Backend) {
	// wanted is true for backends that have no slot yet.
	wanted := make(map[datapath.Backend]bool, len(backends))
	for _, b := range backends {
		if familyOf(b.Addr()) == p.family && len(wanted) < datapath.MaxBackends {
			wanted[b] = true
		}
	}
	var holes []int
	for slot, b := range p.slots {
		if wanted[b] {
			wanted[b] = false
			continue
		}
		holes = append(holes, slot)
		s.occupy(-1, p, slot)
		s.changes.stalePins = s.changes.stalePins || p.affinity != 0
	}
	for _, b := range backends {
		if !wanted[b] {
			continue
		}
		wanted[b] = false
		slot := len(p.slots)
		if len(holes) > 0 {
			slot, holes = holes[0], holes[1:]
			p.slots[slot] = b
		} else {
			p.slots = append(p.slots, b)
		}
		s.occupy(+1, p, slot)
	}
	for _, hole := range slices.Backward(holes) {
		last := len(p.slots) - 1
		if hole != last {
			s.occupy(-1, p, last)
			p.slots[hole] = p.slots[last]
			s.occupy(+1, p, hole)
		}
		p.slots = p.slots[:last]
	}
}

func (s *state) occupy(delta int8, p *pool, slot int) {
	b := p.slots[slot]
	if s.changes.elements != nil {
		s.record(delta, slotElement(p.id, slot, b.AddrPort))
	}
	if b.Local {
		s.share(delta, hairpinElement(b.Addr()))
	}
}

// setClaim replaces a Service's claim on an address. One without a frontend withdraws it.
func (s *state) setClaim(address datapath.Address, c claim) {
	before := s.winner(address)
	claims := slices.DeleteFunc(s.claims[address], func(other claim) bool { return other.service == c.service })
	if c.frontend != nil {
		claims = append(claims, c)
	}
	slices.SortFunc(claims, func(a, b claim) int {
		return cmp.Or(cmp.Compare(a.frontend.Rank, b.frontend.Rank), cmp.Compare(a.service.String(), b.service.String()))
	})
	s.claims[address] = claims
	if len(claims) == 0 {
		delete(s.claims, address)
	}
	after := s.winner(address)

	if s.changes.elements != nil {
		for _, e := range before.elements() {
			s.record(-1, e)
		}
		for _, e := range after.elements() {
			s.record(+1, e)
		}
	}
	s.changes.touched[address] = struct{}{}
	if before.frontend == nil || after.frontend == nil || !containsAll(after.frontend.Serving, before.frontend.Serving) {
		s.changes.sweep[address] = struct{}{}
	}
}

func (s *state) winner(address datapath.Address) claim {
	if claims := s.claims[address]; len(claims) > 0 {
		return claims[0]
	}
	return claim{}
}

func (c claim) elements() []element {
	if c.frontend == nil {
		return nil
	}
	address := c.frontend.Address
	elements := []element{routeElement(address, false, c.route)}
	if c.sources != 0 {
		elements = append(elements, restrictionElements(address, c.sources)...)
	}
	if c.inside != 0 {
		elements = append(elements, routeElement(address, true, c.inside))
	}
	return append(elements, welcomeElements(address, c.frontend.Welcome)...)
}

// containsAll reports whether one sorted list holds all of another.
func containsAll(list, wanted []netip.AddrPort) bool {
	for _, b := range list {
		if len(wanted) > 0 && wanted[0] == b {
			wanted = wanted[1:]
		}
	}
	return len(wanted) == 0
}

// all yields every element that the kernel should hold.
func (s *state) all() iter.Seq[element] {
	return func(yield func(element) bool) {
		for _, p := range s.pools {
			for slot, b := range p.slots {
				if !yield(slotElement(p.id, slot, b.AddrPort)) {
					return
				}
			}
			if p.affinity != 0 && !yield(affinityElement(p.family, p.id, p.affinity)) {
				return
			}
		}
		for _, list := range s.lists {
			for _, e := range list.elements() {
				if !yield(e) {
					return
				}
			}
		}
		for _, claims := range s.claims {
			for _, e := range claims[0].elements() {
				if !yield(e) {
					return
				}
			}
		}
		for e := range s.shared {
			if !yield(e) {
				return
			}
		}
	}
}
