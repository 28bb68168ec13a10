package network

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"
)

// A SYN that gets no answer is sent again every synGap, until Linux would give up.
const (
	synGap      = time.Second
	synAttempts = 127
)

type listener struct {
	waiter
	process  *Process
	address  netip.AddrPort
	isShared bool
	isClosed bool
	backlog  []*stream
}

// Listen listens for TCP.
func (p *Process) Listen(_ context.Context, _, address string) (net.Listener, error) {
	return p.listen(address, false)
}

// ListenShared is Listen with SO_REUSEPORT. The listeners of one port get connections in turn.
func (p *Process) ListenShared(_ context.Context, _, address string) (net.Listener, error) {
	return p.listen(address, true)
}

func (p *Process) listen(text string, isShared bool) (net.Listener, error) {
	address, err := parseAddress(text)
	if err != nil {
		return nil, err
	}
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	if p.isKilled {
		return nil, opError("listen", "tcp", net.ErrClosed)
	}
	address, err = p.host.bindLocked(address)
	if err != nil {
		return nil, opError("listen", "tcp", err)
	}
	for _, other := range p.host.listeners[address.Port()] {
		overlaps := accepts(other.address, address.Addr()) || accepts(address, other.address.Addr())
		if overlaps && (!isShared || !other.isShared) {
			return nil, opError("listen", "tcp", syscall.EADDRINUSE)
		}
	}
	l := &listener{process: p, address: address, isShared: isShared}
	l.changed.L = &p.network.mu
	p.host.listeners[address.Port()] = append(p.host.listeners[address.Port()], l)
	p.ownLocked(l)
	return l, nil
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.address) }

func (l *listener) Accept() (net.Conn, error) {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	if err := l.awaitLocked(func() bool { return l.isClosed || len(l.backlog) > 0 }); err != nil {
		return nil, opError("accept", "tcp", err)
	}
	if l.isClosed {
		return nil, opError("accept", "tcp", net.ErrClosed)
	}
	s := l.backlog[0]
	l.backlog = l.backlog[1:]
	return s, nil
}

func (l *listener) Close() error {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	l.closeLocked()
	return nil
}

func (l *listener) closeLocked() {
	listeners, port := l.process.host.listeners, l.address.Port()
	listeners[port] = slices.DeleteFunc(listeners[port], func(other *listener) bool { return other == l })
	if len(listeners[port]) == 0 {
		delete(listeners, port)
	}
	for _, s := range l.backlog {
		s.closeLocked()
	}
	l.isClosed, l.backlog = true, nil
	delete(l.process.sockets, l)
	l.changed.Broadcast()
}

// nextListenerLocked is nil if nothing listens on the address.
func (h *Host) nextListenerLocked(to netip.AddrPort) *listener {
	listeners := h.listeners[to.Port()]
	i := slices.IndexFunc(listeners, func(l *listener) bool { return accepts(l.address, to.Addr()) })
	if i < 0 {
		return nil
	}
	l := listeners[i]
	h.listeners[to.Port()] = append(slices.Delete(listeners, i, i+1), l)
	return l
}

// syn waits for the target's answer. If the port is open and accepted is not nil, it calls that
// under the lock, with a nil listener for a port that is open without one.
func (p *Process) syn(ctx context.Context, to netip.AddrPort, accepted func(*Host, *listener)) error {
	for range synAttempts {
		if err := ctx.Err(); err != nil {
			return err
		}
		if isAnswered, err := p.synOnce(to, accepted); isAnswered {
			return err
		}
		if err := sleep(ctx, synGap); err != nil {
			return err
		}
	}
	return syscall.ETIMEDOUT
}

func (p *Process) synOnce(to netip.AddrPort, accepted func(*Host, *listener)) (isAnswered bool, err error) {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	target := p.host.routeLocked(to.Addr())
	switch {
	case p.isKilled:
		return true, net.ErrClosed
	case !p.host.sourceFor(to.Addr()).IsValid():
		return true, syscall.ENETUNREACH
	case !p.network.passesBothWaysLocked(p.host, target) || target.blockedPorts[to.Port()]:
		return false, nil
	}
	l := target.nextListenerLocked(to)
	if l == nil && target.openPorts[to.Port()] == 0 {
		return true, syscall.ECONNREFUSED
	}
	if accepted != nil {
		accepted(target, l)
	}
	return true, nil
}

// DialRedirected connects by TCP to one address, as if a NAT rule had sent it there from the original.
func (p *Process) DialRedirected(ctx context.Context, original, to netip.AddrPort) (net.Conn, error) {
	return p.dialStream(ctx, 0, original, to)
}

// Original gives the address that was dialled for an accepted connection. It is false for another network's.
func Original(conn net.Conn) (netip.AddrPort, bool) {
	if s, ok := conn.(*stream); ok {
		return s.original, true
	}
	return netip.AddrPort{}, false
}

func (p *Process) dialStream(ctx context.Context, sourcePort uint16, original, to netip.AddrPort) (net.Conn, error) {
	var client *stream
	err := p.syn(ctx, to, func(target *Host, l *listener) {
		if sourcePort == 0 {
			sourcePort = p.host.freePortLocked()
		}
		from := netip.AddrPortFrom(p.host.sourceFor(to.Addr()), sourcePort)
		client = p.newStreamLocked(from, original)
		if l == nil {
			fmt.Fprintf(&client.received, "HTTP/1.1 %d \r\nContent-Length: 0\r\n\r\n", target.openPorts[to.Port()])
			client.hasEOF = true
			return
		}
		server := l.process.newStreamLocked(to, from)
		client.peer, server.peer, server.original = server, client, original
		l.backlog = append(l.backlog, server)
		l.changed.Broadcast()
	})
	if err != nil {
		return nil, opError("dial", "tcp", err)
	}
	return client, nil
}

// stream is one end of a TCP connection. Its buffers have no limit, so a write never waits.
type stream struct {
	waiter
	process                 *Process
	local, remote, original netip.AddrPort
	// peer is nil if the other end is a port that is open without a listener.
	peer *stream

	// unsent waits for a path to the peer.
	unsent, received bytes.Buffer
	// hasEOF is true once the peer's close has arrived.
	isClosed, hasEOF bool
}

func (p *Process) newStreamLocked(local, remote netip.AddrPort) *stream {
	s := &stream{process: p, local: local, remote: remote}
	s.changed.L = &p.network.mu
	p.ownLocked(s)
	return s
}

func (s *stream) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(s.local) }
func (s *stream) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(s.remote) }

func (s *stream) Read(buffer []byte) (int, error) {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	err := s.awaitLocked(func() bool { return s.isClosed || s.hasEOF || s.received.Len() > 0 })
	switch {
	case s.isClosed:
		return 0, opError("read", "tcp", net.ErrClosed)
	case err != nil:
		return 0, opError("read", "tcp", err)
	case s.received.Len() == 0:
		return 0, io.EOF
	}
	return s.received.Read(buffer)
}

func (s *stream) Write(data []byte) (int, error) {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	switch {
	case s.isClosed:
		return 0, opError("write", "tcp", net.ErrClosed)
	case hasPassed(s.writeDeadline):
		return 0, opError("write", "tcp", os.ErrDeadlineExceeded)
	case s.peer == nil:
		return len(data), nil
	case s.hasEOF:
		return 0, opError("write", "tcp", syscall.EPIPE)
	}
	s.unsent.Write(data)
	s.flushLocked()
	return len(data), nil
}

func (s *stream) Close() error {
	s.changed.L.Lock()
	defer s.changed.L.Unlock()
	s.closeLocked()
	return nil
}

func (s *stream) closeLocked() {
	s.isClosed = true
	delete(s.process.sockets, s)
	s.changed.Broadcast()
	if s.peer != nil {
		s.flushLocked()
	}
}

// flushLocked delivers what is unsent, and the close, or leaves that for when the paths next change.
func (s *stream) flushLocked() {
	n, peer := s.process.network, s.peer
	if !peer.isClosed && !n.passesLocked(s.process.host, peer.process.host) {
		n.stalled[s] = true
		return
	}
	delete(n.stalled, s)
	peer.received.Write(s.unsent.Bytes())
	s.unsent.Reset()
	peer.hasEOF = s.isClosed
	peer.changed.Broadcast()
}
