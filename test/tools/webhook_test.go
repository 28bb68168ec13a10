//go:build e2e && long

package tools

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/lab"
)

// A pod that is gone is no target, so its series ends and never reads 0.
const vanishedController = `rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="evenkeel-agent", node="n1"}', values: 1x30}
      - {series: 'up{job="evenkeel-controller", node="n1"}', values: 1x5 stale}
    promql_expr_test:
      - {expr: 'count(ALERTS)', eval_time: 4m, exp_samples: []}
      - {expr: 'group(ALERTS{alertname="EvenkeelNoController", alertstate="firing"})', eval_time: 25m, exp_samples: [{labels: '{}', value: 1}]}
`

func TestAnAlertFiresWhenNoControllerIsLeft(t *testing.T) {
	need(t, "promtool", "prometheus")
	s, dir := newScene(t), t.TempDir()
	s.Must(os.WriteFile(filepath.Join(dir, "rules.yaml"), render(s).rules, 0o600))
	s.Must(os.WriteFile(filepath.Join(dir, "test.yaml"), []byte(vanishedController), 0o600))
	if out, err := exec.CommandContext(t.Context(), "promtool", "test", "rules", filepath.Join(dir, "test.yaml")).CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}

func TestPodsStartPastAWebhookThatCannotBeCalledAndAnAlertSaysSo(t *testing.T) {
	s := newScene(t)
	startPrometheus(s)
	app := s.Deploy(harness.Spec{Replicas: 1})
	awaitSeries(s, `ALERTS`, 0)

	// The controllers stay up, as they do behind a firewall.
	config := &admissionv1.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: "evenkeel"}}
	callIn := func(namespace string) func() {
		return func() {
			for _, webhook := range config.Webhooks {
				webhook.ClientConfig.Service.Namespace = namespace
			}
		}
	}
	editForNow(s, config, callIn("absent"), callIn(lab.Namespace))
	s.Eventually("the calls to fail", func() error {
		pod := app.Spec.Pod("dry-run")
		if s.Must(s.API.Create(t.Context(), pod, client.DryRunAll)); harness.HasGate(pod) {
			return errors.New("a pod still gets the gate")
		}
		return nil
	})
	// The pods of a brand-new Service are not counted.
	time.Sleep(time.Until(app.Service.CreationTimestamp.Add(2 * time.Second)))
	app.Scale(2)
	app.AwaitSettled()
	awaitSeries(s, `ALERTS{alertname="EvenkeelWebhookMissed", alertstate="firing"}`, 1)
}
