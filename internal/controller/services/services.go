// Package services hands Services to their providers, and writes their status.
package services

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/events"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/internal/controller/directory"
	"github.com/evenkeel-lb/evenkeel/internal/controller/queue"
	"github.com/evenkeel-lb/evenkeel/internal/core/model"
	"github.com/evenkeel-lb/evenkeel/internal/core/report"
	"github.com/evenkeel-lb/evenkeel/internal/kube"
	"github.com/evenkeel-lb/evenkeel/internal/provider"
)

// serviceController decides on a parsed Service, named svc, and writes to a copy of its object.
type serviceController struct {
	*directory.Directory
	client client.Client
	events events.EventRecorder
}

// Add adds the controller that serves Services.
func Add(mgr manager.Manager, d *directory.Directory, rivals *directory.Rivals) error {
	c := &serviceController{Directory: d, client: mgr.GetClient(), events: mgr.GetEventRecorder(kube.ControllerName)}
	notifications := queue.Source(func(ctx context.Context, add func(client.ObjectKey)) error {
		rivals.Notify(func() { c.queueAll(ctx, add) })
		var errs []error
		for _, p := range d.Classes.Providers {
			errs = append(errs, p.Notify(ctx, add))
		}
		return errors.Join(errs...)
	})
	// A Service's conditions depend on how its pods were made, not on their status.
	metadataChanged := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
		return !maps.Equal(e.ObjectOld.GetLabels(), e.ObjectNew.GetLabels()) ||
			!maps.Equal(e.ObjectOld.GetAnnotations(), e.ObjectNew.GetAnnotations()) ||
			!e.ObjectOld.GetDeletionTimestamp().Equal(e.ObjectNew.GetDeletionTimestamp())
	}}
	return builder.ControllerManagedBy(mgr).Named("service").
		For(&corev1.Service{}).
		Watches(&v1alpha1.BalancerReport{}, queue.ServiceOfReport()).
		Watches(&corev1.Pod{}, queue.Map(d.ServiceKeysOf), builder.WithPredicates(metadataChanged)).
		WatchesRawSource(notifications).
		WithOptions(queue.Options(queue.Workers)).
		Complete(c)
}

func (c *serviceController) queueAll(ctx context.Context, add func(client.ObjectKey)) {
	keys, err := c.ServiceKeys(ctx, metav1.NamespaceAll)
	if err != nil {
		log.FromContext(ctx).Error(err, "dropping a change of rival")
	}
	for _, key := range keys {
		add(key)
	}
}

func (c *serviceController) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	cached := &corev1.Service{}
	if err := c.Cache.Get(ctx, request.NamespacedName, cached, client.UnsafeDisableDeepCopy); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	svc, object := c.Parse(cached), cached.DeepCopy()
	p, declined := c.Classes.ProviderFor(svc)

	var result reconcile.Result
	var err error
	switch {
	case p != nil && (!svc.IsServed() || string(svc.Provider) == p.Name):
		result.RequeueAfter, err = c.serve(ctx, svc, object, p)
	// One that moves to another provider is released first.
	case svc.IsServed() || controllerutil.ContainsFinalizer(object, v1alpha1.Finalizer):
		err = c.release(ctx, svc, object)
	case declined != "":
		kube.Warn(c.events, object, v1alpha1.ReasonRivalController, declined)
	}
	if p == nil {
		c.warnOfBadHoldSettings(svc, object)
	}
	if err := kube.IgnoreStale(err); err != nil {
		kube.Warn(c.events, object, v1alpha1.ReasonSyncFailed, err.Error())
		return reconcile.Result{}, err
	}
	return result, nil
}

// warnOfBadHoldSettings is for a Service that is not ours, and so has no condition Configured to show them.
func (c *serviceController) warnOfBadHoldSettings(svc *model.Service, object *corev1.Service) {
	if !svc.AsksForHold() && !metav1.HasAnnotation(object.ObjectMeta, v1alpha1.AnnotationHold) {
		return
	}
	if _, err := c.Policy.Protection(svc, 0); err != nil {
		kube.Warn(c.events, object, v1alpha1.ReasonInvalidAnnotation, err.Error())
	}
}

// serve returns how soon the provider wants to be asked again, or zero.
func (c *serviceController) serve(ctx context.Context, svc *model.Service, object *corev1.Service, p *directory.Provider) (time.Duration, error) {
	selected, err := c.PodsOf(ctx, svc)
	if err != nil {
		return 0, err
	}
	pods := make([]*model.Pod, len(selected))
	for i, pod := range selected {
		pods[i] = pod.Pod
	}
	wasAssigned := meta.IsStatusConditionTrue(object.Status.Conditions, v1alpha1.ConditionAssigned)
	if tooLarge := refusal(svc, wasAssigned, len(pods)); tooLarge != nil {
		return 0, c.refuse(ctx, object, p.Traits, tooLarge)
	}
	if !controllerutil.ContainsFinalizer(object, v1alpha1.Finalizer) {
		before := object.DeepCopy()
		controllerutil.AddFinalizer(object, v1alpha1.Finalizer)
		if err := c.client.Patch(ctx, object, lockedPatch(before)); err != nil {
			return 0, fmt.Errorf("adding the finalizer: %w", err)
		}
	}
	balancer, ensureErr := p.Ensure(ctx, object)
	if errors.Is(ensureErr, provider.ErrNotYet) {
		return 0, nil
	}
	views, viewsErr := c.Views(ctx, svc)
	if err := errors.Join(ensureErr, viewsErr); err != nil {
		return 0, err
	}
	if reviewer, reviews := p.Provider.(provider.Reviewer); reviews {
		more, err := reviewer.Review(ctx, svc, pods, balancer)
		if err != nil {
			return 0, err
		}
		balancer.Conditions = append(balancer.Conditions, more...)
	}

	before := object.DeepCopy()
	object.Status.LoadBalancer.Ingress = balancer.Ingress
	kube.SetConditions(&object.Status.Conditions, object.Generation, conditions(c.Policy, svc, pods, views, p.Traits, balancer)...)
	if err := writeStatus(ctx, c.client, before, object); err != nil {
		return 0, err
	}
	c.recordEvents(before, object)
	return balancer.Recheck, nil
}

// recordEvents tells of a new address, and of each new fault.
func (c *serviceController) recordEvents(before, after *corev1.Service) {
	last := meta.FindStatusCondition(before.Status.Conditions, v1alpha1.ConditionAssigned)
	assigned := meta.FindStatusCondition(after.Status.Conditions, v1alpha1.ConditionAssigned)
	if assigned != nil && assigned.Status == metav1.ConditionTrue && (last == nil || last.Message != assigned.Message) {
		kube.Inform(c.events, after, assigned.Reason, assigned.Message)
	}
	for _, condition := range kube.NewlyFalse(before.Status.Conditions, after.Status.Conditions) {
		if isOurCondition(condition) && isAlarming(condition) {
			kube.Warn(c.events, after, condition.Reason, condition.Message)
		}
	}
}

// release leaves the address in the status until it is no longer announced, so
// that nobody else is given it. A change of type has already cleared it.
func (c *serviceController) release(ctx context.Context, svc *model.Service, object *corev1.Service) error {
	if c.Classes.TraitsOf(svc.Provider).FollowsConditions {
		if err := c.removeConditions(ctx, object); err != nil {
			return err
		}
	}
	// All are asked, as the Service may no longer say whose it was.
	for _, p := range c.Classes.Providers {
		if done, err := p.Release(ctx, object); err != nil || !done {
			return err
		}
	}
	if err := c.removeConditions(ctx, object); err != nil {
		return err
	}
	externalReport := &v1alpha1.BalancerReport{
		ObjectMeta: metav1.ObjectMeta{Namespace: svc.Namespace, Name: report.Name(svc.Name, "")},
	}
	if err := client.IgnoreNotFound(c.client.Delete(ctx, externalReport)); err != nil {
		return fmt.Errorf("deleting the report: %w", err)
	}
	return c.removeFinalizer(ctx, object)
}

func (c *serviceController) removeConditions(ctx context.Context, object *corev1.Service) error {
	before := object.DeepCopy()
	object.Status.Conditions = slices.DeleteFunc(object.Status.Conditions, isOurCondition)
	return writeStatus(ctx, c.client, before, object)
}

func (c *serviceController) removeFinalizer(ctx context.Context, object *corev1.Service) error {
	before := object.DeepCopy()
	if !controllerutil.RemoveFinalizer(object, v1alpha1.Finalizer) {
		return nil
	}
	if err := c.client.Patch(ctx, object, lockedPatch(before)); err != nil {
		return fmt.Errorf("removing the finalizer: %w", err)
	}
	kube.Inform(c.events, object, v1alpha1.ReasonReleased, "evenkeel no longer serves the Service.")
	if object.DeletionTimestamp != nil && controllerutil.ContainsFinalizer(object, model.CloudFinalizer) {
		kube.Warn(c.events, object, v1alpha1.ReasonLeftFinalizer, "The deletion waits for the finalizer "+
			model.CloudFinalizer+". If the controller that added it is gone, remove it from metadata.finalizers.")
	}
	return nil
}

// lockedPatch fails if the object has changed since it was read.
func lockedPatch(from client.Object) client.Patch {
	return client.MergeFromWithOptions(from, client.MergeFromWithOptimisticLock{})
}

func writeStatus(ctx context.Context, api client.Client, before, after *corev1.Service) error {
	if equality.Semantic.DeepEqual(before.Status, after.Status) {
		return nil
	}
	if err := api.Status().Patch(ctx, after, lockedPatch(before)); err != nil {
		return fmt.Errorf("writing the status: %w", err)
	}
	return nil
}
