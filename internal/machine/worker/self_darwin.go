package worker

// macOS lets an ordinary process neither rename itself nor choose its turn to be killed.

func nameProcess() {}

func setExpendable(bool) error { return nil }
