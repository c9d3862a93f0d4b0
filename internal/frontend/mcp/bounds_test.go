package mcp

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/kosa8-vmm/kosa8/client"
)

// Following next_offset gives back the whole file, and text stays text wherever the parts end.
func FuzzReadInParts(f *testing.F) {
	f.Add([]byte("aé€😀😀€é"), uint8(0), uint8(2))
	f.Add([]byte("12345678"), uint8(0), uint8(3))
	f.Add([]byte("\x00\xff\xe2\x82text\xf0"), uint8(1), uint8(0))
	f.Fuzz(func(t *testing.T, file []byte, extra, chunk uint8) {
		limit := utf8.UTFMax + int(extra)
		var got []byte
		for out := (readOutput{Truncated: true}); out.Truncated; {
			part := &window{skip: out.NextOffset, limit: limit}
			for piece := range slices.Chunk(file, int(chunk)+1) {
				if _, err := part.Write(piece); err != nil {
					break
				}
			}
			out = present(part, out.NextOffset)
			data := []byte(out.Content)
			if out.Encoding == "base64" {
				data, _ = base64.StdEncoding.DecodeString(out.Content)
				if utf8.Valid(file) && !slices.Contains(file, 0) {
					t.Fatalf("text came back as base64 before byte %d", out.NextOffset)
				}
			}
			if len(data) > limit || len(data) == 0 && len(file) > 0 {
				t.Fatalf("a part has %d bytes", len(data))
			}
			got = append(got, data...)
		}
		if !bytes.Equal(got, file) {
			t.Fatalf("got %q", got)
		}
	})
}

func TestAnExploreIsBoundedAndSaysSo(t *testing.T) {
	noisy := client.Outcome{
		StdoutTail:   strings.Repeat("€", daemonTail/3),
		StderrTail:   strings.Repeat("e", daemonTail-100),
		Error:        strings.Repeat("é", 9000),
		FilesChanged: slices.Repeat([]client.Change{{Path: strings.Repeat("p", 100), Change: "added"}}, 200),
	}
	for _, branches := range []int{2, 16, 256} {
		out := summarize(noisy, branches)
		text, _ := json.Marshal(out)
		if size := len(text) * branches; size > 128<<10 {
			t.Errorf("%d branches take %d bytes", branches, size)
		}
		if !out.OutputTruncated || !out.FilesTruncated || !strings.HasSuffix(out.Error, "é [cut]") ||
			!strings.HasPrefix(out.StdoutTail, "€") {
			t.Errorf("%d branches: %.300s", branches, text)
		}
	}
	if out := summarize(
		client.Outcome{StdoutTail: "ok\n"},
		256,
	); out.OutputTruncated || out.FilesTruncated ||
		out.StdoutTail != "ok\n" {
		t.Errorf("a quiet branch was cut: %+v", out)
	}
}

func TestNoLimitRoundsToNone(t *testing.T) {
	if seconds(1e-30) <= 0 || seconds(1e30) <= 0 || seconds(-1e-30) >= 0 || seconds(0) != 0 ||
		seconds(1.5) != 1500*time.Millisecond {
		t.Fatal(seconds(1e-30), seconds(1e30), seconds(-1e-30), seconds(0), seconds(1.5))
	}
}

func TestAWindowOfLinesIsTheSameHoweverTheFileArrives(t *testing.T) {
	const file = "one\ntwo\r\n\nfour\nfive"
	for _, c := range []struct {
		skip, most, limit int
		want              string
		more              bool
	}{
		{0, 1, 99, "one\n", true}, {1, 2, 99, "two\r\n\n", true}, {3, 0, 99, "four\nfive", false},
		{4, 1, 99, "five", false}, {3, 2, 6, "four\nf", true},
	} {
		for size := 1; size <= len(file); size++ {
			w := &window{skipLines: c.skip, maxLines: c.most, limit: c.limit}
			for part := range slices.Chunk([]byte(file), size) {
				if _, err := w.Write(part); err != nil {
					break
				}
			}
			if string(w.data) != c.want || w.full != c.more || !strings.HasPrefix(file[w.skippedForLines:], c.want) {
				t.Fatalf("%+v in parts of %d: got %+v", c, size, w)
			}
		}
	}
}
