package healthcheck

import (
	"context"
	"errors"
	"unique"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// The way to a member is checked on the same schedule as members are.

// PathCheck is what a Check does in place of its Method. It is a handle so that members' checks stay small.
type PathCheck = unique.Handle[pathCheck]

type pathCheck struct {
	probe datapath.Probe
	// isReply tests the node's direct replies, and not the way to it.
	isReply bool
}

// ThroughTunnel passes when the probe gets as far as it asks to.
func ThroughTunnel(probe datapath.Probe) PathCheck { return unique.Make(pathCheck{probe: probe}) }

// DirectReply passes when the network carries what the probe's node sends from its address.
func DirectReply(probe datapath.Probe) PathCheck {
	return unique.Make(pathCheck{probe: probe, isReply: true})
}

// IsPath reports whether the check is of a path, and not of a member.
func (c Check) IsPath() bool { return c.Way != PathCheck{} }

// pathErrors are indexed by the depth that a probe has failed at.
var pathErrors = [...]error{
	datapath.Nowhere:     errors.New("nothing came back"),
	datapath.OutOfTunnel: errors.New("it was dropped before routing"),
	datapath.PastFilters: errors.New("it was dropped before the pod"),
}

// DepthOf says how far the probes of a ThroughTunnel check get, if it fails.
func DepthOf(failing Status) datapath.Depth {
	for depth, err := range pathErrors {
		if err.Error() == failing.Error {
			return datapath.Depth(depth)
		}
	}
	return datapath.Nowhere
}

func (p pathCheck) run(ctx context.Context, prober datapath.Prober) error {
	if p.isReply && !prober.ProbeReply(ctx, p.probe.Node, p.probe.Address) {
		return pathErrors[datapath.Nowhere]
	}
	if p.isReply {
		return nil
	}
	if depth := prober.Probe(ctx, p.probe); depth < p.probe.Goal() {
		return pathErrors[depth]
	}
	return nil
}
