//! The thread that moves packets. It never takes the GIL, and makes its calls outside the lock.

use std::io::{self, IoSliceMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;
use std::{array, mem};

use bytes::BytesMut;
use quinn_proto::Transmit;
use quinn_udp::RecvMeta;

use super::node::Node;
use super::slabs::{SLAB_WORTHY_BYTES, Slabs};
use super::socket::Socket;
use crate::net::bell::Bell;
use crate::net::lock;

const RECEIVE_BATCH: usize = 4;
/// How many links get a turn before the socket is read again.
const TURNS: usize = 4;

/// What Python's threads and the driver both reach.
pub struct Shared {
    node: Mutex<Node>,
    /// Held while waiting for `node`. Without it a busy driver could keep the event loop out.
    turnstile: Mutex<()>,
    pub python_bell: Bell,
    driver_bell: Bell,
    asleep: AtomicBool,
    stopping: AtomicBool,
}

impl Shared {
    pub fn new(node: Node) -> io::Result<Self> {
        Ok(Self {
            node: Mutex::new(node),
            turnstile: Mutex::default(),
            python_bell: Bell::new()?,
            driver_bell: Bell::new()?,
            asleep: false.into(),
            stopping: false.into(),
        })
    }

    /// Runs `action` under the lock, then wakes whichever side has been given something to do.
    pub fn with<T>(&self, action: impl FnOnce(&mut Node) -> T) -> T {
        let mut node = self.lock();
        let result = action(&mut node);
        let wake_python = node.mailbox.announce();
        let wake_driver = node.has_work() && self.asleep.swap(false, Ordering::Relaxed);
        drop(node);
        if wake_python {
            self.python_bell.ring();
        }
        if wake_driver {
            self.driver_bell.ring();
        }
        result
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Relaxed);
        self.driver_bell.ring();
    }

    fn lock(&self) -> MutexGuard<'_, Node> {
        let _next_in_line = lock(&self.turnstile);
        lock(&self.node)
    }
}

pub struct Driver<'a> {
    shared: &'a Shared,
    socket: Socket,
    slabs: Slabs,
    inbound: [BytesMut; RECEIVE_BATCH],
    outbound: Vec<u8>,
    /// Describes `outbound` while the socket has no room for it.
    unsent: Option<Transmit>,
}

impl<'a> Driver<'a> {
    pub fn new(shared: &'a Shared, socket: Socket) -> Self {
        let mut slabs = Slabs::default();
        let inbound = array::from_fn(|_| slabs.take());
        Self { shared, socket, slabs, inbound, outbound: Vec::new(), unsent: None }
    }

    pub fn run(mut self) {
        while !self.shared.stopping.load(Ordering::Relaxed) {
            // A bug that one peer triggers costs the open connections, and not the daemon.
            if catch_unwind(AssertUnwindSafe(|| self.step())).is_err() {
                self.shared.with(Node::reset);
            }
        }
        self.shared.with(|node| node.close("this node is stopping", |_| true));
        while self.transmit() {}
    }

    fn step(&mut self) {
        let more_to_receive = self.receive();
        let more_to_send = self.transmit();
        if !(more_to_receive || more_to_send) {
            self.sleep();
        }
    }

    /// Returns whether anything came.
    fn receive(&mut self) -> bool {
        let mut meta = [RecvMeta::default(); RECEIVE_BATCH];
        let mut buffers = self.inbound.each_mut().map(|slab| IoSliceMut::new(slab));
        let count = self.socket.receive(&mut buffers, &mut meta);
        for (slab, meta) in self.inbound.iter_mut().zip(&meta[..count]) {
            let joined = if meta.len < SLAB_WORTHY_BYTES {
                BytesMut::from(&slab[..meta.len])
            } else {
                let filled = mem::replace(slab, self.slabs.take());
                self.slabs.lend(filled, meta.len)
            };
            self.shared.with(|node| node.receive(Instant::now(), meta, joined));
        }
        count > 0
    }

    /// Returns whether more could be sent at once.
    fn transmit(&mut self) -> bool {
        let segments = self.socket.max_segments();
        for _ in 0..TURNS {
            let mut more = true;
            let transmit = self.unsent.take().or_else(|| {
                self.shared.with(|node| {
                    let now = Instant::now();
                    node.expire(now);
                    let transmit = node.turn(now, segments, &mut self.outbound);
                    more = node.has_work();
                    transmit
                })
            });
            self.unsent = transmit.filter(|it| !self.socket.send(it, &self.outbound));
            if self.unsent.is_some() || !more {
                return false;
            }
        }
        true
    }

    fn sleep(&mut self) {
        let full = self.unsent.is_some();
        let node = self.shared.lock();
        if node.has_work() && !full {
            return;
        }
        let due = node.next_timeout.filter(|_| !full);
        self.shared.asleep.store(true, Ordering::Relaxed);
        drop(node);
        let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
        let errors = self.socket.wait(&self.shared.driver_bell, full, timeout);
        self.shared.asleep.store(false, Ordering::Relaxed);
        for peer in if errors { self.socket.refusals() } else { Vec::new() } {
            self.shared.with(|node| {
                node.close("nothing listens there", |link| link.connection.remote_address() == peer)
            });
        }
    }
}
