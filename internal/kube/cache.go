package kube

import (
	"reflect"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

// Filter narrows what the API server sends of one kind. Each field may be left out.
type Filter struct {
	Namespace string
	Label     labels.Selector
	Field     fields.Selector
}

// Filters has an empty object of each kind as its key.
type Filters map[client.Object]Filter

// NewCache is cache.New with filters. The options must have a scheme, a mapper and an HTTP client.
//
// The library has filters of its own, but one for a namespace starts goroutines that
// never end, and that keep every object, if the cache is stopped before it has filled.
func NewCache(config *rest.Config, options cache.Options, filters Filters) (cache.Cache, error) {
	filtered := map[reflect.Type]toolscache.ListerWatcher{}
	for kind, filter := range filters {
		source, err := filter.source(config, options, kind)
		if err != nil {
			return nil, err
		}
		filtered[reflect.TypeOf(kind)] = source
	}
	newInformer := options.NewInformer
	if newInformer == nil {
		newInformer = toolscache.NewSharedIndexInformer
	}
	options.NewInformer = func(
		source toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers,
	) toolscache.SharedIndexInformer {
		if narrower, found := filtered[reflect.TypeOf(kind)]; found {
			source = narrower
		}
		return newInformer(source, kind, resync, indexers)
	}
	return cache.New(config, options)
}

func (f Filter) source(config *rest.Config, options cache.Options, kind client.Object) (toolscache.ListerWatcher, error) {
	gvk, err := apiutil.GVKForObject(kind, options.Scheme)
	if err != nil {
		return nil, err
	}
	mapping, err := options.Mapper.RESTMapping(gvk.GroupKind(), gvk.Version)
	if err != nil {
		return nil, err
	}
	api, err := apiutil.RESTClientForGVK(gvk, false, false, config, serializer.NewCodecFactory(options.Scheme), options.HTTPClient)
	if err != nil {
		return nil, err
	}
	return toolscache.NewFilteredListWatchFromClient(api, mapping.Resource.Resource, f.Namespace, f.apply), nil
}

func (f Filter) apply(request *metav1.ListOptions) {
	if f.Label != nil {
		request.LabelSelector = f.Label.String()
	}
	if f.Field != nil {
		request.FieldSelector = f.Field.String()
	}
}
