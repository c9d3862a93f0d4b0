package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
)

// A usageError says that the command line itself is wrong.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error {
	return usageError{fault.New(fault.Invalid, format, args...)}
}

// aliases are the other names of each command that has one of these.
var aliases = map[string][]string{"ls": {"list"}, "rm": {"remove", "delete"}}

// command makes a command whose arguments are checked against its use line, where [X] is optional and X... repeats.
func command(use, short string, run func(ctx context.Context, args []string) error) *cobra.Command {
	return &cobra.Command{
		Use: use, Aliases: aliases[strings.Fields(use)[0]], Short: short, Args: checkArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              func(cmd *cobra.Command, args []string) error { return run(cmd.Context(), args) },
	}
}

func checkArgs(cmd *cobra.Command, args []string) error {
	var required []string
	most := 0
	for _, word := range strings.Fields(cmd.Use)[1:] {
		if word == "[flags]" || word == "[--]" {
			continue
		}
		if word[0] != '[' {
			required = append(required, strings.TrimSuffix(word, "..."))
		}
		if most++; strings.Contains(word, "...") {
			most += len(args)
		}
	}
	switch {
	case len(args) < len(required):
		return usagef("missing %s", strings.Join(required[len(args):], " and "))
	case len(args) > most:
		return usagef("unexpected argument %q", args[most])
	}
	return nil
}

// group makes a command that only holds others. Left to itself, cobra would answer a wrong name with status 0.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: short, SuggestionsMinimumDistance: 2,
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return unknownCommand(cmd, args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			var names []string
			for _, sub := range cmd.Commands() {
				if sub.IsAvailableCommand() {
					names = append(names, sub.Name())
				}
			}
			return usagef("missing a command: %s", strings.Join(names, ", "))
		},
	}
	cmd.AddCommand(commands...)
	return cmd
}

func helpCommand() *cobra.Command {
	return &cobra.Command{
		Use: "help [COMMAND...]", Short: "Describe a command",
		RunE: func(cmd *cobra.Command, args []string) error {
			topic, rest, err := cmd.Root().Find(args)
			if err != nil || len(rest) > 0 && topic.HasSubCommands() {
				return unknownCommand(topic, strings.Join(rest, " "))
			}
			topic.InitDefaultHelpFlag()
			return topic.Help()
		},
	}
}

// plainUsage is cobra's usage text, less the values that pflag offers for every switch.
func plainUsage(cmd *cobra.Command) error {
	out := cmd.OutOrStderr()
	var text strings.Builder
	cmd.SetOut(&text)
	defer cmd.SetOut(out)
	if err := new(cobra.Command).UsageFunc()(cmd); err != nil {
		return err
	}
	const values = "[=true|false]"
	_, err := io.WriteString(out, strings.ReplaceAll(text.String(), values, strings.Repeat(" ", len(values))))
	return err
}

func usageHint(cmd *cobra.Command) string {
	hint := fmt.Sprintf("Run '%s --help' for more.", cmd.CommandPath())
	if cmd.HasSubCommands() {
		return hint
	}
	return "Usage: " + cmd.UseLine() + "\n" + hint
}

// asksForJSON finds --json in a command line that pflag gave up on part of the way through.
func asksForJSON(cmd *cobra.Command, args []string) (asks bool) {
	words := strings.Count(cmd.CommandPath(), " ")
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		name, value, hasValue := strings.Cut(args[i], "=")
		switch {
		case name == "--json":
			on, _ := strconv.ParseBool(value) // a bad value is itself the usage error
			asks = on || !hasValue
		case !strings.HasPrefix(name, "-"):
			if words--; words < -1 && runsGuestCommand(cmd) {
				return asks
			}
		case !hasValue && takesNextWord(cmd.Flags(), name):
			i++
		}
	}
	return asks
}

func takesNextWord(flags *pflag.FlagSet, word string) bool {
	if name, long := strings.CutPrefix(word, "--"); long {
		flag := flags.Lookup(name)
		return flag != nil && flag.NoOptDefVal == ""
	}
	for i := 1; i < len(word); i++ {
		if flag := flags.ShorthandLookup(word[i : i+1]); flag != nil && flag.NoOptDefVal == "" {
			return i == len(word)-1
		}
	}
	return false
}

// unknownCommand prefers a command that has that very name, in any group, to one that is only spelt like it.
func unknownCommand(parent *cobra.Command, name string) error {
	guesses := commandsNamed(parent.Root(), name)
	if guesses == nil {
		for _, similar := range parent.SuggestionsFor(name) {
			guesses = append(guesses, parent.CommandPath()+" "+similar)
		}
	}
	return usagef("unknown command %q%s", name, didYouMean(guesses))
}

func commandsNamed(group *cobra.Command, name string) (paths []string) {
	for _, sub := range group.Commands() {
		if sub.Name() == name || sub.HasAlias(name) {
			paths = append(paths, sub.CommandPath())
		}
		paths = append(paths, commandsNamed(sub, name)...)
	}
	// Sandboxes are what most commands are about.
	slices.SortStableFunc(paths, func(a, b string) int {
		return cmp.Compare(strings.Count(b, " sandbox "), strings.Count(a, " sandbox "))
	})
	return paths
}

// flagError blames a wrong command, if there is one, and not the flags that were meant for the right one.
func flagError(cmd *cobra.Command, err error) error {
	if words := cmd.Flags().Args(); cmd.HasSubCommands() && len(words) > 0 {
		return unknownCommand(cmd, words[0])
	}
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return usagef("%w", err)
	}
	name := cmp.Or(unknown.GetSpecifiedShortnames(), unknown.GetSpecifiedName())
	return usagef("%w%s", err, didYouMean(similarFlags(cmd, name)))
}

// similarFlags has cobra judge flags as it does commands.
func similarFlags(cmd *cobra.Command, name string) (guesses []string) {
	names := &cobra.Command{SuggestionsMinimumDistance: min(2, len(name)/3)}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names.AddCommand(&cobra.Command{Use: flag.Name, Run: func(*cobra.Command, []string) {}})
		}
	})
	for _, similar := range names.SuggestionsFor(name) {
		guesses = append(guesses, "--"+similar)
	}
	return guesses
}

func didYouMean(guesses []string) string {
	if guesses == nil {
		return ""
	}
	for i, guess := range guesses {
		guesses[i] = strconv.Quote(guess)
	}
	return "; did you mean " + strings.Join(guesses, " or ") + "?"
}
