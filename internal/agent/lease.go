package agent

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/agent/l2"
	"github.com/evenkeel-lb/evenkeel/internal/agent/watch"
	"github.com/evenkeel-lb/evenkeel/internal/core/election"
	"github.com/evenkeel-lb/evenkeel/internal/core/ipam"
	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
	"github.com/evenkeel-lb/evenkeel/internal/kube/agentlease"
)

// leaseRenewer signals life for as long as the agent can write to the kernel, and keeps
// the agent's registration up to date. Both Leases outlast the process, as its rules do.
type leaseRenewer struct {
	options   Options
	watcher   *watch.Watcher
	links     l2.Links
	hostPorts *hostPorts
	room      *roomWatcher
	// peersDown names the BGPPeers that have no session now. wereDown is its last answer.
	peersDown    func() []string
	wereDown     []string
	rulesWritten func() bool
	// survey is set before the first renewal.
	survey atomic.Pointer[survey]
	// vouching is true while heartbeats may not show that this agent is alive. Its changes are signalled.
	vouching        atomic.Bool
	vouchingChanged wake.Signal
	// resume must be notified when rulesWritten becomes true.
	resume wake.Signal
	log    *slog.Logger
}

func newLeaseRenewer(
	options Options, watcher *watch.Watcher, links l2.Links, peersDown func() []string, rulesWritten func() bool, log *slog.Logger,
) *leaseRenewer {
	return &leaseRenewer{
		options: options, watcher: watcher, links: links, peersDown: peersDown, rulesWritten: rulesWritten,
		vouchingChanged: wake.New(), resume: wake.New(), log: log,
	}
}

// vouchInterval lets one renewal be lost before the others give this agent up.
const vouchInterval = time.Second

func (r *leaseRenewer) setVouching(is bool) {
	if r.vouching.Swap(is) != is {
		r.vouchingChanged.Notify()
	}
}

// vouch renews the registration, which the other announcers watch, for as long as that is asked for.
func (r *leaseRenewer) vouch(ctx context.Context) {
	for {
		var next <-chan time.Time
		if r.vouching.Load() {
			next = time.After(vouchInterval)
			r.renewRegistration(ctx)
		}
		select {
		case <-ctx.Done():
			return
		case <-r.vouchingChanged:
		case <-next:
		}
	}
}

func (r *leaseRenewer) renewRegistration(ctx context.Context) {
	if !r.rulesWritten() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, vouchInterval)
	defer cancel()
	registration := agentlease.RegistrationOf(r.options.Namespace, r.options.Node)
	registration.Spec.RenewTime = new(metav1.NowMicro())
	// The liveness Lease's renewals log the same faults.
	_ = r.watcher.Client().Patch(ctx, registration, client.Merge)
}

// lastingPeersDown leaves out a session that was up, or not yet wanted, at the last renewal: it may only be opening.
func (r *leaseRenewer) lastingPeersDown() []string {
	before := r.wereDown
	r.wereDown = r.peersDown()
	return slices.DeleteFunc(slices.Clone(r.wereDown), func(name string) bool { return !slices.Contains(before, name) })
}

func (r *leaseRenewer) run(ctx context.Context) {
	for ctx.Err() == nil {
		if r.rulesWritten() {
			r.renewForOneInterval(ctx)
			continue
		}
		select {
		case <-ctx.Done():
		case <-r.resume:
		}
	}
}

// renewForOneInterval renews at once, and again at any news of the conntrack table, which cannot wait.
func (r *leaseRenewer) renewForOneInterval(ctx context.Context) {
	over := time.After(agentlease.RenewInterval)
	peersDown := r.lastingPeersDown()
	for r.rulesWritten() {
		if err := r.renew(ctx, peersDown); err != nil && ctx.Err() == nil {
			r.log.Error("renewing the Lease failed; traffic keeps its last good state", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-over:
			return
		case <-r.room.changed:
		}
	}
}

func (r *leaseRenewer) renew(ctx context.Context, peersDown []string) error {
	ctx, cancel := context.WithTimeout(ctx, agentlease.RenewInterval)
	defer cancel()
	api := r.watcher.Client()
	liveness := agentlease.Liveness(r.options.Namespace, r.options.Node, time.Now())
	err := api.Patch(ctx, liveness, client.Merge)
	if apierrors.IsNotFound(err) {
		err = api.Create(ctx, liveness)
	}
	if err != nil {
		return err
	}
	return r.register(ctx, liveness, peersDown)
}

// register writes only if something has changed, as every announcer watches the registrations.
func (r *leaseRenewer) register(ctx context.Context, liveness *coordinationv1.Lease, peersDown []string) error {
	reach, addresses, hostErr := r.readHost(ctx)
	inReserve, reserveErr := r.watcher.InReserve(ctx)
	found, readErr := r.watcher.Registration(ctx)
	if err := errors.Join(hostErr, reserveErr, readErr); err != nil {
		return err
	}
	survey := r.survey.Load()
	reach.PeersDown, reach.AnswersProbes, reach.Full = peersDown, survey.relays(), r.room.isFull.Load()
	wanted := agentlease.Registration(liveness, r.options.NodeIP, reach)
	agentlease.SetHostAddresses(wanted, addresses)
	agentlease.SetChoices(wanted, survey.choices())
	if found != nil && includes(found.Annotations, wanted.Annotations) {
		return nil
	}
	api := r.watcher.Client()
	err := api.Patch(ctx, wanted, client.Merge)
	if !apierrors.IsNotFound(err) {
		return err
	}
	// Only a new registration has the agent's guess. From then on the controller decides.
	agentlease.SetReserve(wanted, inReserve)
	return api.Create(ctx, wanted)
}

func includes(all, some map[string]string) bool {
	for key, value := range some {
		if all[key] != value {
			return false
		}
	}
	return true
}

// readHost looks at those of the host's interfaces and addresses that bear on the pools.
func (r *leaseRenewer) readHost(ctx context.Context) (election.Reach, ipam.HostAddresses, error) {
	pools, err := r.watcher.Pools(ctx)
	if err != nil {
		return election.Reach{}, ipam.HostAddresses{}, err
	}
	var all v1alpha1.AddressPoolSpec
	for i := range pools {
		all.Interfaces = append(all.Interfaces, pools[i].Spec.Interfaces...)
		all.Addresses = append(all.Addresses, pools[i].Spec.Addresses...)
		all.NodeAddresses = all.NodeAddresses || pools[i].Spec.NodeAddresses
	}
	reach, reachErr := r.links.Reach(all.Interfaces)
	addresses, addressesErr := r.links.HostAddresses(ipam.Covered(&all).Contains)
	var portsErr error
	if all.NodeAddresses {
		portsErr = r.hostPorts.look(time.Now())
		addresses.Listening = r.hostPorts.inUse()
	}
	return reach, addresses, errors.Join(reachErr, addressesErr, portsErr)
}
