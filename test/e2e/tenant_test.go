//go:build e2e

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/harness"
	"github.com/evenkeel-lb/evenkeel/test/lab"
)

func TestOnlyWhoKnowsTheTokenCanAskForAStall(t *testing.T) {
	scene := parallel(t)
	config := &admissionv1.MutatingWebhookConfiguration{ObjectMeta: metav1.ObjectMeta{Name: "evenkeel"}}
	scene.Refresh(config)
	target, roots := config.Webhooks[len(config.Webhooks)-1].ClientConfig, x509.NewCertPool()
	roots.AppendCertsFromPEM(target.CABundle)
	caller := http.Client{Transport: &http.Transport{
		DialContext: scene.Lab.Control().DialContext, DisableKeepAlives: true,
		TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: "evenkeel-webhook." + lab.Namespace + ".svc"},
	}}
	const review = `{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {"uid": "1", "dryRun": true}}`
	for _, pod := range scene.PodsOf(harness.Controller) {
		for path, want := range map[string]int{*target.Service.Path: http.StatusOK, "/stall/guess": http.StatusForbidden, "/stall": http.StatusNotFound} {
			answer, err := caller.Post("https://"+net.JoinHostPort(pod.Status.PodIP, "9443")+path, "application/json", strings.NewReader(review))
			scene.Must(err)
			if answer.Body.Close(); answer.StatusCode != want {
				t.Errorf("pod/%s answers %s with %d, want %d", pod.Name, path, answer.StatusCode, want)
			}
		}
	}
}

func TestAPoolWithAnImpossibleCommunityIsRefused(t *testing.T) {
	scene := parallel(t)
	for community, valid := range map[string]bool{"65535:0": true, "large:4294967295:0:1": true, "no-export": true, "70000:1": false, "large:1:4294967296:1": false} {
		pool := &v1alpha1.AddressPool{ObjectMeta: metav1.ObjectMeta{Name: scene.Namespace}}
		scene.Must(yaml.UnmarshalStrict(fmt.Appendf(nil, "{addresses: [192.0.2.1], bgp: {communities: [%q]}}", community), &pool.Spec))
		if err := scene.API.Create(t.Context(), pool, client.DryRunAll); apierrors.IsInvalid(err) == valid {
			t.Errorf("%s: got the error %v", community, err)
		}
	}
}
