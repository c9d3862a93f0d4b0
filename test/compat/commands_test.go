package compat

import (
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
)

func TestCommandsAndFlags(t *testing.T) {
	released, current := newUser(t, release(t)), newUser(t, today(t))
	roots := []string{"kosa8", "kosa8 man"} // man is hidden
	if runtime.GOOS == "linux" {
		roots = append(roots, "kosa8-lab")
	}
	commands := releasedCommands(t, released, roots...)
	for _, command := range sortedKeys(commands) {
		t.Run(command, func(t *testing.T) {
			was, is := commands[command], readHelp(t, current, command)
			// Asked about a command that it lacks, cobra describes the parent.
			if !slices.Contains(is.names, command[strings.LastIndex(command, " ")+1:]) {
				t.Fatal("the command is gone")
			}
			for _, name := range was.names {
				if !slices.Contains(is.names, name) {
					t.Errorf("the alias %s is gone", name)
				}
			}
			for _, name := range sortedKeys(was.flags) {
				old := was.flags[name]
				switch now, found := is.flags[name]; {
				case !found:
					t.Errorf("--%s is gone", name)
				case old.shorthand != "" && now.shorthand != old.shorthand:
					t.Errorf("--%s has lost its shorthand -%s", name, old.shorthand)
				case now.takesValue != old.takesValue || old.repeatable && !now.repeatable:
					t.Errorf("--%s takes its value differently: it was %+v, and is %+v", name, old, now)
				case old.byDefault != "" && now.byDefault != old.byDefault:
					t.Errorf("the default of --%s was %q, and is %q", name, old.byDefault, now.byDefault)
				case !old.takesValue && now.byDefault != old.byDefault:
					t.Errorf("--%s is now on by default", name)
				}
			}
		})
	}
	// The help is read with patterns, which must not pass by matching nothing.
	if count := commands["kosa8 fork"].flags["count"]; count != (flag{"n", "1", true, false}) {
		t.Errorf("the release's fork --count was read as %+v", count)
	}
	if names := commands["kosa8 sandbox ls"].names; !slices.Contains(names, "list") {
		t.Errorf("the names of the release's sandbox ls were read as %q", names)
	}
}

// releasedCommands returns the help of the given commands, and of all beneath them.
func releasedCommands(t *testing.T, u *user, queue ...string) map[string]help {
	t.Helper()
	commands := map[string]help{}
	for ; len(queue) > 0; queue = queue[1:] {
		commands[queue[0]] = readHelp(t, u, queue[0])
		for _, name := range commands[queue[0]].subcommands {
			queue = append(queue, queue[0]+" "+name)
		}
	}
	return commands
}

// A help is what --help says of a command.
type help struct {
	names       []string // with its aliases
	subcommands []string
	flags       map[string]flag
}

type flag struct {
	shorthand, byDefault   string
	takesValue, repeatable bool
}

var (
	usageLine      = regexp.MustCompile(`^  (?:[a-z0-9-]+ )*([a-z0-9-]+)(?: |$)`)
	subcommandLine = regexp.MustCompile(`^  ([a-z-]+) +\S`)
	flagLine       = regexp.MustCompile(`^ +(?:-(\w), )?--([\w-]+)(?:\[=\S+)?( \S+)?  +(.*)`)
	defaultNote    = regexp.MustCompile(`\(default:? ([^)]*)\)`)
)

func readHelp(t *testing.T, u *user, command string) help {
	t.Helper()
	words := strings.Fields(command)
	_, text, _ := strings.Cut(output(t, u.command(t, words[0], append(words[1:], "--help")...)), "\nUsage:\n")
	h := help{flags: map[string]flag{}}
	section := "Usage:"
	for line := range strings.SplitSeq(text, "\n") {
		switch {
		case !strings.HasPrefix(line, " "):
			if line != "" {
				section = line
			}
		case section == "Usage:":
			if m := usageLine.FindStringSubmatch(line); m != nil && h.names == nil {
				h.names = m[1:]
			}
		case section == "Aliases:":
			h.names = strings.Split(strings.TrimSpace(line), ", ")
		case strings.HasSuffix(section, "Flags:"):
			m := flagLine.FindStringSubmatch(line)
			if m == nil {
				t.Fatalf("cannot read this flag of %s in %s: %s", command, u.name, line)
			}
			f := flag{shorthand: m[1], takesValue: m[3] != "", repeatable: strings.Contains(m[4], "(repeatable)")}
			if note := defaultNote.FindStringSubmatch(m[4]); note != nil {
				f.byDefault = strings.Trim(note[1], `"`)
			}
			h.flags[m[2]] = f
		case section != "Examples:":
			if m := subcommandLine.FindStringSubmatch(line); m != nil {
				h.subcommands = append(h.subcommands, m[1])
			}
		}
	}
	return h
}
