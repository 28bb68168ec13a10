package lifecycle

import (
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestHoldWaitsForEachCauseUntilTheTimeout(t *testing.T) {
	drained := Held{For: 2 * time.Second, SinceArrival: Quiet, Timeout: 30 * time.Second, Terminating: true, Balancer: Released}
	if got := Hold(drained); !got.Release || !got.Drained {
		t.Fatalf("a drained pod: got %+v", got)
	}
	for says, spoil := range map[string]func(*Held){
		"has not confirmed":      func(h *Held) { h.Balancer = Unconfirmed },
		"still sends to the pod": func(h *Held) { h.Balancer, h.Replaceable = LastResort, true },
		"cannot see":             func(h *Held) { h.Blind = true },
		"3 open connections":     func(h *Held) { h.Open = 3 },
		"idle UDP flows":         func(h *Held) { h.RecentUDP = true },
		"may still arrive":       func(h *Held) { h.SinceArrival = Quiet - time.Millisecond },
		"minimum":                func(h *Held) { h.Minimum = time.Minute },
	} {
		h := drained
		spoil(&h)
		if got := Hold(h); got.Release || !strings.Contains(got.Reason, says) {
			t.Errorf("got %+v, want a wait that says %q", got, says)
		}
		h.For = h.Timeout
		if got := Hold(h); !got.Release || got.Drained || !strings.Contains(got.Reason, says) {
			t.Errorf("at the timeout: got %+v, want an undrained release that says %q", got, says)
		}
	}
}

func TestHoldDoesNotWaitForWhatCannotCome(t *testing.T) {
	for name, c := range map[string]struct {
		held             Held
		release, drained bool
	}{
		"the last pod, with no successor": {Held{Terminating: true, Balancer: LastResort, For: Quiet, SinceArrival: Quiet}, true, true},
		"an idle restart":                 {Held{For: ShutdownNotice}, true, true},
		"one that may yet be a shutdown":  {Held{}, false, true},
		"a busy restart":                  {Held{Open: 1}, false, false},
		"a restart that stays busy":       {Held{Open: 1, For: RestartGrace}, true, false},
	} {
		c.held.Timeout = time.Minute
		if got := Hold(c.held); got.Release != c.release || got.Drained != c.drained {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestReleaseOf(t *testing.T) {
	view := func(announcing bool, seen Observation) View {
		return View{Announcing: announcing, Members: map[string]Observation{"pod": seen}}
	}
	dropped, lastResort := Observation{Terminating: true}, Observation{Terminating: true, InRotation: true}
	for name, c := range map[string]struct {
		views []View
		want  Release
	}{
		"no balancer":                        {nil, Released},
		"never a member":                     {[]View{{Announcing: true}}, Released},
		"dropped":                            {[]View{view(true, dropped)}, Released},
		"still picked":                       {[]View{view(true, Observation{InRotation: true})}, Unconfirmed},
		"out for now, but could return":      {[]View{view(true, Observation{State: Failed})}, Unconfirmed},
		"nothing better":                     {[]View{view(true, lastResort)}, LastResort},
		"a standby is behind":                {[]View{view(true, dropped), view(false, Observation{})}, Released},
		"the last announcer still picks it":  {[]View{view(true, dropped), view(false, Observation{InRotation: true})}, Unconfirmed},
		"the worst answer counts, not first": {[]View{view(false, lastResort), view(true, Observation{})}, Unconfirmed},
	} {
		if got := ReleaseOf("pod", c.views); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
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
