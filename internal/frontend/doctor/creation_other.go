//go:build !linux

package doctor

func checkCreation() Check { return passed(creationCheck, "not timed on this system") }
