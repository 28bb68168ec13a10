package controller

import (
	"context"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/evenkeel-lb/evenkeel/internal/kube"
)

// cacheFirstManager fills its cache before it starts. The library's manager, if
// it is stopped while it waits for its cache, spins until the cache is full. With
// an API server that is down, the process would then last until SIGKILL.
type cacheFirstManager struct {
	manager.Manager
	informers cache.Cache
}

func newCacheFirstManager(config *rest.Config, filters kube.Filters, options manager.Options) (manager.Manager, error) {
	var informers cache.Cache
	options.NewCache = func(config *rest.Config, options cache.Options) (cache.Cache, error) {
		var err error
		informers, err = kube.NewCache(config, options, filters)
		return startedCache{informers}, err
	}
	mgr, err := manager.New(config, options)
	if err != nil {
		return nil, err
	}
	return cacheFirstManager{Manager: mgr, informers: informers}, nil
}

func (m cacheFirstManager) Start(ctx context.Context) error {
	// The cache outlasts the controllers that read it.
	caching, stopCache := context.WithCancel(logr.NewContext(context.WithoutCancel(ctx), m.GetLogger()))
	var group errgroup.Group
	group.Go(func() error { return m.informers.Start(caching) })
	group.Go(func() error {
		defer stopCache()
		if !m.informers.WaitForCacheSync(ctx) {
			return nil
		}
		return m.Manager.Start(ctx)
	})
	return group.Wait()
}

// startedCache keeps the library's manager from starting the cache a second time.
type startedCache struct{ cache.Cache }

func (startedCache) Start(ctx context.Context) error {
	<-ctx.Done()
	return nil
}
