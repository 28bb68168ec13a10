package l2

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/evenkeel-lb/evenkeel/internal/core/checksum"
)

// ndpProtocol is RFC 4861. It handles whole IPv6 packets, because the kernel
// gives an ICMPv6 socket no unicast solicitation for an address that is not local.
//
// That rules out the sockets of mdlayher/ndp. Its parser neither sees the IPv6
// header nor verifies the checksum, which are most of this file. It also decodes
// routers' options in any message, and rejects the message if one is malformed,
// where RFC 4861 says to ignore them.
type ndpProtocol struct{}

const (
	ipv6HeaderLength    = 40
	payloadLengthOffset = 4
	nextHeaderOffset    = 6
	hopLimitOffset      = 7
	sourceOffset        = 8
	destinationOffset   = 24
	// onLinkHopLimit proves that no router has passed the packet on.
	onLinkHopLimit = 255

	neighbourSolicitation  = 135
	neighbourAdvertisement = 136
	ndpHeaderLength        = 24
	typeOffset             = 0
	codeOffset             = 1
	checksumOffset         = 2
	flagsOffset            = 4
	targetOffset           = 8
	flagSolicited          = 0x40
	flagOverride           = 0x20
	optionSourceMAC        = 1
	optionTargetMAC        = 2
	optionUnit             = 8
)

var allNodesMAC = net.HardwareAddr{0x33, 0x33, 0, 0, 0, 1}

func (ndpProtocol) etherType() int { return unix.ETH_P_IPV6 }

func (ndpProtocol) filter() []bpf.Instruction {
	return []bpf.Instruction{
		bpf.LoadAbsolute{Off: nextHeaderOffset, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpNotEqual, Val: unix.IPPROTO_ICMPV6, SkipTrue: 3},
		bpf.LoadAbsolute{Off: ipv6HeaderLength, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: neighbourSolicitation, SkipTrue: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: neighbourAdvertisement, SkipTrue: 1},
		dropFrame,
		keepFrame,
	}
}

func (ndpProtocol) announce(ip netip.Addr, mac net.HardwareAddr) []frame {
	return []frame{{allNodesMAC, advertisement(ip, mac, netip.IPv6LinkLocalAllNodes(), flagOverride)}}
}

// probe is the duplicate address detection of RFC 4862.
func (ndpProtocol) probe(ip netip.Addr, _ net.HardwareAddr) frame {
	group := solicitedNodeGroup(ip)
	body := slices.Concat([]byte{neighbourSolicitation, 0, 0, 0, 0, 0, 0, 0}, ip.AsSlice())
	// A group's MAC is 33:33 and the last four bytes of its address (RFC 2464).
	groupMAC := slices.Concat(allNodesMAC[:2], group.AsSlice()[12:])
	return frame{groupMAC, icmpPacket(netip.IPv6Unspecified(), group, body)}
}

func (p ndpProtocol) answer(question message, mac net.HardwareAddr) frame {
	if question.claimed.IsUnspecified() {
		// Duplicate address detection: the asker has no address to be answered at.
		return p.announce(question.sought, mac)[0]
	}
	return frame{question.sender, advertisement(question.sought, mac, question.claimed, flagSolicited|flagOverride)}
}

func (ndpProtocol) parse(f frame) message {
	packet := f.payload
	if len(packet) < ipv6HeaderLength {
		return message{}
	}
	if packet[nextHeaderOffset] != unix.IPPROTO_ICMPV6 || packet[hopLimitOffset] != onLinkHopLimit {
		return message{}
	}
	end := ipv6HeaderLength + int(binary.BigEndian.Uint16(packet[payloadLengthOffset:]))
	if end < ipv6HeaderLength+ndpHeaderLength || end > len(packet) {
		return message{}
	}
	source, destination := addressAt(packet, sourceOffset), addressAt(packet, destinationOffset)
	body := packet[ipv6HeaderLength:end]
	sender, wellFormed := macInOptions(body[ndpHeaderLength:], f.neighbour)
	if !wellFormed || body[codeOffset] != 0 || source.IsMulticast() || checksum.OfSegment(source, destination, unix.IPPROTO_ICMPV6, body) != 0 {
		return message{}
	}
	switch target := addressAt(body, targetOffset); body[typeOffset] {
	case neighbourSolicitation:
		return message{sender: sender, claimed: source, sought: target}
	case neighbourAdvertisement:
		return message{sender: sender, claimed: target, yielding: body[flagsOffset]&flagOverride == 0}
	}
	return message{}
}

func addressAt(b []byte, offset int) netip.Addr { return netip.AddrFrom16([16]byte(b[offset:])) }

// macInOptions falls back on the frame's source, as unicast messages may leave the option out.
func macInOptions(options []byte, frameSource net.HardwareAddr) (mac net.HardwareAddr, wellFormed bool) {
	mac = frameSource
	for len(options) >= optionUnit {
		kind, length := options[0], int(options[1])*optionUnit
		if length == 0 || length > len(options) {
			return nil, false
		}
		if kind == optionSourceMAC || kind == optionTargetMAC {
			mac = options[2 : 2+macLength]
		}
		options = options[length:]
	}
	return mac, len(options) == 0
}

func advertisement(ip netip.Addr, mac net.HardwareAddr, to netip.Addr, flags byte) []byte {
	return icmpPacket(ip, to, slices.Concat(
		[]byte{neighbourAdvertisement, 0, 0, 0, flags, 0, 0, 0}, ip.AsSlice(), []byte{optionTargetMAC, 1}, mac))
}

// icmpPacket fills in the body's checksum, and puts an IPv6 header before it.
func icmpPacket(source, destination netip.Addr, body []byte) []byte {
	binary.BigEndian.PutUint16(body[checksumOffset:], checksum.OfSegment(source, destination, unix.IPPROTO_ICMPV6, body))
	header := []byte{6 << 4, 0, 0, 0, byte(len(body) >> 8), byte(len(body)), unix.IPPROTO_ICMPV6, onLinkHopLimit}
	return slices.Concat(header, source.AsSlice(), destination.AsSlice(), body)
}

// solicitedNodeGroup is where multicast solicitations for an address go.
func solicitedNodeGroup(ip netip.Addr) netip.Addr {
	b := ip.As16()
	return netip.AddrFrom16([16]byte{0: 0xff, 1: 0x02, 11: 0x01, 12: 0xff, 13: b[13], 14: b[14], 15: b[15]})
}
