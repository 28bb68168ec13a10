package cluster

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/evenkeel-lb/evenkeel/internal/datapath/fake"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
	"github.com/evenkeel-lb/evenkeel/test/sim/network"
)

const (
	// nodeGrace is how long kubelet may be silent before its node is marked, and orphanGrace
	// how long the pods of a deleted Node stay.
	nodeGrace, orphanGrace = 40 * time.Second, time.Minute
	nodeController         = "system:serviceaccount:kube-system:node-controller"
)

// Node is a machine, with its kubelet and evenkeel's daemons.
type Node struct {
	Name        string
	IP          netip.Addr
	Agent, Hold *Daemon
	Host        *network.Host
	// Kernel is a new one after each boot.
	Kernel *fake.Kernel

	cluster *Cluster
	// registered is its Node, as it was created.
	registered *corev1.Node
	// powered ends when the machine goes off.
	powered  context.Context
	powerOff context.CancelFunc
	hookPort *hookPort
	// partitioned and cutOffFromAPI are two reasons not to reach the API server.
	partitioned, cutOffFromAPI bool
	kernelFails                bool
	firewall                   Firewall
	// silentSince is zero while kubelet reaches the API server, and deletedAt while the Node exists.
	silentSince, deletedAt time.Time
	// unsettled is true while the Node's condition may have to change.
	unsettled bool
}

// AddNode boots a new machine, which joins the cluster.
func (c *Cluster) AddNode() *Node {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := len(c.nodes)
	n := &Node{Name: fmt.Sprint("n", i+1), IP: netip.AddrFrom4([4]byte{10, 0, byte(1 + i/250), byte(1 + i%250)}), cluster: c}
	n.Host = c.Network.AddNode(n.Name, netip.PrefixFrom(n.IP, 16))
	n.Agent = c.newDaemon("agent-"+n.Name, n, n.newAgentPod)
	n.Hold = c.newDaemon("hold-"+n.Name, n, n.newHoldPod)
	c.nodes, c.nodeNamed[n.Name] = append(c.nodes, n), n
	// Its name is new, and no webhook is called.
	n.registered, _ = apiserver.Create(c.ctx, c.API, "system:node:"+n.Name, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name:   n.Name,
			Labels: map[string]string{corev1.LabelHostname: n.Name, corev1.LabelOSStable: "linux"},
		},
		Status: corev1.NodeStatus{
			Addresses:  []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: n.IP.String()}},
			Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	})
	n.Agent.down.begin()
	n.Hold.down.begin()
	n.bootLocked()
	return n
}

// Nodes lists every machine, with power or without.
func (c *Cluster) Nodes() []*Node { return c.nodes }

// Node is nil if there is no such machine.
func (c *Cluster) Node(name string) *Node { return c.nodeNamed[name] }

func (n *Node) isOn() bool     { return n.powered.Err() == nil }
func (n *Node) isCutOff() bool { return n.partitioned || n.cutOffFromAPI }

// isInTouch reports whether kubelet reaches the API server.
func (n *Node) isInTouch() bool { return n.isOn() && !n.isCutOff() }

func (n *Node) act(what string, action func()) {
	n.cluster.Logf("%s: %s", n.Name, what)
	n.cluster.update(func() {
		action()
		n.noteContactLocked()
	})
}

// PowerOff stops the machine with no warning. Its pods and their connections die.
func (n *Node) PowerOff() {
	n.act("power off", func() {
		n.Host.SetReachable(false)
		n.powerOff()
		n.Agent.stopLocked()
		n.Hold.stopLocked()
		for _, s := range n.cluster.sandboxes {
			if s.node == n {
				s.removeLocked()
			}
		}
	})
}

// PowerOn boots the machine with an empty kernel. Its pods start again, with new addresses.
func (n *Node) PowerOn() {
	n.act("power on", func() {
		if !n.isOn() {
			n.bootLocked()
		}
	})
}

func (n *Node) bootLocked() {
	n.powered, n.powerOff = context.WithCancel(n.cluster.ctx)
	n.Kernel, n.hookPort = n.cluster.kernels.AddNode(n.IP), &hookPort{}
	n.Kernel.SetFirewall(n.firewall.Tunnel)
	n.Host.SetReachable(true)
	n.Agent.startLocked()
	n.Hold.startLocked()
}

// CutOffFromAPI cuts, or restores, the whole node's way to the API server. Other nodes and clients still reach it.
func (n *Node) CutOffFromAPI(cutOff bool) {
	n.act(fmt.Sprint("cut off from the API server is ", cutOff), func() { n.cutOffFromAPI = cutOff })
}

// FailKernelWrites makes all the daemons' writes to the node's kernel fail, or work again.
func (n *Node) FailKernelWrites(fail bool) {
	n.act(fmt.Sprint("that writes to its kernel fail is ", fail), func() {
		n.kernelFails = fail
		n.Kernel.FailWrites(nil)
		if fail {
			n.Kernel.FailWrites(func(string) error { return syscall.ENOMEM })
		}
	})
}

// Partition cuts these nodes off from the others, from clients and from the API server, until Heal.
func (c *Cluster) Partition(nodes ...*Node) {
	var hosts []*network.Host
	for _, n := range nodes {
		hosts = append(hosts, n.Host)
		n.act("partitioned", func() { n.partitioned, c.partitioned = true, true })
	}
	c.Network.Partition(hosts...)
}

// CutLink keeps two nodes from reaching each other, until Heal.
func (c *Cluster) CutLink(a, b *Node) {
	a.act("cannot reach "+b.Name, func() { c.partitioned = true })
	c.Network.Cut(a.Host, b.Host)
}

// Heal ends every partition and every cut link.
func (c *Cluster) Heal() {
	c.Logf("the network heals")
	c.Network.Heal()
	c.update(func() {
		if c.partitioned {
			c.partitioned, c.healedAt = false, time.Now()
		}
		for _, n := range c.nodes {
			n.partitioned = false
			n.noteContactLocked()
		}
	})
}

func (n *Node) noteContactLocked() {
	n.Agent.applyFaultsLocked()
	n.Hold.applyFaultsLocked()
	switch {
	case n.isInTouch():
		n.silentSince = time.Time{}
	case n.silentSince.IsZero():
		n.silentSince, n.unsettled = time.Now(), true
		n.cluster.syncAfter(nodeGrace)
	}
}

func (c *Cluster) syncAfter(delay time.Duration) { time.AfterFunc(delay, c.wakeModels) }

// syncNodesLocked models the node lifecycle controller and the collector of pods. It evicts
// nothing from a node that is not ready, which the real one does after five minutes.
func (c *Cluster) syncNodesLocked() {
	for _, n := range c.nodes {
		switch {
		case !n.unsettled:
		case n.silentSince.IsZero():
			n.setReadyLocked(corev1.ConditionTrue)
			n.unsettled = false
		case time.Since(n.silentSince) >= nodeGrace:
			n.setReadyLocked(corev1.ConditionUnknown)
		}
	}
	for _, pod := range apiserver.List[*corev1.Pod](c.API, "") {
		n := c.nodeNamed[pod.Spec.NodeName]
		switch {
		case n == nil:
		case apiserver.Get[*corev1.Node](c.API, "", n.Name) == nil && n.deletedAt.IsZero():
			n.deletedAt = time.Now()
			c.syncAfter(orphanGrace)
		case !n.deletedAt.IsZero() && time.Since(n.deletedAt) >= orphanGrace:
			c.forceDelete(nodeController, pod)
		case !n.silentSince.IsZero() && time.Since(n.silentSince) >= nodeGrace:
			apiserver.Edit(c.API, pod, func(pod *corev1.Pod) { setCondition(pod, corev1.PodReady, false, "") })
		}
	}
}

func (n *Node) setReadyLocked(status corev1.ConditionStatus) {
	apiserver.Edit(n.cluster.API, n.registered, func(node *corev1.Node) {
		for i, c := range node.Status.Conditions {
			if c.Type == corev1.NodeReady && c.Status != status {
				n.cluster.Logf("%s: Ready is %s", n.Name, status)
				node.Status.Conditions[i] = corev1.NodeCondition{Type: c.Type, Status: status, LastTransitionTime: apiserver.Now()}
			}
		}
		taints := slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeUnreachable })
		if status != corev1.ConditionTrue {
			taints = append(taints, corev1.Taint{Key: corev1.TaintNodeUnreachable, Effect: corev1.TaintEffectNoSchedule})
		}
		node.Spec.Taints = taints
	})
}

// forceDelete is repeated by the next pass if it fails.
func (c *Cluster) forceDelete(user string, pod *corev1.Pod) {
	if grace := pod.DeletionGracePeriodSeconds; grace == nil || *grace > 0 {
		c.request(func(ctx context.Context) error {
			return c.API.Delete(ctx, user, pod, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))})
		})
	}
}
