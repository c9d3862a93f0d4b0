// Client tries three fixes for a failing test at once, through the daemon.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/client"
)

const test = `. ./price.sh && [ "$(total 3 4)" = 12 ]`

func source(operator string) string { return "total() { echo $(($1 " + operator + " $2)); }\n" }

func fix(label, operator string) client.Candidate {
	file := client.File{Path: "price.sh", Data: []byte(source(operator))}
	return client.Candidate{Label: label, Files: []client.File{file}, Command: "sh test.sh"}
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	c, err := client.New(client.Options{})
	if err != nil {
		return err
	}

	sb, err := c.Create(ctx, "", client.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sb.Remove(ctx)) }()
	for path, text := range map[string]string{"price.sh": source("+"), "test.sh": test} {
		if err := sb.WriteFile(ctx, path, strings.NewReader(text), 0); err != nil {
			return err
		}
	}
	before, err := sb.Exec(ctx, client.Shell("sh test.sh"))
	if err != nil {
		return err
	}
	fmt.Println("before: exit", before.Code)

	fixes := []client.Candidate{fix("subtract", "-"), fix("multiply", "*"), fix("divide", "/")}
	result, err := sb.Explore(ctx, fixes, client.ExploreOptions{})
	if err != nil {
		return err
	}
	fmt.Print(result.Table())
	best, winner := result.Best(), result.Sandbox
	if best == nil {
		return errors.New("no fix passed")
	}
	fmt.Println("winner:", best.Label, "changed", best.FilesChanged[0].Path)
	return errors.Join(winner.ReadFile(ctx, "price.sh", os.Stdout), winner.Remove(ctx))
}
