package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/controller"
	"github.com/evenkeel-lb/evenkeel/internal/controller/webhook"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/provider"
	"github.com/evenkeel-lb/evenkeel/internal/provider/builtin"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
)

const statusPort, webhookPort = 19735, 9443

// Controllers are the replicas, controller-1 and so on.
func (c *Cluster) Controllers() []*Daemon { return c.controllers }

func (c *Cluster) addController(number int) {
	name, pods := fmt.Sprint("controller-", number), 0
	d := c.newDaemon(name, nil, func(ctx context.Context) *daemonPod {
		pods++
		ip := netip.AddrFrom4([4]byte{10, 0, byte(100 + number), byte(pods)})
		return c.newControllerPod(ctx, fmt.Sprintf("evenkeel-%s-%d", name, pods), ip)
	})
	c.update(func() {
		c.controllers = append(c.controllers, d)
		d.startLocked()
	})
}

// newControllerPod gives a replica a machine of its own, so no fault of a node reaches it.
func (c *Cluster) newControllerPod(ctx context.Context, name string, ip netip.Addr) *daemonPod {
	host := c.Network.AddHost(name, netip.PrefixFrom(ip, 16))
	// The webhooks leave evenkeel's own pods alone, so neither the creation nor the deletion waits.
	pod, err := apiserver.Create(c.ctx, c.API, replicaSetController, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: Namespace, Name: name, Labels: v1alpha1.ComponentLabels("controller")},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "controller"}}},
	})
	if err != nil {
		return &daemonPod{host: host, run: func(*process) error { return err }}
	}
	context.AfterFunc(ctx, func() { _ = c.API.Delete(c.ctx, replicaSetController, pod, metav1.DeleteOptions{}) })
	setReady := func(ready bool) {
		apiserver.Edit(c.API, pod, func(pod *corev1.Pod) {
			pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, ip.String()
			setCondition(pod, corev1.PodReady, ready, "")
		})
	}
	run := func(p *process) error {
		c.running.Go(func() {
			if c.probeUntilReady(p, host, netip.AddrPortFrom(ip, statusPort)) {
				setReady(true)
				<-p.alive.Done()
				setReady(false)
			}
		})
		options := c.values.controllerOptions(name)
		return controller.Run(p.ctx, p.config, options, controller.Host{Network: p.sockets, Metrics: p.metrics}, p.log)
	}
	return &daemonPod{host: host, run: run}
}

func (v values) controllerOptions(pod string) controller.Options {
	protection := v.Protection
	options := controller.Options{
		StatusAddress: fmt.Sprint(":", statusPort),
		DefaultClass:  controller.DefaultClass(fmt.Sprint(v.DefaultClass)),
		ExtraClasses:  v.ExtraClasses,
		Providers: []provider.Kind{builtin.Kind(builtin.Options{
			Announcers: v.Agent.Announcers, Stateless: v.Agent.Stateless, Probe: protection.ProbeAddresses, Sharing: v.SharingNamespaces,
		})},
		Image:           "localhost/evenkeel:sim",
		IngressBackends: protection.IngressBackends,
		Webhook: webhook.Options{
			Address: fmt.Sprint(":", webhookPort), Pod: pod, Service: "evenkeel-webhook", Namespace: Namespace,
			Configuration: "evenkeel", CertificateLifetime: 720 * time.Hour,
		},
	}
	options.Policy = v.policy()
	options.Hooking.Wrap, options.Hooking.Likely = protection.WrapHooks != false, protection.HookLikelyPods
	options.Nodes.Hold, options.Nodes.Timeout = protection.HoldNodes, seconds(protection.NodeDrainTimeoutSeconds)
	return options
}

func (v values) policy() model.Policy {
	protection := v.Protection
	return model.Policy{Gate: protection.Gate, Hold: protection.Hold, MaxDrainTimeout: seconds(protection.MaxDrainTimeoutSeconds)}
}

func seconds[T int | int64](n T) time.Duration { return time.Duration(n) * time.Second }

// dialService is how the API server reaches a webhook.
func (c *Cluster) dialService(ctx context.Context, name types.NamespacedName) (net.Conn, error) {
	svc := apiserver.Get[*corev1.Service](c.API, name.Namespace, name.Name)
	pods := slices.DeleteFunc(apiserver.List[*corev1.Pod](c.API, name.Namespace), func(pod *corev1.Pod) bool {
		return svc == nil || !selects(svc, pod) || !IsReady(pod)
	})
	if len(pods) == 0 {
		return nil, errors.New("no endpoints available for service " + name.Name)
	}
	pod := pods[c.seed.For("webhook", time.Now().String()).Below(len(pods))]
	return c.apiHost.DialContext(ctx, "tcp", net.JoinHostPort(pod.Status.PodIP, fmt.Sprint(webhookPort)))
}
