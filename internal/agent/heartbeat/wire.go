package heartbeat

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
)

// A datagram is a header, optionally a state, and an HMAC-SHA256 of both.
// Readers ignore flags that they do not know, and bytes after the state.

const (
	wireVersion = 1
	// These keep a state within one datagram. The opinions that are left out are the best, which change nothing.
	maxClaims   = 2000
	maxOpinions = 700
	maxDatagram = 1 << 16
)

const (
	// flagWatching asks for heartbeats in return.
	flagWatching = 1 << iota
	flagReady
	flagResigned
	flagIsolated
	flagState
	// flagHurried promises a heartbeat in every tick.
	flagHurried
)

// stamp names a moment in one process's life.
type stamp struct{ Session, Tick uint64 }

type header struct {
	Version, Flags uint8
	From, To       [16]byte
	Stamp          stamp
	// Sequence orders one session's datagrams.
	Sequence uint64
	// Echo is the receiver's latest stamp, which proves that this is no replay.
	Echo stamp
	// StateVersion is that of the sender's state, and Has that of the receiver's which it holds.
	StateVersion, Has uint64
}

// state is what an agent tells its peers when it changes.
type state struct {
	claims   map[netip.Addr]int64
	opinions map[netip.Addr]Status
}

type entry[T int64 | Status] struct {
	Address [16]byte
	Value   T
}

type message struct {
	header
	state state
}

func sign(key, body []byte) []byte {
	mac := hmac.New(sha256.New, key)
	mac.Write(body)
	return mac.Sum(nil)
}

func appendEntries[T int64 | Status](b []byte, values map[netip.Addr]T, limit int) []byte {
	addresses := slices.SortedFunc(maps.Keys(values), func(a, b netip.Addr) int {
		return cmp.Or(cmp.Compare(values[a], values[b]), a.Compare(b))
	})
	entries := make([]entry[T], min(len(addresses), limit))
	for i := range entries {
		entries[i] = entry[T]{addresses[i].As16(), values[addresses[i]]}
	}
	b = binary.BigEndian.AppendUint16(b, uint16(len(entries)))
	b, _ = binary.Append(b, binary.BigEndian, entries) // The size is fixed.
	return b
}

func (m message) encode(key []byte) []byte {
	m.Version = wireVersion
	b, _ := binary.Append(nil, binary.BigEndian, m.header) // The size is fixed.
	if m.Flags&flagState != 0 {
		b = appendEntries(b, m.state.claims, maxClaims)
		b = appendEntries(b, m.state.opinions, maxOpinions)
	}
	return append(b, sign(key, b)...)
}

func readEntries[T int64 | Status](b []byte) (values map[netip.Addr]T, rest []byte, ok bool) {
	if len(b) < 2 {
		return nil, nil, false
	}
	entries := make([]entry[T], binary.BigEndian.Uint16(b))
	size, err := binary.Decode(b[2:], binary.BigEndian, entries)
	values = make(map[netip.Addr]T, len(entries))
	for _, e := range entries {
		values[netip.AddrFrom16(e.Address).Unmap()] = e.Value
	}
	return values, b[2+size:], err == nil
}

// decode reads nothing of a datagram until one of the keys has vouched for it.
func decode(datagram []byte, keys [][]byte) (m message, ok bool) {
	if len(datagram) < sha256.Size {
		return m, false
	}
	end := len(datagram) - sha256.Size
	body, signature := datagram[:end], datagram[end:]
	if !slices.ContainsFunc(keys, func(key []byte) bool { return hmac.Equal(sign(key, body), signature) }) {
		return m, false
	}
	size, err := binary.Decode(body, binary.BigEndian, &m.header)
	if err != nil || m.Version != wireVersion {
		return m, false
	}
	if m.Flags&flagState == 0 {
		return m, true
	}
	claims, rest, ok := readEntries[int64](body[size:])
	if !ok {
		return m, false
	}
	opinions, _, ok := readEntries[Status](rest)
	m.state = state{claims: claims, opinions: opinions}
	return m, ok
}
