package apiserver

import (
	"reflect"

	admissionregistrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	eventsv1 "k8s.io/api/events/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
)

// resource is a kind of object that is served.
type resource struct {
	name       string
	kind       schema.GroupVersionKind
	goType     reflect.Type
	namespaced bool
	// specField is the field whose changes count as a new generation, or empty for a kind that has none.
	specField string
}

const namespaced, clusterWide = true, false

var (
	scheme       = newScheme()
	codecs       = serializer.NewCodecFactory(scheme)
	strictCodecs = serializer.NewCodecFactory(scheme, serializer.EnableStrict)

	pods      = newResource("pods", &corev1.Pod{}, namespaced, "Spec")
	resources = []*resource{
		pods,
		newResource("nodes", &corev1.Node{}, clusterWide, ""),
		newResource("namespaces", &corev1.Namespace{}, clusterWide, ""),
		newResource("services", &corev1.Service{}, namespaced, ""),
		newResource("secrets", &corev1.Secret{}, namespaced, ""),
		newResource("podtemplates", &corev1.PodTemplate{}, namespaced, "Template"),
		newResource("events", &corev1.Event{}, namespaced, ""),
		newResource("events", &eventsv1.Event{}, namespaced, ""),
		newResource("leases", &coordinationv1.Lease{}, namespaced, ""),
		newResource("endpointslices", &discoveryv1.EndpointSlice{}, namespaced, "Endpoints"),
		newResource("deployments", &appsv1.Deployment{}, namespaced, "Spec"),
		newResource("daemonsets", &appsv1.DaemonSet{}, namespaced, "Spec"),
		newResource("ingresses", &networkingv1.Ingress{}, namespaced, "Spec"),
		newResource("networkpolicies", &networkingv1.NetworkPolicy{}, namespaced, "Spec"),
		newResource("poddisruptionbudgets", &policyv1.PodDisruptionBudget{}, namespaced, "Spec"),
		newResource("mutatingwebhookconfigurations",
			&admissionregistrationv1.MutatingWebhookConfiguration{}, clusterWide, "Webhooks"),
		newResource("addresspools", &v1alpha1.AddressPool{}, clusterWide, "Spec"),
		newResource("bgppeers", &v1alpha1.BGPPeer{}, clusterWide, "Spec"),
		newResource("balancerreports", &v1alpha1.BalancerReport{}, namespaced, "Report"),
		newResource("drains", &v1alpha1.Drain{}, namespaced, "Spec"),
	}
	resourceOfType = indexByType(resources)
)

func newScheme() *runtime.Scheme {
	s := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(
		corev1.AddToScheme, eventsv1.AddToScheme, coordinationv1.AddToScheme, discoveryv1.AddToScheme,
		appsv1.AddToScheme, networkingv1.AddToScheme, policyv1.AddToScheme, admissionregistrationv1.AddToScheme,
		v1alpha1.AddToScheme)
	utilruntime.Must(groups.AddToScheme(s))
	return s
}

func newResource(name string, example client.Object, namespaced bool, specField string) *resource {
	kinds, _, err := scheme.ObjectKinds(example)
	utilruntime.Must(err)
	return &resource{
		name: name, kind: kinds[0], goType: reflect.TypeOf(example), namespaced: namespaced, specField: specField,
	}
}

func indexByType(all []*resource) map[reflect.Type]*resource {
	index := map[reflect.Type]*resource{}
	for _, r := range all {
		index[r.goType] = r
	}
	return index
}

func (r *resource) newObject() client.Object {
	return reflect.New(r.goType.Elem()).Interface().(client.Object)
}

func (r *resource) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.kind.Group, Resource: r.name}
}

// isCustom is true of evenkeel's own kinds, which have no protobuf and no strategic patch.
func (r *resource) isCustom() bool { return r.kind.Group == v1alpha1.GroupVersion.Group }

func (at reference) notFound() error {
	return apierrors.NewNotFound(at.resource.groupResource(), at.Name)
}

// discovery has the answer for each path at which a client asks what is served.
var discovery = newDiscovery()

func newDiscovery() map[string]runtime.Object {
	groups := &metav1.APIGroupList{}
	answers := map[string]runtime.Object{
		"/version": &metav1.Status{},
		"/api":     &metav1.APIVersions{Versions: []string{"v1"}},
		"/apis":    groups,
	}
	for _, r := range resources {
		groupVersion := r.kind.GroupVersion().String()
		path := "/apis/" + groupVersion
		if r.kind.Group == "" {
			path = "/api/" + groupVersion
		}
		list, known := answers[path].(*metav1.APIResourceList)
		if !known {
			list = &metav1.APIResourceList{GroupVersion: groupVersion}
			answers[path] = list
		}
		if !known && r.kind.Group != "" {
			only := metav1.GroupVersionForDiscovery{GroupVersion: groupVersion, Version: r.kind.Version}
			groups.Groups = append(groups.Groups, metav1.APIGroup{
				Name: r.kind.Group, Versions: []metav1.GroupVersionForDiscovery{only}, PreferredVersion: only,
			})
		}
		list.APIResources = append(list.APIResources,
			metav1.APIResource{Name: r.name, Kind: r.kind.Kind, Namespaced: r.namespaced})
	}
	return answers
}
