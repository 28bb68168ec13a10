//go:build e2e && long

package e2e

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/lab"
)

var waitingSlots = make(chan struct{}, 3)

// waiting is parallel for a test that mostly waits, and so may run beside the busy ones.
func waiting(t *testing.T) *harness.Scene { return inSlot(t, waitingSlots) }

func TestBesideKubeProxyInNFTablesModeWhileCertificatesRotate(t *testing.T) {
	scene := exclusive(t)
	scene.RestoreChart()
	scene.Cleanup(func(ctx context.Context) error { return scene.Lab.SetProxyMode(ctx, lab.ProxyIPTables) })
	scene.Must(scene.Lab.SetProxyMode(t.Context(), lab.ProxyNFTables))
	scene.Upgrade("controller.certificateLifetime=1m")
	scene.AwaitEvenkeel()

	t.Run("certificates", noCallToTheWebhookFails)
	runTheMainJob(t)
}

func runTheMainJob(t *testing.T) {
	for name, test := range map[string]func(*testing.T){
		"rollout":             TestRolloutLosesNothing,
		"rollout twin":        TestRolloutLosesWithoutTheHold,
		"unreachable rollout": TestRolloutOntoUnreachablePodsStallsUntilHealed,
		"unreachable pod":     TestUnreachablePodLeavesRotationAndReturns,
		"ports":               TestEachPortReachesEachPodsOwnTarget,
		"source ranges":       TestSourceRangesAdmitOnlyTheirClients,
		"affinity":            TestAffinitySticksUntilItsPodTerminates,
		"local":               TestLocalPolicyReachesEveryNodeAndRollsWithoutLoss,
		"inside":              TestClientsInsideTheClusterReachTheAddress,
		"rollout from inside": TestRolloutLosesNothingForAClientOnANode,
	} {
		t.Run(name, test)
	}
}

func noCallToTheWebhookFails(t *testing.T) {
	scene := waiting(t)
	spec := harness.Spec{Namespace: scene.Namespace}
	scene.Create(spec.Service())
	scene.Must(scene.AwaitWebhook(t.Context(), spec))
	// The API server keeps its connections, so only a fresh handshake shows an expired certificate.
	config := &admissionv1.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: "evenkeel"}}
	scene.Consistently("every call to succeed", 75*time.Second, func() error {
		if !harness.IsProtected(admit(scene, spec.Pod("dry-run"))) {
			return errors.New("a pod went unprotected")
		}
		scene.Refresh(config)
		return errors.Join(checkTrusted(scene, config.Webhooks[0].ClientConfig), checkTrusted(scene, config.Webhooks[1].ClientConfig))
	})
}

func nodeThatDoesNotAnnounce(app *harness.App) *lab.Node {
	announcer := app.Announcer().Node
	return slices.DeleteFunc(app.Lab.Nodes(), func(n *lab.Node) bool { return n.Name == announcer })[0]
}

func TestRolloutLosesNothingForAClientOnANode(t *testing.T) {
	app := parallel(t).Deploy(harness.Spec{Replicas: 4})
	load := app.Load(app.Service)
	node := nodeThatDoesNotAnnounce(app)
	// This traffic never reaches an agent: the node's kube-proxy takes it, and masquerades it.
	load.Dial = node.DialFromFreshPorts(addSpareAddress(app.Scene, node))
	traffic := app.Start(awaitProxy(app, load))
	app.Restart().Await()
	traffic.WantNoLoss()
}
