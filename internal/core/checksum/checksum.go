// Package checksum computes that of RFC 1071, for the few packets that evenkeel makes itself.
package checksum

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// Of takes data of even length.
func Of(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	sum = sum>>16 + sum&0xffff
	return ^uint16(sum + sum>>16)
}

// OfSegment is for TCP, UDP or ICMPv6. The pseudo-headers of both families add up to the same.
// It is zero if the segment has the right checksum already.
func OfSegment(from, to netip.Addr, protocol byte, segment []byte) uint16 {
	length := binary.BigEndian.AppendUint16(nil, uint16(len(segment)))
	return Of(slices.Concat(from.AsSlice(), to.AsSlice(), []byte{0, protocol}, length, segment))
}
