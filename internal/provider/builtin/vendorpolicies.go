package builtin

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const vendorPoliciesInterval = 15 * time.Second

// vendorPolicyKinds each have a language of their own. So any object counts as selecting every pod of its namespace, or of the cluster.
var vendorPolicyKinds = []schema.GroupVersionResource{
	{Group: "cilium.io", Version: "v2", Resource: "ciliumnetworkpolicies"},
	{Group: "cilium.io", Version: "v2", Resource: "ciliumclusterwidenetworkpolicies"},
	{Group: "crd.projectcalico.org", Version: "v1", Resource: "networkpolicies"},
	{Group: "crd.projectcalico.org", Version: "v1", Resource: "globalnetworkpolicies"},
	{Group: "crd.antrea.io", Version: "v1beta1", Resource: "networkpolicies"},
	{Group: "crd.antrea.io", Version: "v1beta1", Resource: "clusternetworkpolicies"},
	{Group: "policy.networking.k8s.io", Version: "v1alpha1", Resource: "adminnetworkpolicies"},
	{Group: "policy.networking.k8s.io", Version: "v1alpha1", Resource: "baselineadminnetworkpolicies"},
	{Group: "policy.networking.k8s.io", Version: "v1alpha2", Resource: "clusternetworkpolicies"},
}

// vendorPolicies knows where the CNIs' own kinds of network policy are in use. It polls, as the kinds come and go.
type vendorPolicies struct {
	api     metadata.Interface
	changed func()
	// read is closed after the first look.
	read chan struct{}
	// kindIn names a kind for each namespace that has a policy. The empty namespace is the cluster.
	kindIn atomic.Pointer[map[string]string]
}

func newVendorPolicies(config *rest.Config, connection *http.Client, changed func()) (*vendorPolicies, error) {
	api, err := metadata.NewForConfigAndClient(config, connection)
	return &vendorPolicies{api: api, changed: changed, read: make(chan struct{})}, err
}

// over names a kind of policy that may bear on a namespace's pods, or is empty.
func (v *vendorPolicies) over(ctx context.Context, namespace string) (string, error) {
	select {
	case <-ctx.Done():
		return "", ctx.Err()
	case <-v.read:
	}
	kindIn := *v.kindIn.Load()
	return cmp.Or(kindIn[namespace], kindIn[metav1.NamespaceNone]), nil
}

func (v *vendorPolicies) follow(ctx context.Context) {
	// found has the namespaces of each kind, as they last could be read.
	found := map[schema.GroupVersionResource][]string{}
	for {
		kindIn := map[string]string{}
		for _, kind := range vendorPolicyKinds {
			v.list(ctx, kind, found)
			for _, namespace := range found[kind] {
				kindIn[namespace] = "a policy of the kind " + kind.GroupResource().String()
			}
		}
		if last := v.kindIn.Swap(&kindIn); last == nil {
			close(v.read)
		} else if !maps.Equal(*last, kindIn) {
			v.changed()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(vendorPoliciesInterval):
		}
	}
}

// list leaves the last answer if there is no new one. A kind that has never been read may have a policy anywhere.
func (v *vendorPolicies) list(ctx context.Context, kind schema.GroupVersionResource, found map[schema.GroupVersionResource][]string) {
	const timeout = 5 * time.Second
	brief, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	list, err := v.api.Resource(kind).List(brief, metav1.ListOptions{ResourceVersion: "0"})
	switch _, wasRead := found[kind]; {
	case apierrors.IsNotFound(err):
		found[kind] = nil
	case err == nil:
		found[kind] = nil
		for i := range list.Items {
			found[kind] = append(found[kind], list.Items[i].Namespace)
		}
	case !wasRead && ctx.Err() == nil:
		log.FromContext(ctx).Error(err, "reading network policies failed; announcers keep connections until it works", "kind", kind.GroupResource().String())
		found[kind] = []string{metav1.NamespaceNone}
	}
}
