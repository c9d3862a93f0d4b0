// Command empty does nothing, and so shows what any Go program costs to start. It holds no locks.
package main

func main() {}
