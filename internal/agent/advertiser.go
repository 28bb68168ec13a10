package agent

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/agent/bgp"
	"github.com/evenkeel-lb/evenkeel/internal/agent/snapshot"
	"github.com/evenkeel-lb/evenkeel/internal/core/wake"
)

const (
	// passwordInterval is how often passwords are read again, as their Secrets are not watched.
	passwordInterval = 30 * time.Second
	passwordTimeout  = 5 * time.Second
)

// advertiser feeds the BGP speaker. It reads passwords apart from the loop, so
// that a slow API server never delays the kernel.
type advertiser struct {
	options Options
	host    Host
	secrets client.Reader
	events  record.EventRecorder
	log     *slog.Logger
	wake    wake.Signal
	// started is closed when the speaker is set.
	started chan struct{}
	// faults has the last error of each BGPPeer that has one. It belongs to run.
	faults map[string]string

	mu sync.Mutex // guards the fields below
	// speaker is nil until the node's addresses are known.
	speaker bgp.Speaker
	wanted  []v1alpha1.BGPPeer
	// peers and routes are nil until they are first known.
	peers  map[string]bgp.Peer
	routes []bgp.Route
}

func newAdvertiser(
	ctx context.Context, config *rest.Config, api client.Client, options Options, host Host, log *slog.Logger,
) (*advertiser, error) {
	core, err := typedcorev1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: core.Events("")})
	return &advertiser{
		options: options, host: host, secrets: api, log: log, wake: wake.New(), started: make(chan struct{}),
		events: broadcaster.NewRecorder(api.Scheme(), corev1.EventSource{Component: "evenkeel-agent", Host: options.Node}),
	}, nil
}

// setCluster picks the BGPPeers that select this node. The first call starts the speaker.
func (a *advertiser) setCluster(c *snapshot.Cluster) {
	var wanted []v1alpha1.BGPPeer
	for _, peer := range c.BGPPeers {
		// A malformed selector is kept, to be reported.
		if isSelected, err := peer.Spec.NodeSelectors.Matches(c.Agents[c.Self].Labels); isSelected || err != nil {
			wanted = append(wanted, peer)
		}
	}
	slices.SortFunc(wanted, func(a, b v1alpha1.BGPPeer) int { return cmp.Compare(a.Name, b.Name) })

	a.mu.Lock()
	defer a.mu.Unlock()
	isFirst := a.speaker == nil
	if isFirst {
		a.speaker = a.host.BGP.NewSpeaker(withOtherFamily(a.options.NodeIP, c.Nodes[c.Self].Addresses), a.log)
		a.host.Metrics.MustRegister(a.speaker.Metrics())
		close(a.started)
	}
	isSameVersion := func(a, b v1alpha1.BGPPeer) bool { return a.ResourceVersion == b.ResourceVersion }
	if isFirst || !slices.EqualFunc(wanted, a.wanted, isSameVersion) {
		a.wanted = wanted
		a.wake.Notify()
	}
}

// withOtherFamily returns the node's primary address, and the first of the other family if it has one.
func withOtherFamily(primary netip.Addr, all []netip.Addr) []netip.Addr {
	for _, ip := range all {
		if ip.Is4() != primary.Is4() {
			return []netip.Addr{primary, ip}
		}
	}
	return []netip.Addr{primary}
}

// peersDown names, in order, the wanted peers that have no session. That includes those which cannot be used.
func (a *advertiser) peersDown() (names []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, peer := range a.wanted {
		if !a.speaker.IsUp(peer.Name) {
			names = append(names, peer.Name)
		}
	}
	return names
}

func (a *advertiser) setRoutes(routes []bgp.Route) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.routes = append([]bgp.Route{}, routes...)
	a.speakLocked()
}

func (a *advertiser) speakLocked() {
	if a.peers == nil || a.routes == nil {
		return
	}
	peers := slices.SortedFunc(maps.Values(a.peers), func(a, b bgp.Peer) int { return cmp.Compare(a.Name, b.Name) })
	a.speaker.Set(peers, a.routes)
}

func (a *advertiser) run(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case <-a.started:
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return a.speaker.Run(ctx) })
	group.Go(func() error {
		for {
			select {
			case <-ctx.Done():
				return nil
			case <-a.wake:
			case <-time.After(passwordInterval):
			}
			a.readPeers(ctx)
		}
	})
	return group.Wait()
}

// readPeers keeps the last good session of a peer that has a fault, and reports each fault once.
func (a *advertiser) readPeers(ctx context.Context) {
	a.mu.Lock()
	wanted, last := a.wanted, a.peers
	a.mu.Unlock()

	peers, faults := map[string]bgp.Peer{}, map[string]string{}
	for i := range wanted {
		name := wanted[i].Name
		peer, err := a.readPeer(ctx, &wanted[i])
		if err == nil {
			peers[name] = peer
			continue
		}
		if good, known := last[name]; known {
			peers[name] = good
		}
		faults[name] = err.Error()
		if faults[name] != a.faults[name] && ctx.Err() == nil {
			a.log.Error("a BGPPeer cannot be used", "peer", name, "error", err)
			a.events.Event(&wanted[i], corev1.EventTypeWarning, v1alpha1.ReasonInvalidPeer, err.Error())
		}
	}
	a.faults = faults

	a.mu.Lock()
	defer a.mu.Unlock()
	a.peers = peers
	a.speakLocked()
}

func (a *advertiser) readPeer(ctx context.Context, stored *v1alpha1.BGPPeer) (bgp.Peer, error) {
	if _, err := stored.Spec.NodeSelectors.Matches(nil); err != nil {
		return bgp.Peer{}, fmt.Errorf("spec.nodeSelectors: %w", err)
	}
	peer, err := bgp.ReadPeer(stored)
	ref := stored.Spec.PasswordSecret
	if err != nil || ref == nil {
		return peer, err
	}
	ctx, cancel := context.WithTimeout(ctx, passwordTimeout)
	defer cancel()
	var secret corev1.Secret
	if err := a.secrets.Get(ctx, client.ObjectKey{Namespace: a.options.Namespace, Name: ref.Name}, &secret); err != nil {
		return peer, fmt.Errorf("spec.passwordSecret must be in namespace %s, and listed in the chart's agent.bgpSecrets: %w",
			a.options.Namespace, err)
	}
	// A file's last newline is never meant.
	peer.Password = strings.TrimRight(string(secret.Data[ref.Key]), "\r\n")
	if peer.Password == "" || len(peer.Password) > bgp.MaxPasswordLength {
		return peer, fmt.Errorf("spec.passwordSecret: key %q of Secret %s must have 1 to %d bytes",
			ref.Key, ref.Name, bgp.MaxPasswordLength)
	}
	return peer, nil
}
