package hold

import (
	"maps"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/evenkeel-lb/evenkeel/internal/conntrack"
	"github.com/evenkeel-lb/evenkeel/internal/dataplane"
	"github.com/evenkeel-lb/evenkeel/internal/lifecycle"
)

const (
	remote    = "10.244.2.0:40000"
	onHost    = "10.244.1.1:40000"
	checkFrom = "10.244.2.0:530"
)

// newTraffic serves TCP 80, which kubelet probes, TCP 81 and UDP 53.
func newTraffic() *traffic {
	return &traffic{
		served: map[port]bool{{dataplane.TCP, 80}: true, {dataplane.TCP, 81}: true, {dataplane.UDP, 53}: true},
		probed: map[uint16]bool{80: true},
		host:   map[netip.Addr]bool{netip.MustParseAddrPort(onHost).Addr(): true},
		udp:    conntrack.UDPTimeouts{Plain: 30 * time.Second, Stream: 120 * time.Second},
	}
}

func tcpFlow(client string, port uint16, state conntrack.TCPState) conntrack.Flow {
	server := netip.AddrPortFrom(netip.MustParseAddr("10.244.1.5"), port)
	return conntrack.Flow{
		Protocol: unix.IPPROTO_TCP, Client: netip.MustParseAddrPort(client), Dialed: server, Server: server,
		TCP: state, Answered: state != conntrack.TCPSynSent,
	}
}

func udpFlow(client string, port uint16, idle time.Duration) conntrack.Flow {
	f := tcpFlow(client, port, conntrack.TCPNone)
	f.Protocol, f.Answered, f.Expires = unix.IPPROTO_UDP, false, 30*time.Second-idle
	return f
}

func TestObserveOneNewFlow(t *testing.T) {
	viaService := tcpFlow(onHost, 80, conntrack.TCPTimeWait)
	viaService.Dialed = netip.MustParseAddrPort("10.96.0.7:80")
	for name, c := range map[string]struct {
		flow    conntrack.Flow
		open    int
		arrived bool
	}{
		"translated on another node":       {tcpFlow(remote, 80, conntrack.TCPEstablished), 1, true},
		"in its handshake":                 {tcpFlow(remote, 80, conntrack.TCPSynReceived), 1, true},
		"half closed":                      {tcpFlow(remote, 80, conntrack.TCPCloseWait), 1, true},
		"unanswered":                       {tcpFlow(remote, 80, conntrack.TCPSynSent), 0, true},
		"over between two listings":        {tcpFlow(remote, 80, conntrack.TCPTimeWait), 0, true},
		"reset":                            {tcpFlow(remote, 80, conntrack.TCPClosed), 0, true},
		"our check":                        {tcpFlow(checkFrom, 80, conntrack.TCPEstablished), 0, false},
		"our UDP check":                    {udpFlow(checkFrom, 53, 0), 0, false},
		"a port that is not served":        {tcpFlow(remote, 9090, conntrack.TCPEstablished), 0, false},
		"a protocol that is not served":    {udpFlow(remote, 80, 0), 0, false},
		"kubelet's probe":                  {tcpFlow(onHost, 80, conntrack.TCPTimeWait), 0, false},
		"an open connection from the host": {tcpFlow(onHost, 80, conntrack.TCPEstablished), 1, false},
		"the host, to an unprobed port":    {tcpFlow(onHost, 81, conntrack.TCPTimeWait), 0, true},
		"the host, through the Service":    {viaService, 0, true},
		"a recent datagram":                {udpFlow(remote, 53, time.Second), 1, true},
		"an idle UDP flow":                 {udpFlow(remote, 53, lifecycle.UDPIdle+time.Second), 0, true},
	} {
		traffic := newTraffic()
		traffic.observe(nil)
		if open, arrived := traffic.observe([]conntrack.Flow{c.flow}); open != c.open || arrived != c.arrived {
			t.Errorf("%s: got %d open and arrived %v, want %d and %v", name, open, arrived, c.open, c.arrived)
		}
	}
}

func TestEachFlowArrivesOnce(t *testing.T) {
	first, reused := tcpFlow(remote, 80, conntrack.TCPTimeWait), tcpFlow(remote, 80, conntrack.TCPTimeWait)
	reused.ID++
	traffic := newTraffic()
	for i, step := range []struct {
		flows []conntrack.Flow
		want  bool
	}{
		{[]conntrack.Flow{first}, false}, // It predates the hold.
		{[]conntrack.Flow{first}, false},
		{[]conntrack.Flow{reused}, true},
		{[]conntrack.Flow{reused}, false},
		{nil, false},
	} {
		if _, arrived := traffic.observe(step.flows); arrived != step.want {
			t.Errorf("listing %d: arrived is %v", i, arrived)
		}
	}
}

func TestBlind(t *testing.T) {
	view := func(node string, probes bool, health lifecycle.Health) lifecycle.View {
		return lifecycle.View{Node: node, Probes: probes, Members: map[string]lifecycle.Observation{"pod": {Health: health}}}
	}
	reached := view("other", true, lifecycle.HealthPassing)
	translated := tcpFlow(remote, 80, conntrack.TCPEstablished)
	translated.Dialed = netip.MustParseAddrPort("192.0.2.1:80")
	for name, c := range map[string]struct {
		view  lifecycle.View
		flows []conntrack.Flow
		want  bool
	}{
		"only what this node translates": {reached, []conntrack.Flow{translated}, true},
		"checks pass and leave no trace": {reached, nil, true},
		"only kubelet is seen":           {reached, []conntrack.Flow{tcpFlow(onHost, 80, conntrack.TCPTimeWait)}, true},
		"a check is seen":                {reached, []conntrack.Flow{tcpFlow(checkFrom, 80, conntrack.TCPClosed)}, false},
		"checks do not get through":      {view("other", true, lifecycle.HealthFailing), nil, false},
		"checks are too rare to tell":    {view("other", false, lifecycle.HealthPassing), nil, false},
		"only this node checks":          {view("here", true, lifecycle.HealthPassing), nil, false},
	} {
		traffic := newTraffic()
		traffic.observe(c.flows)
		// What was once seen stays proof after its entry has expired.
		traffic.observe(nil)
		if got := traffic.blind("pod", "here", []lifecycle.View{c.view}); got != c.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestPortsAreResolvedInEveryContainer(t *testing.T) {
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{
			Ports:          []corev1.ContainerPort{{Name: "http", ContainerPort: 8080, Protocol: corev1.ProtocolTCP}},
			ReadinessProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromString("http")}}},
			LivenessProbe:  &corev1.Probe{ProbeHandler: corev1.ProbeHandler{GRPC: &corev1.GRPCAction{Port: 9000}}},
		}},
		InitContainers: []corev1.Container{{
			Ports:        []corev1.ContainerPort{{Name: "dns", ContainerPort: 5353, Protocol: corev1.ProtocolUDP}},
			StartupProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(9001)}}},
		}},
	}}
	svc := &corev1.Service{Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{
		{Protocol: corev1.ProtocolTCP, TargetPort: intstr.FromString("http")},
		{Protocol: corev1.ProtocolTCP, TargetPort: intstr.FromInt32(8443)},
		{Protocol: corev1.ProtocolUDP, TargetPort: intstr.FromString("dns")},
		{Protocol: corev1.ProtocolTCP, TargetPort: intstr.FromString("dns")},
	}}}
	served := map[port]bool{{dataplane.TCP, 8080}: true, {dataplane.TCP, 8443}: true, {dataplane.UDP, 5353}: true}
	if got := servedPorts(pod, []*corev1.Service{svc}); !maps.Equal(got, served) {
		t.Errorf("served: got %v, want %v", got, served)
	}
	if got, want := probedPorts(pod), (map[uint16]bool{8080: true, 9000: true, 9001: true}); !maps.Equal(got, want) {
		t.Errorf("probed: got %v, want %v", got, want)
	}
}

func TestAUDPFlowIsRecentUntilEveryNodeHasForgottenIt(t *testing.T) {
	traffic, start := newTraffic(), time.Now()
	for _, step := range []struct {
		at   time.Duration
		flow conntrack.Flow
		want bool
	}{
		{0, tcpFlow(remote, 80, conntrack.TCPEstablished), false},
		{time.Second, udpFlow(remote, 53, lifecycle.UDPIdle), true},
		{2 * time.Second, udpFlow(remote, 53, lifecycle.UDPIdle+time.Second), true},
		{time.Second + lifecycle.UDPExpiry, udpFlow(remote, 53, lifecycle.UDPIdle+lifecycle.UDPExpiry), false},
	} {
		traffic.observe([]conntrack.Flow{step.flow})
		if got := traffic.recentUDP(start.Add(step.at)); got != step.want {
			t.Errorf("at %v: got %t", step.at, got)
		}
	}
}
