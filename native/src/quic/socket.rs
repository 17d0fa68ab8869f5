//! The system calls: a UDP socket with GSO and GRO.

use std::io::{self, IoSliceMut};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{mem, ptr};

use quinn_proto::Transmit;
use quinn_udp::{EcnCodepoint, RecvMeta, UdpSocketState};

use crate::net::bell::Bell;

/// The most that one system call may send, as one datagram or as several.
pub const BATCH_BYTES: usize = 65_000;
pub const MAX_DATAGRAM_BYTES: usize = BATCH_BYTES / 2;

pub struct Socket {
    udp: UdpSocket,
    state: UdpSocketState,
}

impl Socket {
    pub fn new(udp: UdpSocket) -> io::Result<Self> {
        Ok(Self { state: UdpSocketState::new((&udp).into())?, udp })
    }

    pub fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    pub fn max_segments(&self) -> usize {
        self.state.max_gso_segments()
    }

    /// False if the socket is full. Any other failure is a lost packet, which QUIC repairs.
    pub fn send(&self, transmit: &Transmit, bytes: &[u8]) -> bool {
        let transmit = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents: &bytes[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        let send = || self.state.try_send((&self.udp).into(), &transmit);
        // The first error may be news of an earlier datagram, to another peer.
        !send().or_else(|_| send()).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// How many of `buffers` were filled.
    pub fn receive(&self, buffers: &mut [IoSliceMut<'_>], meta: &mut [RecvMeta]) -> usize {
        self.state.recv((&self.udp).into(), buffers, meta).unwrap_or(0)
    }

    /// Empties the error queue, and returns the peers whose host said that nothing listens there.
    pub fn refusals(&self) -> Vec<SocketAddr> {
        let mut refused = Vec::new();
        loop {
            // SAFETY: zeroes are valid for these C structs, and the kernel stays within the
            // lengths that it is given.
            unsafe {
                let mut name: libc::sockaddr_storage = mem::zeroed();
                let mut control = [0u64; 64];
                let mut message: libc::msghdr = mem::zeroed();
                message.msg_name = (&raw mut name).cast();
                message.msg_namelen = size_of_val(&name) as _;
                message.msg_control = control.as_mut_ptr().cast();
                message.msg_controllen = size_of_val(&control) as _;
                if libc::recvmsg(self.udp.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) < 0 {
                    return refused;
                }
                if queued_errno(&message) == Some(libc::ECONNREFUSED) {
                    refused.push(socket_address(&name));
                }
            }
        }
    }

    /// Sleeps until there is something to do. Returns whether the error queue needs emptying.
    pub fn wait(&self, bell: &Bell, for_room: bool, timeout: Option<Duration>) -> bool {
        let events = libc::POLLIN | if for_room { libc::POLLOUT } else { 0 };
        let mut watched = [
            libc::pollfd { fd: self.udp.as_raw_fd(), events, revents: 0 },
            libc::pollfd { fd: bell.fileno(), events: libc::POLLIN, revents: 0 },
        ];
        let timeout = timeout.map(|left| libc::timespec {
            tv_sec: left.as_secs() as _,
            tv_nsec: left.subsec_nanos() as _,
        });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: both pointers outlive the call. An interrupted call is an early wake-up.
        unsafe { libc::ppoll(watched.as_mut_ptr(), 2, timeout, ptr::null()) };
        if watched[1].revents != 0 {
            bell.clear();
        }
        watched[0].revents & libc::POLLERR != 0
    }
}

/// # Safety
/// `message` must have been filled by `recvmsg`.
unsafe fn queued_errno(message: &libc::msghdr) -> Option<i32> {
    let reports = [(libc::SOL_IP, libc::IP_RECVERR), (libc::SOL_IPV6, libc::IPV6_RECVERR)];
    unsafe {
        let mut header = libc::CMSG_FIRSTHDR(message).as_ref()?;
        while !reports.contains(&(header.cmsg_level, header.cmsg_type)) {
            header = libc::CMSG_NXTHDR(message, header).as_ref()?;
        }
        let report = libc::CMSG_DATA(header).cast::<libc::sock_extended_err>().read_unaligned();
        Some(report.ee_errno as i32)
    }
}

fn socket_address(name: &libc::sockaddr_storage) -> SocketAddr {
    // SAFETY: the storage is large enough, and aligned, for either family.
    if i32::from(name.ss_family) == libc::AF_INET {
        let v4 = unsafe { &*ptr::from_ref(name).cast::<libc::sockaddr_in>() };
        (v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into()
    } else {
        let v6 = unsafe { &*ptr::from_ref(name).cast::<libc::sockaddr_in6>() };
        (v6.sin6_addr.s6_addr, u16::from_be(v6.sin6_port)).into()
    }
}

/// The largest UDP payload that the route to `peer` takes. Nothing is sent to find it.
pub fn largest_datagram(peer: SocketAddr) -> Option<u16> {
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    let (probe, level, option, headers) = if peer.is_ipv4() {
        (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)), libc::SOL_IP, libc::IP_MTU, 28)
    } else {
        (UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)), libc::SOL_IPV6, libc::IPV6_MTU, 48)
    };
    let probe = probe.ok()?;
    probe.connect(peer).ok()?;
    let mut mtu: libc::c_int = 0;
    let mut length = size_of_val(&mtu) as libc::socklen_t;
    // SAFETY: `length` is the size of `mtu`.
    let status = unsafe {
        libc::getsockopt(probe.as_raw_fd(), level, option, (&raw mut mtu).cast(), &mut length)
    };
    (status == 0).then(|| (mtu - headers).clamp(1200, MAX_DATAGRAM_BYTES as i32) as u16)
}
