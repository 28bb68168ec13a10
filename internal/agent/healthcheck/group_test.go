package healthcheck

import (
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
)

func TestGroupKeepsHealthByMember(t *testing.T) {
	check := Check{Target: memberAddress, Interval: time.Hour, Timeout: time.Minute}
	old, heir := Key{"old", check}, Key{"heir", check}
	changed := make(chan struct{}, 8)
	group := NewScheduler(new(fakeNetwork), nil, nil).NewGroup(t.Context(), func() { changed <- struct{}{} })

	group.Set(map[Key]Status{old: {}})
	select {
	case <-changed:
	case <-time.After(2 * time.Minute):
		t.Fatal("the first result was never announced")
	}
	if got := group.Set(map[Key]Status{old: {Health: lifecycle.HealthFailing}, heir: {}})[old]; got.Health != lifecycle.HealthPassing {
		t.Errorf("adding a member disturbed another: %+v", got)
	}
	if got := group.Set(map[Key]Status{heir: {}}); len(got) != 1 || len(group.running) != 1 {
		t.Errorf("a removed member is still checked: %v", got)
	}
}
