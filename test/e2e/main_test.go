//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/evenkeel-lb/evenkeel/test/harness"
)

var cluster *harness.Cluster

func TestMain(m *testing.M) {
	os.Exit(harness.MainWithCommand(3, func(c *harness.Cluster) int {
		cluster = c
		// Two tests run their loads at a time, and may both aim their load at one node.
		err := c.Lab.FavourTraffic()
		code := 1
		if err == nil {
			code = m.Run()
		}
		if err := errors.Join(err, c.Lab.Unfavour()); err != nil {
			fmt.Fprintln(os.Stderr, "set the lab's share of the cores:", err)
			return 1
		}
		return code
	}))
}

// busySlots has room for as many standard loads as two cores carry.
// Where waking a thread is slow, as on some virtual machines, each takes three quarters of a core.
var busySlots = make(chan struct{}, 2)

// parallel gives a scene to a test that disturbs nothing outside it.
func parallel(t *testing.T) *harness.Scene { return inSlot(t, busySlots) }

func inSlot(t *testing.T, slots chan struct{}) *harness.Scene {
	t.Parallel()
	slots <- struct{}{}
	t.Cleanup(func() { <-slots })
	return cluster.Scene(t)
}

// exclusive gives a scene to a test that disturbs evenkeel itself.
func exclusive(t *testing.T) *harness.Scene {
	scene := cluster.Scene(t)
	scene.RestoreEvenkeel()
	return scene
}
