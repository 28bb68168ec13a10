package service

import (
	"slices"

	networkingv1 "k8s.io/api/networking/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
)

// Isolates reports whether a policy limits who may connect to a pod of its namespace that has these labels.
func Isolates(policy *networkingv1.NetworkPolicy, labels map[string]string) bool {
	selects, _ := v1alpha1.Selectors{policy.Spec.PodSelector}.Matches(labels)
	return selects && slices.Contains(policy.Spec.PolicyTypes, networkingv1.PolicyTypeIngress)
}
