package hold

import (
	"context"
	"slices"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/hold/machine"
)

// podState is what the API says of a pod that drains. After an error, what was known before stands.
type podState struct {
	// Observation has the terms and the balancers' answers, but no connections.
	machine.Observation
	pod *localPod
	// isWanted is false if nothing asks for the pod to be held.
	isWanted bool
	// services select the pod, and hold it.
	services []*model.Service
	// succeeded are those of them whose UDP flows may move, and have a pod to move to.
	succeeded []*model.Service
	ports     ports
	views     []lifecycle.View
	// isRead is true once the API has answered.
	isRead bool
}

// initialState is what is assumed until the API has answered.
func initialState(policy model.Policy, pod *localPod, cause machine.Cause) podState {
	protection, _ := policy.ForLeftBehind(pod.Pod)
	return podState{
		Observation: machine.Observation{Terms: termsOf(pod, cause, protection.Drain)},
		pod:         pod,
		ports:       portsOf(pod, nil),
		isWanted:    !cause.InHook() || pod.WasServed(),
	}
}

// assess decides whether and how a pod is held. The Services are those of its namespace that are served or ask for the hold.
func (s *podState) assess(policy model.Policy, pod *localPod, cause machine.Cause, all []*model.Service) {
	holds := func(svc *model.Service) bool {
		// Only our own balancers hear of a Drain. They follow it even if the Service has switched the hold off.
		if !cause.InHook() {
			return svc.IsServed()
		}
		protection, _ := policy.Protection(svc, 0)
		return protection.Hold
	}
	holding, own := filter(all, holds), selecting(pod, all)
	s.pod, s.services, s.isRead = pod, filter(own, holds), true

	// The controller reports bad annotations.
	protection, _ := policy.ForPod(pod.Pod, own)
	// A Service that has just switched away from the pod may still have connections to it.
	s.ports = portsOf(pod, holding)
	isLeftBehind := len(own) == 0 && len(holding) > 0 && pod.WasServed()
	if isLeftBehind {
		protection, _ = policy.ForLeftBehind(pod.Pod)
		// Their balancers may still pick it.
		s.services = filter(holding, func(svc *model.Service) bool { return svc.NearlySelects(pod.Pod) })
		for _, svc := range s.services {
			former, _ := policy.Protection(svc, 0)
			protection.Drain.Minimum = max(protection.Drain.Minimum, former.Drain.Minimum)
		}
		// Its Service may have changed ports with the switch.
		s.ports.served = nil
	}
	s.isWanted = protection.Hold || !cause.InHook()
	s.Terms = termsOf(pod, cause, protection.Drain)
}

func selecting(pod *localPod, services []*model.Service) []*model.Service {
	return filter(services, func(svc *model.Service) bool { return svc.Selects(pod.Pod) })
}

// filter returns the wanted items in a new slice.
func filter[T any](all []T, isWanted func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(all), func(one T) bool { return !isWanted(one) })
}

func termsOf(pod *localPod, cause machine.Cause, drain model.DrainTerms) machine.Terms {
	terms := machine.Terms{
		Cause: cause, Timeout: drain.Timeout, Minimum: drain.Minimum, Goodbye: !drain.NoGoodbye, Graceful: drain.Graceful,
	}
	// A Drain is answered before the grace period begins.
	if !cause.InHook() {
		return terms
	}
	terms.Timeout = min(terms.Timeout, budget(pod))
	if pod.IsProvisional() {
		terms.OwnGraceTimeout = pod.StopGrace / 2
	}
	return terms
}

// budget is how much of the pod's grace period the hold may use.
func budget(pod *localPod) time.Duration {
	holdsPart := pod.GraceAdded
	if pod.IsProvisional() {
		holdsPart = max(pod.Grace-model.ProvisionalReserve, pod.Grace/2)
	}
	return lifecycle.HoldBudget(pod.Grace, holdsPart, pod.StopGrace)
}

// refresh reads whatever can still change.
func (s *podState) refresh(ctx context.Context, a *api, policy model.Policy) error {
	// Kubelet's call can overtake the watch, and the news of a shutdown. A deletion is final.
	causeMayChange := s.Cause.InHook() && s.Cause != machine.Deleted
	if !s.isRead || causeMayChange {
		if err := s.readPod(ctx, a, policy); err != nil || !s.isWanted {
			return err
		}
	}
	return s.readBalancers(ctx, a)
}

func (s *podState) readPod(ctx context.Context, a *api, policy model.Policy) error {
	pod, err := a.pod(ctx, s.pod)
	if err != nil {
		return err
	}
	if pod == nil {
		s.isWanted = false
		return nil
	}
	services, err := a.services(ctx, pod.Namespace)
	if err != nil {
		return err
	}
	cause := s.Cause
	switch {
	case !cause.InHook():
		// The Drain has said why.
	case pod.Deleting:
		cause = machine.Deleted
	case s.isRead && cause != machine.Restarted:
		// Keep the cause. A shutdown or an eviction is never called off, but whyStopped says Restarted if its read fails.
	default:
		cause = a.whyStopped(ctx, pod.Node)
	}
	s.assess(policy, pod, cause, services)
	return nil
}

// readPorts finds the ports of every Service that selects the pod and is served or held.
// It is for a pod whose connections are only counted.
func (s *podState) readPorts(ctx context.Context, a *api) error {
	services, err := a.services(ctx, s.pod.Namespace)
	if err != nil {
		return err
	}
	s.services = selecting(s.pod, services)
	s.ports = portsOf(s.pod, s.services)
	return nil
}

func (s *podState) readBalancers(ctx context.Context, a *api) error {
	worst := lifecycle.Dropped
	var replaceable, alone bool
	var allViews []lifecycle.View
	var succeeded []*model.Service
	for _, svc := range s.services {
		views, err := a.views(ctx, svc)
		if err != nil {
			return err
		}
		confirmation := lifecycle.ConfirmationOf(string(s.pod.UID), views)
		if confirmation == lifecycle.LastResort || !svc.IsServed() {
			hasOtherPod, err := a.hasStayingPod(ctx, svc, views)
			if err != nil {
				return err
			}
			replaceable = replaceable || hasOtherPod && svc.IsServed()
			alone = alone || !hasOtherPod
		}
		if svc.Settings.Forwarding.MoveUDP && lifecycle.HasSuccessor(string(s.pod.UID), views) {
			succeeded = append(succeeded, svc)
		}
		worst = min(worst, confirmation)
		allViews = append(allViews, views...)
	}
	s.Balancer, s.Replaceable, s.Alone, s.views = worst, replaceable, alone, allViews
	s.succeeded, s.HasSuccessor = succeeded, len(succeeded) > 0
	return nil
}
