package secret

import (
	"bytes"
	"errors"
	"testing"
)

func TestAParcelHasTheAuthorityAndOnlyTheGrantedSecrets(t *testing.T) {
	dir := t.TempDir()
	home, err := Open(dir)
	for _, name := range []string{"GRANTED", "OTHER"} {
		_, failed := home.Set(name, "value of "+name, []string{"example.com"})
		err = errors.Join(err, failed)
	}
	parcel, unpacked := Pack(dir, []string{"GRANTED", "WITHDRAWN"})
	if err != nil || unpacked != nil || len(parcel.Secrets) != 1 || parcel.Secrets[0].Value != "value of GRANTED" {
		t.Fatalf("got %v, %v and %v", parcel.Secrets, err, unpacked)
	}
	ours, _ := home.Authority()
	for same, parcel := range map[bool]Parcel{true: parcel, false: {}} {
		dir := t.TempDir()
		err := Unpack(dir, parcel)
		pod, unopened := Open(dir)
		theirs, missing := pod.Authority()
		if err := errors.Join(err, unopened, missing); err != nil || bytes.Equal(ours, theirs) != same {
			t.Errorf("with %d secrets: %v", len(parcel.Secrets), err)
		}
	}
}
