package cli

import (
	"errors"
	"io"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/kosa8-vmm/kosa8/internal/base/fault"
	"github.com/kosa8-vmm/kosa8/internal/base/textfile"
	"github.com/kosa8-vmm/kosa8/internal/base/units"
)

// valueFlag defines a flag that parse turns into a T. The usage text gives the default.
func valueFlag[T any](flags *pflag.FlagSet, target *T, name, short, usage string, parse func(string) (T, error)) {
	flags.FuncP(name, short, usage, func(text string) (err error) {
		*target, err = parse(text)
		return err
	})
}

// listFlag is valueFlag for a flag that may be repeated.
func listFlag[T any](flags *pflag.FlagSet, target *[]T, name, short, usage string, parse func(string) (T, error)) {
	flags.FuncP(name, short, usage+" (repeatable)", func(text string) error {
		value, err := parse(text)
		*target = append(*target, value)
		return err
	})
}

// parseText refuses an empty value, which is mostly an unset shell variable and would silently mean the default.
func parseText(text string) (string, error) {
	if strings.TrimSpace(text) == "" {
		return "", errors.New("it is empty")
	}
	return text, nil
}

func parseCount(text string) (int, error) {
	count, err := strconv.Atoi(text)
	if err != nil || count < 1 {
		return 0, errors.New("give a whole number, 1 or more")
	}
	return count, nil
}

func parseSize(text string) (int64, error) {
	size, err := units.ParseSize(text)
	if err == nil && size == 0 {
		return 0, errors.New("give a size above 0, such as 2G")
	}
	return size, err
}

// parseDuration also takes a bare number as seconds, as timeout(1) does, and days.
func parseDuration(text string) (time.Duration, error) {
	number, scale := text, time.Duration(1)
	if days, ok := strings.CutSuffix(text, "d"); ok && isDecimal(days) {
		number, scale = days+"h", 24
	} else if isDecimal(text) {
		number += "s"
	}
	d, err := time.ParseDuration(number)
	if err != nil || d <= 0 || d > math.MaxInt64/scale {
		return 0, errors.New("give a duration above 0, such as 90s, 2m or 1h30m")
	}
	return d * scale, nil
}

func isDecimal(text string) bool { return strings.Trim(text, "0123456789.") == "" }

// environment collects -e and --env-file.
type environment struct{ assignments, files []string }

func (e *environment) register(flags *pflag.FlagSet, scope string) {
	listFlag(flags, &e.assignments, "env", "e", "set `K=V` "+scope+"; K alone passes your own value", parseText)
	listFlag(flags, &e.files, "env-file", "", "read variables from `FILE`; -e wins over it", parseText)
}

func (e *environment) resolve() (env []string, _ error) {
	for _, name := range e.files {
		variables, err := parseFile(name, func(name string, r io.Reader) ([]string, error) {
			return textfile.ParseEnv(name, r, os.LookupEnv)
		})
		if err != nil {
			return nil, err
		}
		env = append(env, variables...)
	}
	for _, assignment := range e.assignments {
		name, _, assigned := strings.Cut(assignment, "=")
		if name == "" { // not quoted, since the value may be a secret
			return nil, usagef("-e needs a name before the =")
		} else if assigned {
			env = append(env, assignment)
		} else if value, set := os.LookupEnv(name); set {
			env = append(env, name+"="+value)
		}
	}
	return env, nil
}

func parseFile(name string, parse func(name string, r io.Reader) ([]string, error)) ([]string, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, fileError(err)
	}
	defer file.Close()
	return parse(name, file)
}

// fileError gives a code to the failure of a file that the user named.
func fileError(err error) error { return fault.New(fault.CodeOfFile(err, fault.Invalid), "%w", err) }
