package client_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/kosa8-vmm/kosa8/client"
)

func ExampleSandbox_Explore() {
	ctx := context.Background()
	c, err := client.New(client.Options{})
	if err != nil {
		log.Fatal(err)
	}
	box, err := c.Create(ctx, "", client.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = box.Remove(ctx) }()

	result, err := box.Explore(ctx, []client.Candidate{
		{Command: "echo 41 >answer"},
		{Label: "direct", Func: func(ctx context.Context, branch *client.Sandbox) (any, error) {
			return nil, branch.WriteFile(ctx, "answer", strings.NewReader("42\n"), 0)
		}},
	}, client.ExploreOptions{ScoreCommand: "grep -c 42 answer", Promote: true})
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Print(result.Table())
}
