//go:build vm

package compat

import "testing"

// TestUpgrade has the release fill a home and stop, and then runs today's daemon there. That is one lab, and one boot
// for each version, as long as every sandbox has the default shape.
func TestUpgrade(t *testing.T) {
	released, current := releaseWithBundle(t), todayWithBundle(t)
	releasedSDKs, currentSDKs := installReleasedSDKs(t), installTodaysSDKs(t)
	h := startHost(t, released, current)

	before := h.connect(t, released, h.releasePort)
	var home storedHome
	if !t.Run("the release fills a home", func(t2 *testing.T) {
		home = fillHome(t2, h, before, t.TempDir())
		tour(t2, h, before)
		before.json(t2, "daemon stop")
	}) {
		return
	}

	after := h.connect(t, current, h.todayPort)
	t.Run("the home opens whole", func(t *testing.T) { home.open(t, h, after) })
	t.Run("JSON keys and defaults", func(t *testing.T) {
		tour(t, h, after)
		// The release is spared the slow commands that print what another does, and today's daemon is not stopped.
		before.keys["snapshot import"] = before.keys["snapshot create"]
		before.keys["snapshot pull"] = before.keys["snapshot create"]
		delete(before.keys, "daemon stop")
		expectKeys(t, before.keys, after.keys)
	})

	notUpgraded := h.connect(t, released, h.todayPort)
	t.Run("the released command line", func(t *testing.T) {
		bestOfThree(t, notUpgraded)
		tour(t, h, notUpgraded)
	})
	t.Run("the released SDKs", func(t *testing.T) { releasedSDKs.runExamples(t, notUpgraded) })
	t.Run("the released examples on today's SDKs", func(t *testing.T) { currentSDKs.runExamples(t, after) })
	notUpgraded.json(t, "daemon stop")
}
