package worker

// macOS lets an ordinary process neither rename itself nor ask to be killed first.

func nameProcess() {}

func setExpendable(bool) error { return nil }
