// Package report translates between BalancerReports and the lifecycle rules.
package report

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
)

// These are indexed by lifecycle.State and lifecycle.Health.
var (
	states  = []v1alpha1.MemberState{v1alpha1.MemberUnverified, v1alpha1.MemberActive, v1alpha1.MemberFailed, v1alpha1.MemberDraining}
	results = []v1alpha1.CheckResult{v1alpha1.CheckUnknown, v1alpha1.CheckPassing, v1alpha1.CheckFailing}
)

// State names a state as reports do.
func State(s lifecycle.State) v1alpha1.MemberState { return states[s] }

// Result names a health as reports do.
func Result(h lifecycle.Health) v1alpha1.CheckResult { return results[h] }

// View reads a report. A pod with two addresses counts as the worse of them,
// unless no pod at all passes in that family.
func View(r *v1alpha1.Report) lifecycle.View {
	view, ipv6 := FamilyView(r, false), FamilyView(r, true)
	if len(ipv6.Members) == 0 {
		return view
	}
	passes := map[model.Family]bool{model.IPv4: anyPasses(view), model.IPv6: anyPasses(ipv6)}
	proving := lifecycle.Proving([]model.Family{model.IPv4, model.IPv6}, func(f model.Family) bool { return passes[f] })
	if !passes[model.IPv4] && !passes[model.IPv6] {
		// One family must speak for the pod.
		proving = []model.Family{model.IPv4}
	}
	for uid, six := range ipv6.Members {
		four, hasBoth := view.Members[uid]
		if hasBoth {
			view.Members[uid] = mergeFamilies(four, six, proving)
		} else {
			view.Members[uid] = six
		}
	}
	return view
}

func anyPasses(view lifecycle.View) bool {
	for _, m := range view.Members {
		if m.Health == lifecycle.HealthPassing {
			return true
		}
	}
	return false
}

func mergeFamilies(four, six lifecycle.Observation, proving []model.Family) lifecycle.Observation {
	merged := four
	sixIsWorse := six.Health == lifecycle.HealthFailing || four.Health == lifecycle.HealthPassing && six.State != lifecycle.Active
	if slices.Contains(proving, model.IPv6) && (sixIsWorse || !slices.Contains(proving, model.IPv4)) {
		merged = six
	}
	merged.InRotation = four.InRotation || six.InRotation
	merged.Terminating = four.Terminating && six.Terminating
	return merged
}

// FamilyView reads the members of one family. Values from a later version count as unverified.
func FamilyView(r *v1alpha1.Report, ipv6 bool) lifecycle.View {
	view := lifecycle.View{Node: r.Node, Announcing: r.Announcing, NodeLocal: r.NodeLocal, Partial: r.Partial, Members: map[string]lifecycle.Observation{}}
	view.External, view.ByNode, view.FallsBack = r.IsExternal(), len(r.Nodes) > 0, r.FallsBack
	// Conntrack forgets a connection ten seconds after its reset.
	view.Probes = r.HealthCheck.Kind != v1alpha1.HealthCheckNone && r.HealthCheck.Interval.Duration < 10*time.Second
	for _, m := range r.Members {
		if strings.Contains(m.Address, ":") == ipv6 {
			view.Members[string(m.UID)] = lifecycle.Observation{
				State:  lifecycle.State(max(slices.Index(states, m.State), 0)),
				Health: lifecycle.Health(max(slices.Index(results, m.Check), 0)),
				Detail: m.CheckError, InRotation: m.InRotation, Terminating: m.Terminating,
			}
		}
	}
	return view
}

// Role finds what a report's writer does for an address. The report may be nil.
func Role(r *v1alpha1.Report, address netip.Addr) v1alpha1.AddressRole {
	if r != nil {
		for _, role := range r.Addresses {
			if role.Address == address.String() {
				return role
			}
		}
	}
	return v1alpha1.AddressRole{}
}

// Views reads the reports on one Service, in order of node. One whose
// addresses have all been taken over since does not announce in the result.
func Views(service model.UID, reports []v1alpha1.BalancerReport) []lifecycle.View {
	reports = slices.DeleteFunc(slices.Clone(reports), func(r v1alpha1.BalancerReport) bool { return !About(&r, service) })
	newest := map[string]int64{}
	for i := range reports {
		for _, role := range reports[i].Report.Addresses {
			if role.Owner {
				newest[role.Address] = max(newest[role.Address], role.Epoch)
			}
		}
	}
	views := make([]lifecycle.View, len(reports))
	for i := range reports {
		r := &reports[i].Report
		views[i] = View(r)
		views[i].Announcing = r.Announcing && (len(r.Addresses) == 0 || slices.ContainsFunc(r.Addresses, func(role v1alpha1.AddressRole) bool {
			return role.Owner && role.Epoch == newest[role.Address] || role.Advertising && !role.Owner
		}))
	}
	slices.SortFunc(views, func(a, b lifecycle.View) int { return strings.Compare(a.Node, b.Node) })
	return views
}

// About reports whether a report is on this Service, and not on an earlier one of its name.
func About(r *v1alpha1.BalancerReport, service model.UID) bool {
	return r.Labels[v1alpha1.LabelServiceUID] == string(service)
}

// Name is the name of a node's report on a Service, or with no node that of a
// balancer outside the cluster. Service names have no dots.
func Name(service, node string) string {
	if node == "" {
		return service
	}
	const longestName, hashSize = 253, 16
	name := service + "." + node
	if len(name) > longestName {
		sum := sha256.Sum256([]byte(node))
		return fmt.Sprintf("%s.%x", service, sum[:hashSize])
	}
	return name
}
