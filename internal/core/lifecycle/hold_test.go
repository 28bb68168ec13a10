package lifecycle

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestReleaseOf(t *testing.T) {
	view := func(announcing bool, seen Observation) View {
		return View{Announcing: announcing, Members: map[string]Observation{"pod": seen}}
	}
	dropped, lastResort := Observation{Terminating: true}, Observation{Terminating: true, InRotation: true}
	for name, c := range map[string]struct {
		views []View
		want  Confirmation
	}{
		"no balancer":                        {nil, Dropped},
		"never a member":                     {[]View{{Announcing: true}}, Dropped},
		"dropped":                            {[]View{view(true, dropped)}, Dropped},
		"still picked":                       {[]View{view(true, Observation{InRotation: true})}, Unconfirmed},
		"out for now, but could return":      {[]View{view(true, Observation{State: Failed})}, Unconfirmed},
		"nothing better":                     {[]View{view(true, lastResort)}, LastResort},
		"a standby is behind":                {[]View{view(true, dropped), view(false, Observation{})}, Dropped},
		"a standby may have taken over":      {[]View{view(false, dropped), view(false, Observation{})}, Unconfirmed},
		"the last announcer still picks it":  {[]View{view(true, dropped), view(false, Observation{InRotation: true})}, Unconfirmed},
		"the worst answer counts, not first": {[]View{view(false, lastResort), view(true, Observation{})}, Unconfirmed},
	} {
		if got := ConfirmationOf("pod", c.views); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func TestHasSuccessor(t *testing.T) {
	view := func(pod, other Observation) View {
		return View{Members: map[string]Observation{"pod": pod, "other": other}}
	}
	active, dropped := Observation{State: Active, InRotation: true}, Observation{State: Draining, Terminating: true}
	lastResort := Observation{State: Draining, Terminating: true, InRotation: true}
	cloud := view(dropped, active)
	cloud.External = true
	for name, c := range map[string]struct {
		views []View
		want  bool
	}{
		"another pod is active":          {[]View{view(dropped, active)}, true},
		"one agent's report is stale":    {[]View{view(active, active), view(dropped, active)}, true},
		"no agent has heard":             {[]View{view(active, active)}, false},
		"the other pod is draining too":  {[]View{view(dropped, dropped)}, false},
		"an agent falls back on the pod": {[]View{view(lastResort, active)}, false},
		"the same, beside a stale one":   {[]View{view(active, active), view(lastResort, active)}, false},
		"a cloud's balancer keeps flows": {[]View{cloud}, false},
	} {
		if got := HasSuccessor("pod", c.views); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestHoldBudget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		seconds := func(name string) time.Duration {
			return time.Duration(rapid.IntRange(0, 120).Draw(t, name)) * time.Second
		}
		own, added, deletion := seconds("own"), seconds("added"), seconds("deletion")
		if got := HoldBudget(own+added, added, own+added); got != added {
			t.Fatalf("an ordinary deletion gives the hold %v of the %v that were added", got, added)
		}
		switch got := HoldBudget(own+added, added, deletion); {
		case got < min(added, deletion/2):
			t.Fatalf("the hold gets %v, which is less than its share", got)
		case deletion-got < min(own, deletion/2):
			t.Fatalf("the application keeps %v, which is less than its share", deletion-got)
		}
	})
}
