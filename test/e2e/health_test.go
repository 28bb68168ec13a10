//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/evenkeel-lb/evenkeel/api/v1alpha1"
	"github.com/evenkeel-lb/evenkeel/test/app/wire"
	"github.com/evenkeel-lb/evenkeel/test/harness"
)

func TestHTTPCheckFollowsThePodsAnswer(t *testing.T) {
	app := parallel(t).Deploy(harness.Spec{Replicas: 2})
	sick, well := app.Pods()[0], app.Pods()[1]
	app.Tell(sick, wire.PathDie)
	app.Consistently("the default check to ignore HTTP", 4*time.Second, func() error { return app.CheckMember(sick, isActive) })

	app.Annotate(app.Service, v1alpha1.AnnotationHealthCheckPath, wire.PathHealth)
	app.Annotate(app.Service, v1alpha1.AnnotationHealthCheck, string(v1alpha1.HealthCheckHTTP))
	app.AwaitMember(sick, "to fail its checks", isRejected)
	app.AwaitMember(well, "to be active", isActive)
	wantServedBy(app, well)

	app.Tell(sick, wire.PathRevive)
	app.AwaitInRotation(sick)
	app.AwaitSettled()
	wantServedBy(app, sick, well)
}

func isRejected(m v1alpha1.Member) bool { return m.Check == v1alpha1.CheckFailing && !m.InRotation }
