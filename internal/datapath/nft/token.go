package nft

import (
	"encoding/binary"
	"math/bits"

	"github.com/evenkeel-lb/evenkeel/internal/datapath"
)

// A token is everything that the rules need to know about a route:
//
//	bit    31  the table
//	bits 30-8  the pool
//	bits  7-5  the origins to masquerade
//	bits  4-0  the action
//
// It travels from rule to rule in the packet's priority. The mark would do
// too, but CNIs own most of its bits, while the kernel resets the priority of
// a forwarded packet anyway.
type token uint32

const (
	secondaryBit    = 1 << 31
	poolShift       = 8
	poolMask        = 0xffffff << poolShift
	masqueradeShift = 5
	actionMask      = 1<<masqueradeShift - 1

	// Action k below drawClasses draws among the first 2^k slots of the pool.
	// The last class has room for datapath.MaxBackends.
	drawClasses  = 16
	actionRefuse = drawClasses
	actionDrop   = drawClasses + 1
)

// poolID is a token with only the pool's bits set.
type poolID = token

func newToken(pool poolID, backends int, route datapath.Route) token {
	t := pool | token(route.Masquerade)<<masqueradeShift
	switch {
	case backends > 0:
		return t | token(drawClass(backends))
	case route.DropIfEmpty:
		return t | actionDrop
	}
	return t | actionRefuse
}

func drawClass(backends int) int { return bits.Len(uint(backends - 1)) }

func (t token) bytes() []byte { return native32(uint32(t)) }

func native16(v uint16) []byte { return binary.NativeEndian.AppendUint16(nil, v) }

func native32(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
