package controller

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

// silentAPI answers no request.
type silentAPI struct{}

func (silentAPI) RoundTrip(request *http.Request) (*http.Response, error) {
	<-request.Context().Done()
	return nil, request.Context().Err()
}

// The library's own manager never returns here, and the test times out.
func TestAManagerStopsThoughItsCacheNeverFills(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mapper := meta.NewDefaultRESTMapper(nil)
		mapper.Add(corev1.SchemeGroupVersion.WithKind("Pod"), meta.RESTScopeNamespace)
		mgr, err := newCacheFirstManager(&rest.Config{Host: "http://api.invalid", Transport: silentAPI{}}, nil, manager.Options{
			Metrics:        metricsserver.Options{BindAddress: "0"},
			MapperProvider: func(*rest.Config, *http.Client) (meta.RESTMapper, error) { return mapper, nil },
		})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := mgr.GetCache().GetInformer(t.Context(), &corev1.Pod{}); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		start := time.Now()
		if err := mgr.Start(ctx); err != nil || time.Since(start) != time.Minute {
			t.Errorf("told to stop after a minute, it took %v and returned %v", time.Since(start), err)
		}
	})
}
