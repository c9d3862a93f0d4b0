package cli

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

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
	return usagef("%w%s", err, didYouMean(similarFlags(cmd, cmp.Or(unknown.GetSpecifiedShortnames(), unknown.GetSpecifiedName()))))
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
