// Embedded tries three fixes for a failing test at once, with sandboxes in its own process and no daemon.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	"github.com/kosa8-vmm/kosa8/sandbox"
)

const test = `. ./price.sh && [ "$(total 3 4)" = 12 ]`

func source(operator string) string { return "total() { echo $(($1 " + operator + " $2)); }\n" }

func fix(label, operator string) sandbox.Candidate {
	file := sandbox.File{Path: "price.sh", Data: []byte(source(operator))}
	return sandbox.Candidate{Label: label, Files: []sandbox.File{file}, Command: "sh test.sh"}
}

func main() {
	// A home has one owner at a time, so this is not the daemon's.
	if err := run(context.Background(), ".kosa8-example", os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, home string, out io.Writer) (err error) {
	manager, err := sandbox.Open(sandbox.Options{Home: home})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, manager.Close()) }()

	sb, err := manager.Create(ctx, "", sandbox.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, sb.Remove(ctx)) }()
	for path, text := range map[string]string{"price.sh": source("+"), "test.sh": test} {
		if err := sb.WriteFile(ctx, path, strings.NewReader(text), 0); err != nil {
			return err
		}
	}
	before, err := sb.Exec(ctx, sandbox.Shell("sh test.sh"))
	if err != nil {
		return err
	}
	fmt.Fprintln(out, "before: exit", before.Code)

	fixes := []sandbox.Candidate{fix("subtract", "-"), fix("multiply", "*"), fix("divide", "/")}
	result, err := sb.Explore(ctx, fixes, sandbox.ExploreOptions{})
	if err != nil {
		return err
	}
	fmt.Fprint(out, result.Table())
	best := result.Best()
	if best == nil {
		return errors.New("no fix passed")
	}
	fmt.Fprintln(out, "winner:", best.Label, "changed", best.FilesChanged[0].Path)
	return errors.Join(best.Sandbox.ReadFile(ctx, "price.sh", out), best.Sandbox.Remove(ctx))
}
