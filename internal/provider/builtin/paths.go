package builtin

import (
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/core/report"
	"github.com/evenkeel-lb/evenkeel/internal/kube"
)

// pathsCondition quotes one problem, the same whatever the order of the reports: every proxy hears of each change.
func pathsCondition(svc *model.Service, reports []v1alpha1.BalancerReport) metav1.Condition {
	var problems, unheard []string
	isProbed := false
	for i := range reports {
		r := &reports[i].Report
		if !report.About(&reports[i], svc.UID) {
			continue
		}
		if r.Unheard != "" {
			unheard = append(unheard, r.Unheard)
		}
		for _, role := range r.Addresses {
			isProbed = isProbed || r.Announcing && role.ReturnPath
			for _, path := range role.Paths {
				if path.Problem != "" {
					problems = append(problems, path.Problem)
				}
			}
		}
	}
	alsoUnheard := ""
	if len(unheard) > 0 {
		alsoUnheard = slices.Min(unheard)
	}
	switch {
	case len(problems) > 0:
		return kube.False(v1alpha1.ConditionPathsVerified, v1alpha1.ReasonPathBroken,
			strings.TrimSpace(slices.Min(problems)+" Until then, new connections go around it. "+alsoUnheard))
	case len(unheard) > 0:
		return kube.False(v1alpha1.ConditionPathsVerified, v1alpha1.ReasonHeartbeatsBlocked, alsoUnheard)
	case isProbed && svc.Settings.Forwarding.VerifyPaths:
		return kube.True(v1alpha1.ConditionPathsVerified, v1alpha1.ReasonPathsVerified, "No probe between the nodes fails.")
	}
	return metav1.Condition{
		Type: v1alpha1.ConditionPathsVerified, Status: metav1.ConditionUnknown, Reason: v1alpha1.ReasonNotProbed,
		Message: "No announcing agent probes the paths.",
	}
}
