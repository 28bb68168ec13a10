package elect

import "time"

const (
	// doubtFor is how long a carrier may be missing, and still be expected back with its connections.
	doubtFor = 5 * time.Second
	// isolatedDoubtFor is for a node that has lost several peers and hears none, and so is more likely cut off itself.
	isolatedDoubtFor = time.Minute
)

// doubt is the state machine that keeps connections from being reset while a node that may have them is missing.
type doubt struct {
	missing map[string]bool
	// since is when the last carrier went missing.
	since time.Time
	lasts bool
	// blamesItself is true at first if this node has lost all its peers. When its link
	// returns, packets come before heartbeats do, and must still find every carrier.
	blamesItself bool
}

// step returns how soon to look again, or zero.
func (d *doubt) step(missing map[string]bool, isIsolated bool, now time.Time) time.Duration {
	for node := range missing {
		if !d.missing[node] {
			d.since = now
		}
	}
	d.missing = missing
	left := d.since.Add(doubtFor).Sub(now)
	d.blamesItself = isIsolated && left > 0
	if isIsolated && left <= 0 {
		left = d.since.Add(isolatedDoubtFor).Sub(now)
	}
	d.lasts = left > 0
	return max(left, 0)
}
