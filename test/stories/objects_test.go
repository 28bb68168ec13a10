package stories

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/sim/apiserver"
	"github.com/evenkeel-lb/evenkeel/test/sim/cluster"
)

// objectCommands are what an operator does with kubectl.
func (p *player) objectCommands() map[string]command {
	return map[string]command{
		"apply":      {"SECTION", p.apply},
		"service":    {"NAME POLICY [ANNOTATION...]", p.createService},
		"pods":       {"APP NODE|ANNOTATION...", func(args []string) error { return p.createPods(args, nil) }},
		"pod":        {"APP NODE [ANNOTATION...]", func(args []string) error { return p.createPod(args[0], args[1], args[2:], nil) }},
		"daemonset":  {"APP NODE...", p.createDaemonSet},
		"deployment": {"APP REPLICAS [ANNOTATION...]", p.createDeployment},
		"rollout":    {"APP [ANNOTATION...]", p.rollOut},
		"patch":      {"OBJECT YAML", func(args []string) error { return p.patch(args[0], []byte(args[1])) }},
		"annotate":   {"OBJECT KEY=VALUE|KEY-...", func(args []string) error { return p.setMetadata(args[0], "annotations", args[1:]) }},
		"label":      {"OBJECT KEY=VALUE|KEY-...", func(args []string) error { return p.setMetadata(args[0], "labels", args[1:]) }},
		"delete":     {"OBJECT [GRACE]", p.delete},
		"evict":      {"POD", p.evict},
		"taint":      {"NODE KEY|KEY-", p.taint},
		"cordon":     p.onNodes(func(n *cluster.Node) { n.Cordon(true) }),
		"uncordon":   p.onNodes(func(n *cluster.Node) { n.Cordon(false) }),
		"drain":      p.onNodes(func(n *cluster.Node) { p.requests["node/"+n.Name] = n.Drain() }),
	}
}

// find reads an object that is named as KIND/NAME.
func (p *player) find(reference string) (client.Object, error) {
	kind, name, _ := strings.Cut(reference, "/")
	switch kind {
	case "pod":
		return get[*corev1.Pod](p, metav1.NamespaceDefault, name)
	case "service":
		return get[*corev1.Service](p, metav1.NamespaceDefault, name)
	case "deployment":
		return get[*appsv1.Deployment](p, metav1.NamespaceDefault, name)
	case "ingress":
		return get[*networkingv1.Ingress](p, metav1.NamespaceDefault, name)
	case "networkpolicy":
		return get[*networkingv1.NetworkPolicy](p, metav1.NamespaceDefault, name)
	case "budget":
		return get[*policyv1.PodDisruptionBudget](p, metav1.NamespaceDefault, name)
	case "namespace":
		return get[*corev1.Namespace](p, "", name)
	case "node":
		return get[*corev1.Node](p, "", name)
	case "pool":
		return get[*v1alpha1.AddressPool](p, "", name)
	}
	return nil, fmt.Errorf("%s is of no known kind", reference)
}

func get[T interface {
	client.Object
	comparable
}](p *player, namespace, name string) (T, error) {
	var none T
	object := apiserver.Get[T](p.API, namespace, name)
	if object == none {
		return none, fmt.Errorf("there is no %T %s", none, name)
	}
	return object, nil
}

func (p *player) apply(args []string) error {
	manifest, found := p.story.sections[args[0]]
	if !found {
		return errors.New("the story has no such section")
	}
	return p.Apply(p.state.ExpandEnv(manifest, false))
}

func (p *player) create(object client.Object) error {
	object.SetNamespace(metav1.NamespaceDefault)
	kinds, _, err := scheme.Scheme.ObjectKinds(object)
	if err != nil {
		return err
	}
	object.GetObjectKind().SetGroupVersionKind(kinds[0])
	manifest, err := json.Marshal(object)
	if err != nil {
		return err
	}
	return p.Apply(string(manifest))
}

// pairs reads words of the form KEY=VALUE.
func pairs(words []string) map[string]string {
	all := map[string]string{}
	for _, word := range words {
		key, value, _ := strings.Cut(word, "=")
		all[key] = value
	}
	return all
}

func labelsOf(app string) map[string]string { return map[string]string{"app": app} }

// createService waits until n1 announces the address, so that a story knows which node does.
func (p *player) createService(args []string) error {
	name, policy := args[0], corev1.ServiceExternalTrafficPolicy(args[1])
	if policy != corev1.ServiceExternalTrafficPolicyCluster && policy != corev1.ServiceExternalTrafficPolicyLocal {
		return errors.New("the policy must be Cluster or Local")
	}
	err := p.create(&corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: pairs(args[2:])},
		Spec: corev1.ServiceSpec{
			Type: corev1.ServiceTypeLoadBalancer, ExternalTrafficPolicy: policy, Selector: labelsOf(name),
			Ports: []corev1.ServicePort{{Name: "http", Port: 80, TargetPort: intstr.FromInt32(appPort)}},
		},
	})
	if err != nil {
		return err
	}
	if err := p.await("an owner", func() bool { return p.Owner(name) != nil }); err != nil {
		return err
	}
	return p.moveToFirstNode(name)
}

func (p *player) moveToFirstNode(service string) error {
	first, others := p.Nodes()[0], p.Nodes()[1:]
	if p.Owner(service) == first {
		return nil
	}
	markOthers := func(mark string) error {
		var errs []error
		for _, n := range others {
			errs = append(errs, p.setMetadata("node/"+n.Name, "annotations", []string{mark}))
		}
		return errors.Join(errs...)
	}
	return errors.Join(
		markOthers(v1alpha1.AnnotationDrain+"=true"),
		p.await("the address to move", func() bool { return p.Owner(service) == first }),
		markOthers(v1alpha1.AnnotationDrain+"-"))
}

const appPort = 8080

func podTemplate(app string, annotations []string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: labelsOf(app), Annotations: pairs(annotations)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Ports: []corev1.ContainerPort{{ContainerPort: appPort}}}}},
	}
}

func (p *player) createPod(app, node string, annotations []string, owners []metav1.OwnerReference) error {
	template := podTemplate(app, annotations)
	pod := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Name, pod.OwnerReferences, pod.Spec.NodeName = app+"-"+node, owners, node
	return p.create(pod)
}

func (p *player) createPods(args []string, owners []metav1.OwnerReference) error {
	app := args[0]
	var nodes, annotations []string
	for _, word := range args[1:] {
		if strings.Contains(word, "=") {
			annotations = append(annotations, word)
		} else {
			nodes = append(nodes, word)
		}
	}
	for _, node := range nodes {
		if err := p.createPod(app, node, annotations, owners); err != nil {
			return err
		}
	}
	return p.awaitPods(func() bool {
		return !slices.ContainsFunc(nodes, func(node string) bool { return !cluster.IsReady(p.Pod(app + "-" + node)) })
	})
}

// awaitPods also lets the agents hear that the pods are ready.
func (p *player) awaitPods(areReady func() bool) error {
	err := p.await("the pods to be ready", areReady)
	p.Advance(5 * cluster.Step)
	p.learnNames()
	return err
}

// createDaemonSet makes its pods too, as the cluster has no controller for them.
func (p *player) createDaemonSet(args []string) error {
	if err := p.create(&appsv1.DaemonSet{ObjectMeta: metav1.ObjectMeta{Name: args[0]}}); err != nil {
		return err
	}
	owner := apiserver.Get[*appsv1.DaemonSet](p.API, metav1.NamespaceDefault, args[0])
	return p.createPods(args, []metav1.OwnerReference{*metav1.NewControllerRef(owner, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))})
}

func (p *player) createDeployment(args []string) error {
	app := args[0]
	replicas, err := strconv.ParseInt(args[1], 10, 32)
	if err != nil {
		return err
	}
	err = p.create(&appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec:       appsv1.DeploymentSpec{Replicas: new(int32(replicas)), Template: podTemplate(app, args[2:])},
	})
	if err != nil {
		return err
	}
	return p.awaitPods(func() bool { return p.RolledOut(app) })
}

func (p *player) rollOut(args []string) error {
	if _, err := p.find("deployment/" + args[0]); err != nil {
		return err
	}
	p.Restart(args[0], pairs(args[1:]))
	return nil
}

func (p *player) patch(reference string, text []byte) error {
	object, findErr := p.find(reference)
	patch, yamlErr := yaml.YAMLToJSON(text)
	if err := errors.Join(findErr, yamlErr); err != nil {
		return err
	}
	return p.API.Patch(object, types.MergePatchType, patch)
}

func (p *player) setMetadata(reference, field string, words []string) error {
	changes := map[string]*string{}
	for key, value := range pairs(words) {
		if removed, isRemoval := strings.CutSuffix(key, "-"); isRemoval {
			changes[removed] = nil
		} else {
			changes[key] = &value
		}
	}
	text, err := json.Marshal(changes)
	if err != nil {
		return err
	}
	return p.patch(reference, fmt.Appendf(nil, `{"metadata": {%q: %s}}`, field, text))
}

func (p *player) delete(args []string) error {
	object, err := p.find(args[0])
	if err != nil {
		return err
	}
	var options metav1.DeleteOptions
	if len(args) > 1 {
		grace, err := time.ParseDuration(args[1])
		if err != nil {
			return err
		}
		options.GracePeriodSeconds = new(int64(grace.Seconds()))
	}
	p.requests[args[0]] = p.Delete(object, options)
	return nil
}

func (p *player) evict(args []string) error {
	pod := p.Pod(args[0])
	if pod == nil {
		return errors.New("there is no such pod")
	}
	p.requests["pod/"+pod.Name] = p.Evict(pod)
	return nil
}

func (p *player) taint(args []string) error {
	node, err := get[*corev1.Node](p, "", args[0])
	if err != nil {
		return err
	}
	key, isRemoval := strings.CutSuffix(args[1], "-")
	apiserver.Edit(p.API, node, func(node *corev1.Node) {
		node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == key })
		if !isRemoval {
			node.Spec.Taints = append(node.Spec.Taints, corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule})
		}
	})
	return nil
}
