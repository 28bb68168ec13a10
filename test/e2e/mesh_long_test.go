//go:build e2e && long

package e2e

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/cli/drill"
	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/mesh"
)

// The API server calls webhooks in the order of their configurations' names.
const beforeOurs, afterOurs = "a-", "z-"

type meshCase struct {
	injector mesh.Injector
	order    string
	ownHook  harness.OwnHook
}

// The cases run in turn, because a sidecar handles each connection twice more.
func TestRolloutInAMesh(t *testing.T) {
	if err := cluster.Lab.LoadProgram(t.Context(), mesh.Program, mesh.Image); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]meshCase{
		"Istio after":          {mesh.Injector{}, afterOurs, ""},
		"native Istio after":   {mesh.Injector{Native: true}, afterOurs, ""},
		"Istio before":         {mesh.Injector{}, beforeOurs, harness.HTTPGetHook},
		"native Linkerd after": {mesh.Injector{Linkerd: true, Native: true}, afterOurs, harness.ExecHook},
	} {
		t.Run(name, func(t *testing.T) {
			app := c.deploy(cluster.Scene(t), "true")
			awaitCondition(app.Scene, app.Service, v1alpha1.ConditionProtected, metav1.ConditionTrue, v1alpha1.ReasonProtected, "")
			traffic := app.StartLoad()
			victim := replaceAllPods(app, traffic)
			traffic.WantNoLoss()
			app.AwaitEvent(victim, v1alpha1.ReasonDrained, "")
			wantNoFindingAbout(app)
		})
	}
	for name, c := range map[string]meshCase{
		"twin after":  {mesh.Injector{}, afterOurs, ""},
		"twin before": {mesh.Injector{Native: true}, beforeOurs, harness.HTTPGetHook},
	} {
		t.Run(name, func(t *testing.T) {
			app := c.deploy(cluster.Scene(t), "false")
			app.Launch("doctor").Want(1, "MeshBlocksHold: service/web")
			traffic, began := app.StartLoad(), time.Now()
			victim := traffic.BusiestPod()
			// This is doctor's cure. The pods that it replaces still lose their traffic.
			deployment := app.Spec.Deployment()
			app.Edit(deployment, func() { delete(deployment.Spec.Template.Annotations, v1alpha1.AnnotationAdaptToMesh) })
			harness.AwaitGone(app.Scene, victim)
			traffic.WantLoss(drill.Long, began)
			app.AwaitSettled()
			wantNoFindingAbout(app)
		})
	}
}

// wantNoFindingAbout ignores findings about the cluster, which other tests may be provoking.
func wantNoFindingAbout(app *harness.App) {
	app.T.Helper()
	doctor := app.Launch("doctor")
	doctor.Wait()
	if text := doctor.Stdout.String(); !strings.Contains(text, "Services checked: 1.") || strings.Contains(text, " in "+app.Namespace) {
		app.T.Errorf("doctor says:\n%s%s", text, &doctor.Stderr)
	}
}

func (c meshCase) deploy(scene *harness.Scene, adapt string) *harness.App {
	allowPrivileges(scene)
	c.serveWebhook(scene)
	scene.Eventually("the mesh to inject pods", func() error {
		pod := admit(scene, harness.Spec{Namespace: scene.Namespace}.Pod("dry-run"))
		if len(pod.Spec.InitContainers) == 0 {
			return errors.New("a pod got no init container")
		}
		return nil
	})
	return scene.Deploy(harness.Spec{Replicas: 2, EditDeployment: func(d *appsv1.Deployment) {
		annotatePods(v1alpha1.AnnotationAdaptToMesh, adapt)(d)
		if c.ownHook != "" {
			harness.Manifest{Hook: c.ownHook}.Apply(&d.Spec.Template.Spec)
		}
	}})
}

func allowPrivileges(scene *harness.Scene) {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: scene.Namespace}}
	scene.Edit(namespace, func() { namespace.Labels["pod-security.kubernetes.io/enforce"] = "privileged" })
}

// serveWebhook injects the scene's pods, from the API server's own loopback.
func (c meshCase) serveWebhook(scene *harness.Scene) {
	inject := admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		var pod corev1.Pod
		decodeErr := json.Unmarshal(request.Object.Raw, &pod)
		c.injector.Inject(&pod)
		injected, encodeErr := json.Marshal(pod)
		if err := errors.Join(decodeErr, encodeErr); err != nil {
			return admission.Errored(http.StatusBadRequest, err)
		}
		return admission.PatchResponseFromRaw(request.Object.Raw, injected)
	})
	server := &httptest.Server{Config: &http.Server{Handler: &admission.Webhook{Handler: inject}}}
	scene.Must(scene.Lab.Control().Do(func() (err error) {
		server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	}))
	server.StartTLS()
	scene.T.Cleanup(server.Close)
	scene.Create(&admissionv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: c.order + scene.Namespace},
		Webhooks: []admissionv1.MutatingWebhook{{
			Name: "injector.example.com", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(admissionv1.SideEffectClassNone),
			ClientConfig: admissionv1.WebhookClientConfig{
				URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
			},
			NamespaceSelector: &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: scene.Namespace}},
			Rules: []admissionv1.RuleWithOperations{{
				Operations: []admissionv1.OperationType{admissionv1.Create},
				Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}},
			}},
		}},
	})
}
