package secret

import (
	"encoding/base64"
	"net/http"
	"slices"
	"strings"
)

// maxUses bounds how often one request can have a value put in, and so how far a guest can make it grow.
const maxUses = 16

// Placeholder is what a guest has in place of a secret. It is the same in every home, and is itself no secret.
func Placeholder(name string) string { return "kosa8-secret-" + name + "-placeholder" }

// Covers reports whether any of the granted secrets may go to HOST:PORT.
func (s *Store) Covers(granted []string, host string) bool {
	secrets := s.current.Load().Secrets
	return slices.ContainsFunc(granted, func(name string) bool { return slices.Contains(secrets[name].Hosts, host) })
}

// Inject replaces the placeholders of those granted secrets that may go to HOST:PORT with their present values.
func (s *Store) Inject(granted []string, host string, header http.Header) {
	secrets, uses := s.current.Load().Secrets, maxUses
	fill := func(text string) string {
		for _, name := range granted {
			if e := secrets[name]; slices.Contains(e.Hosts, host) {
				count := min(strings.Count(text, Placeholder(name)), uses)
				text, uses = strings.Replace(text, Placeholder(name), e.Value, count), uses-count
			}
		}
		return text
	}
	for _, values := range header {
		for i, value := range values {
			scheme, encoded, _ := strings.Cut(value, " ")
			login, err := base64.StdEncoding.DecodeString(strings.TrimSpace(encoded))
			if !strings.EqualFold(scheme, "Basic") || err != nil {
				values[i] = fill(value)
			} else if filled := fill(string(login)); filled != string(login) {
				values[i] = scheme + " " + base64.StdEncoding.EncodeToString([]byte(filled))
			}
		}
	}
}
