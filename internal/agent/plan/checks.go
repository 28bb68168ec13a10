package plan

import (
	"net/netip"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/agent/healthcheck"
	"github.com/evenkeel-lb/evenkeel/internal/core/lifecycle"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
)

// Checks are one Service's. On the way to the probes each has the status to
// start from, and on the way back what has been found.
type Checks = map[healthcheck.Key]healthcheck.Status

func allProbed(found Checks) bool {
	for key, status := range found {
		if !status.Probed && !key.IsPath() {
			return false
		}
	}
	return true
}

func (s *serviceOnAddress) isChecked() bool { return s.check.Kind != v1alpha1.HealthCheckNone }

// checkFor is the check that speaks for one port of an endpoint. One HTTP check speaks for all.
// hasPort is false if the endpoint lacks the port that the check needs.
func (s *serviceOnAddress) checkFor(e *model.Endpoint, port model.Port) (key healthcheck.Key, hasPort bool) {
	check := healthcheck.Check{Interval: s.check.Interval.Duration, Timeout: s.check.Timeout.Duration}
	check.Target, hasPort = e.Target(s.checkedPort(port))
	//exhaustive:enforce
	switch s.check.Kind {
	case v1alpha1.HealthCheckHTTP:
		check.Method, check.Path = healthcheck.HTTP, s.check.Path
		if s.check.Port != 0 {
			check.Target, hasPort = netip.AddrPortFrom(e.IP, uint16(s.check.Port)), true
		}
	case v1alpha1.HealthCheckConnect, v1alpha1.HealthCheckNone:
		check.Method = connectMethod(port.Protocol)
	}
	return healthcheck.Key{Member: string(e.UID), Check: check}, hasPort
}

// checkedPort is the Service's port whose target is probed on behalf of the given one.
func (s *serviceOnAddress) checkedPort(port model.Port) model.Port {
	if s.check.Kind == v1alpha1.HealthCheckHTTP {
		return s.firstTCPPort()
	}
	return port
}

func connectMethod(protocol model.Protocol) healthcheck.Method {
	switch protocol {
	case model.UDP:
		return healthcheck.UDP
	case model.SCTP:
		return healthcheck.Host
	}
	return healthcheck.TCP
}

// firstTCPPort is the zero port, which no endpoint has, if none is served.
func (s *serviceOnAddress) firstTCPPort() model.Port {
	if s.httpPort == nil {
		served := model.Routing{Ports: s.service.ServedPorts()}
		port, _ := served.FirstTCPPort()
		s.httpPort = &port
	}
	return *s.httpPort
}

// addChecks adds what must be probed. Each check starts from its member's last known
// health, so that neither a restart nor a new setting takes anything out.
func (s *serviceOnAddress) addChecks(checks Checks) {
	if !s.isChecked() {
		return
	}
	for _, e := range s.endpoints {
		// A pod that has stopped serving for good has nothing left to prove.
		if e.Terminating && !e.Serving && !e.Ready {
			continue
		}
		last := s.last.Members[string(e.UID)]
		for _, port := range s.service.ServedPorts() {
			if key, hasPort := s.checkFor(e, port); hasPort {
				checks[key] = healthcheck.Status{Health: last.Health, Error: last.Detail}
			}
		}
	}
}

func (s *serviceOnAddress) hasServed(e *model.Endpoint) bool {
	state := s.last.Members[string(e.UID)].State
	return state == lifecycle.Active || state == lifecycle.Draining
}

// portStatus is what is known of one port of an endpoint, by its check or otherwise.
func (s *serviceOnAddress) portStatus(found Checks, e *model.Endpoint, port model.Port) healthcheck.Status {
	switch {
	case s.joining && e.Node == s.node:
		return healthcheck.Status{Health: lifecycle.HealthUnknown}
	case s.awaitsPath[e.Node] && !s.dead[e.Node] && !s.hasServed(e):
		return healthcheck.Status{Health: lifecycle.HealthUnknown}
	case !s.isChecked():
		return healthcheck.Status{Health: lifecycle.HealthPassing}
	case s.dead[e.Node]:
		return healthcheck.Status{Health: lifecycle.HealthFailing, Error: "its node does not answer", Proven: true}
	}
	key, hasPort := s.checkFor(e, port)
	if !hasPort {
		return healthcheck.Status{Health: lifecycle.HealthFailing, Error: "the pod has no port named " + s.checkedPort(port).Target()}
	}
	return found[key]
}
