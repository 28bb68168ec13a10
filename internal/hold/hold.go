// Package hold keeps a node's pods from SIGTERM until their traffic has
// drained. It answers the preStop hook that the webhook gave them, and the Drains of those without.
//
// Package machine decides. This one reads the API and the node for it, and does as it says.
package hold

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/daemon"
	"github.com/evenkeel-lb/evenkeel/internal/datapath"
	"github.com/evenkeel-lb/evenkeel/internal/hold/inspector"
)

// Options configure the hold.
type Options struct {
	Node          string
	StatusAddress string
	Policy        model.Policy
	// Withdraw takes pods out of rotation that kubelet stops undeleted.
	Withdraw bool
	// Blind distrusts conntrack.
	Blind bool
	// ProxyPort, unless zero, is where each node's proxy says whether it has dropped a pod.
	ProxyPort uint16
	// OnlyOurProxies lets their confirmation stand in for a quiet time.
	OnlyOurProxies bool
}

// holder drains the pods of one node.
type holder struct {
	// ctx outlasts the order to stop, and stopping is closed by that order.
	ctx      context.Context
	stopping <-chan struct{}

	options  Options
	host     Host
	redirect datapath.Redirect
	mover    datapath.Mover
	api      *api
	pods     *localPods
	metrics  *metrics
	log      *slog.Logger

	// inspected is the inspector's last word on the node's pods.
	inspected atomic.Pointer[inspector.Answer]

	// busy counts what the process must finish before it exits, and background what it may cut short.
	busy, background sync.WaitGroup

	mu    sync.Mutex // guards holds
	holds map[model.UID]*podHold
}

func (h *holder) isStopping() bool {
	select {
	case <-h.stopping:
		return true
	default:
		return false
	}
}

// Run answers hooks until the context ends, and then until it holds nothing:
// kubelet never repeats a call.
func Run(ctx context.Context, config *rest.Config, options Options, host Host, log *slog.Logger) error {
	api, err := newAPI(config, options.Node)
	if err != nil {
		return fmt.Errorf("connecting to the API server: %w", err)
	}
	status, err := host.Listener.Listen(ctx, "tcp", options.StatusAddress)
	if err != nil {
		return fmt.Errorf("--status-address: %w", err)
	}
	defer status.Close()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// What the holds rely on must outlast the context.
	lasting, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	h := newHolder(lasting, ctx.Done(), api, options, host, log)
	if err := errors.Join(h.pods.watch(ctx, api.cache, h.podChanged), h.answerDrains(ctx), h.watchNode(ctx)); err != nil {
		return err
	}

	group, serving := errgroup.WithContext(ctx)
	group.Go(func() error { return api.cache.Start(lasting) })
	group.Go(func() error {
		server := daemon.Status{Metrics: host.Registry, Ready: host.Readiness.Check, Pods: newPodsHandler(h.count), Choices: http.HandlerFunc(h.serveChoices)}
		return server.Serve(lasting, status)
	})
	group.Go(func() error {
		defer stop()
		return h.serve(serving)
	})
	err = group.Wait()
	cancel()
	h.busy.Wait()
	h.background.Wait()
	return err
}

func newHolder(ctx context.Context, stopping <-chan struct{}, api *api, options Options, host Host, log *slog.Logger) *holder {
	return &holder{
		ctx: ctx, stopping: stopping, options: options, host: host, api: api, log: log,
		redirect: host.Kernel.Redirect(v1alpha1.HoldPort),
		mover:    host.Kernel.NewMover(lifecycle.UDPIdle),
		pods:     newLocalPods(),
		metrics:  newMetrics(host.Registry, host.Kernel.Flows()),
		holds:    map[model.UID]*podHold{},
	}
}

func (h *holder) serve(ctx context.Context) error {
	// Listening sooner would take calls from a predecessor that can answer them.
	if !h.api.cache.WaitForCacheSync(ctx) || !h.pods.waitForSync(ctx) {
		return nil
	}
	if err := h.redirectHooks(); err != nil {
		return err
	}
	listeners := h.inherit(h.ctx)
	if len(listeners) == 0 {
		var err error
		listeners, err = h.listen(ctx)
		if err != nil {
			return err
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, listener := range listeners {
		group.Go(func() error { return h.takeCalls(ctx, listener) })
	}
	group.Go(func() error { h.keepRules(ctx); return nil })
	group.Go(func() error { h.keepWatching(ctx); return nil })
	group.Go(h.host.Readiness.Set)
	if err := group.Wait(); err != nil {
		// The standby keeps the calls for the next try.
		return err
	}
	h.busy.Wait()
	return nil
}
