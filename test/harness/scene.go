package harness

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
)

// Scene is one test's part of the cluster.
type Scene struct {
	*Cluster
	T         testing.TB
	Namespace string

	dumped bool
}

var notInNames = regexp.MustCompile(`[^a-z0-9]+`)

// Scene gives a test a namespace of its own. If the test fails, the state of
// the cluster is logged before anything is cleaned up.
func (c *Cluster) Scene(t testing.TB) *Scene {
	t.Helper()
	s := &Scene{Cluster: c, T: t}
	prefix := notInNames.ReplaceAllString(strings.ToLower(t.Name()), "-")
	var err error
	s.Namespace, err = c.CreateNamespace(t.Context(), prefix[:min(len(prefix), 40)])
	s.Must(err)
	s.Cleanup(s.deleteNamespace)
	return s
}

// deleteNamespace waits for the Services alone: later tests count on their addresses.
func (s *Scene) deleteNamespace(ctx context.Context) error {
	inNamespace := client.InNamespace(s.Namespace)
	if err := s.API.DeleteAllOf(ctx, &corev1.Service{}, inNamespace); err != nil {
		return err
	}
	if err := s.API.Delete(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.Namespace}}); err != nil {
		return err
	}
	return Poll(ctx, "the Services to be gone", func() error {
		var services corev1.ServiceList
		if err := s.API.List(ctx, &services, inNamespace); err != nil || len(services.Items) == 0 {
			return err
		}
		return fmt.Errorf("%d are left", len(services.Items))
	})
}

// Cleanup runs undo when the test ends, after the evidence of a failure is logged.
func (s *Scene) Cleanup(undo func(context.Context) error) {
	s.T.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 3*Patience)
		defer cancel()
		if s.T.Failed() && !s.dumped {
			s.dumped = true
			s.dump(ctx)
		}
		if err := undo(ctx); err != nil {
			s.T.Errorf("clean up: %v", err)
		}
	})
}

// FavourTraffic is [lab.Lab.FavourTraffic] until the test ends.
func (s *Scene) FavourTraffic() {
	s.T.Helper()
	s.Cleanup(func(context.Context) error { return s.Lab.Unfavour() })
	s.Must(s.Lab.FavourTraffic())
}

// Must ends the test on an error.
func (s *Scene) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

// Eventually waits until check returns nil.
func (s *Scene) Eventually(what string, check func() error) {
	s.T.Helper()
	s.Must(Poll(s.T.Context(), what, check))
}

// Consistently ends the test if check fails at any time in the duration.
func (s *Scene) Consistently(what string, duration time.Duration, check func() error) {
	s.T.Helper()
	ticker := time.NewTicker(PollGap)
	defer ticker.Stop()
	for began := time.Now(); ; <-ticker.C {
		isLast := time.Since(began) >= duration
		if err := check(); err != nil {
			s.T.Fatalf("expected %s, but after %s: %v", what, time.Since(began).Round(time.Millisecond), err)
		}
		if isLast {
			return
		}
	}
}

// Create creates an object. One outside the scene's namespace is deleted when the test ends.
func (s *Scene) Create(object client.Object) {
	s.T.Helper()
	s.Must(s.API.Create(s.T.Context(), object))
	if object.GetNamespace() != s.Namespace {
		s.deleteAtEnd(object)
	}
}

func (s *Scene) deleteAtEnd(object client.Object) {
	s.Cleanup(func(ctx context.Context) error {
		if err := s.API.Delete(ctx, object); err != nil {
			return client.IgnoreNotFound(err)
		}
		return Poll(ctx, object.GetName()+" to be gone", func() error { return s.checkGone(ctx, object) })
	})
}

// Delete deletes an object, without waiting for it to go.
func (s *Scene) Delete(object client.Object) {
	s.T.Helper()
	s.Must(s.API.Delete(s.T.Context(), object))
}

// Refresh reads an object again.
func (s *Scene) Refresh(object client.Object) {
	s.T.Helper()
	s.Must(s.API.Get(s.T.Context(), client.ObjectKeyFromObject(object), object))
}

// Edit refreshes an object, and writes what change does to it.
func (s *Scene) Edit(object client.Object, change func()) {
	s.T.Helper()
	s.Must(s.Patch(s.T.Context(), object, change))
}

// Patch refreshes an object, and writes what change does to it.
func (c *Cluster) Patch(ctx context.Context, object client.Object, change func()) error {
	if err := c.API.Get(ctx, client.ObjectKeyFromObject(object), object); err != nil {
		return err
	}
	before := object.DeepCopyObject().(client.Object)
	change()
	return c.API.Patch(ctx, object, client.MergeFrom(before))
}

// EditNode changes a Node. When the test ends, it loses any cordon, taint and drain annotation.
func (s *Scene) EditNode(name string, change func(*corev1.Node)) {
	s.T.Helper()
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}}
	s.Cleanup(func(ctx context.Context) error {
		return s.Patch(ctx, node, func() {
			node.Spec.Unschedulable, node.Spec.Taints = false, nil
			delete(node.Annotations, v1alpha1.AnnotationDrain)
		})
	})
	s.Edit(node, func() { change(node) })
}

// Drain has nodes hand over their addresses, until the function returned is called.
func (s *Scene) Drain(nodes ...string) (undo func()) {
	s.T.Helper()
	for _, name := range nodes {
		s.EditNode(name, func(node *corev1.Node) {
			metav1.SetMetaDataAnnotation(&node.ObjectMeta, v1alpha1.AnnotationDrain, "true")
		})
	}
	return func() {
		for _, name := range nodes {
			s.EditNode(name, func(node *corev1.Node) { delete(node.Annotations, v1alpha1.AnnotationDrain) })
		}
	}
}

// Annotate sets one annotation.
func (s *Scene) Annotate(object client.Object, key, value string) {
	s.T.Helper()
	s.Edit(object, func() {
		meta := metav1.ObjectMeta{Annotations: object.GetAnnotations()}
		metav1.SetMetaDataAnnotation(&meta, key, value)
		object.SetAnnotations(meta.Annotations)
	})
}

// Kubectl runs kubectl in the scene's namespace.
func (s *Scene) Kubectl(args ...string) {
	s.T.Helper()
	if out, err := s.Lab.Kubectl(s.T.Context(), append([]string{"-n", s.Namespace}, args...)...).CombinedOutput(); err != nil {
		s.T.Fatalf("kubectl %s: %v\n%s", strings.Join(args, " "), err, out)
	}
}

// CheckEvent wants an event on the object that has the reason and mentions the text.
func (s *Scene) CheckEvent(object client.Object, reason, text string) error {
	var events corev1.EventList
	// The API server reads every event within the namespace given, whatever the selector.
	namespace := client.InNamespace(object.GetNamespace())
	if err := s.API.List(s.T.Context(), &events, namespace, client.MatchingFields{"involvedObject.uid": string(object.GetUID())}); err != nil {
		return err
	}
	if slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return e.Reason == reason && strings.Contains(e.Message, text) }) {
		return nil
	}
	seen := make([]string, len(events.Items))
	for i, event := range events.Items {
		seen[i] = event.Reason + ": " + event.Message
	}
	return fmt.Errorf("its events are %q", seen)
}

// AwaitEvent waits until CheckEvent passes.
func (s *Scene) AwaitEvent(object client.Object, reason, text string) {
	s.T.Helper()
	s.Eventually(fmt.Sprintf("event %s on %s, mentioning %q", reason, object.GetName(), text), func() error {
		return s.CheckEvent(object, reason, text)
	})
}
