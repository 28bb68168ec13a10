package harness

import (
	"cmp"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/app/wire"
)

const (
	appImage = "localhost/app:1"
	appLabel = "app"
)

// The Service's ports.
const (
	PortHTTP   = 80
	PortSecond = 81
	PortUDP    = 53
)

// Spec describes the test app: an ordinary Deployment and a LoadBalancer
// Service, with no sleep and by default no annotation.
type Spec struct {
	Namespace string
	// Name is that of both objects. Empty means "web".
	Name     string
	Replicas int32
	// TargetPort is the pods' first port. Zero means 8080.
	TargetPort int32
	// Annotations are the Service's.
	Annotations map[string]string
	// EditService and EditDeployment may be nil.
	EditService    func(*corev1.Service)
	EditDeployment func(*appsv1.Deployment)
}

// KeptByAnnouncer returns the annotation that has the announcing node keep a Cluster Service's connections.
func KeptByAnnouncer() map[string]string {
	return map[string]string{v1alpha1.AnnotationStateless: "false"}
}

// ProtectionOff returns the annotations that turn off both the gate and the hold.
func ProtectionOff() map[string]string {
	return map[string]string{v1alpha1.AnnotationGate: "false", v1alpha1.AnnotationHold: "false"}
}

// Local is an EditService that sets externalTrafficPolicy.
func Local(s *corev1.Service) {
	s.Spec.ExternalTrafficPolicy = corev1.ServiceExternalTrafficPolicyLocal
}

func (s Spec) name() string      { return cmp.Or(s.Name, "web") }
func (s Spec) targetPort() int32 { return cmp.Or(s.TargetPort, 8080) }

func (s Spec) labels() map[string]string { return map[string]string{appLabel: s.name()} }

// Service returns the app's Service.
func (s Spec) Service() *corev1.Service {
	service := &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.name(), Annotations: s.Annotations},
		Spec: corev1.ServiceSpec{
			Type:     corev1.ServiceTypeLoadBalancer,
			Selector: s.labels(),
			Ports: []corev1.ServicePort{
				{Name: "http", Port: PortHTTP, TargetPort: intstr.FromString("http")},
				{Name: "second", Port: PortSecond, TargetPort: intstr.FromString("second")},
				{Name: "udp", Port: PortUDP, TargetPort: intstr.FromString("udp"), Protocol: corev1.ProtocolUDP},
			},
		},
	}
	if s.EditService != nil {
		s.EditService(service)
	}
	// The client decodes into the object, which must not reach the caller's maps.
	return service.DeepCopy()
}

// Deployment returns the app's Deployment. Three replicas or more cover three nodes.
func (s Spec) Deployment() *appsv1.Deployment {
	pod := s.Pod("")
	pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
		MaxSkew: 1, TopologyKey: corev1.LabelHostname, WhenUnsatisfiable: corev1.DoNotSchedule,
		LabelSelector:    &metav1.LabelSelector{MatchLabels: s.labels()},
		MatchLabelKeys:   []string{appsv1.DefaultDeploymentUniqueLabelKey},
		NodeTaintsPolicy: new(corev1.NodeInclusionPolicyHonor),
	}}
	deployment := &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: s.name()},
		Spec: appsv1.DeploymentSpec{
			Replicas: &s.Replicas,
			Selector: &metav1.LabelSelector{MatchLabels: s.labels()},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: s.labels()}, Spec: pod.Spec},
		},
	}
	if s.EditDeployment != nil {
		s.EditDeployment(deployment)
	}
	return deployment
}

// Pod returns a pod that the Service selects and the Deployment does not own.
// It meets Pod Security "restricted".
func (s Spec) Pod(name string) *corev1.Pod {
	port := s.targetPort()
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.Namespace, Name: name, Labels: s.labels()},
		Spec: corev1.PodSpec{
			AutomountServiceAccountToken: new(false),
			SecurityContext: &corev1.PodSecurityContext{
				RunAsNonRoot: new(true), RunAsUser: new(int64(65532)),
				SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
			},
			Containers: []corev1.Container{{
				Name: "app", Image: appImage, Args: []string{fmt.Sprintf("-port=%d", port)},
				// A second thread would spend more on being woken than on requests.
				Env: []corev1.EnvVar{{Name: "GOMAXPROCS", Value: "1"}},
				Ports: []corev1.ContainerPort{
					{Name: "http", ContainerPort: port},
					{Name: "second", ContainerPort: port + wire.SecondPortOffset},
					{Name: "udp", ContainerPort: port + wire.UDPPortOffset, Protocol: corev1.ProtocolUDP},
				},
				// Without a request, a busy machine starves the app for seconds, which would count as loss.
				Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("100m")}},
				// On the port that serves traffic, so that the hold has to tell the two apart.
				ReadinessProbe: &corev1.Probe{
					ProbeHandler:  corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: wire.PathReady, Port: intstr.FromString("http")}},
					PeriodSeconds: 1, TimeoutSeconds: int32(starvation.Seconds()),
				},
				SecurityContext: &corev1.SecurityContext{
					AllowPrivilegeEscalation: new(false),
					Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
				},
			}},
		},
	}
}
