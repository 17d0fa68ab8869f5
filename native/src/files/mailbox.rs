//! What Python and the driver tell each other. Each side has a descriptor that wakes it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem;
use std::os::fd::FromRawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::call::Call;

#[derive(Default)]
pub struct Orders {
    pub calls: Vec<Call>,
    pub cancelled: Vec<u64>,
    pub is_closed: bool,
}

pub struct Mailbox {
    orders: Mutex<Orders>,
    finished: Mutex<Vec<Call>>,
    /// Readable while there are orders.
    pub doorbell: File,
    /// Readable while there are finished calls.
    pub news: File,
}

impl Mailbox {
    pub fn new() -> io::Result<Self> {
        let (orders, finished) = Default::default();
        Ok(Self { orders, finished, doorbell: event()?, news: event()? })
    }

    pub fn order(&self, change: impl FnOnce(&mut Orders)) {
        change(&mut locked(&self.orders));
        raise(&self.doorbell);
    }

    pub fn take_orders(&self) -> Orders {
        lower(&self.doorbell);
        mem::take(&mut locked(&self.orders))
    }

    pub fn give_back(&self, call: Option<Call>) {
        locked(&self.finished).extend(call);
        raise(&self.news);
    }

    pub fn collect(&self) -> Vec<Call> {
        lower(&self.news);
        mem::take(&mut locked(&self.finished))
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn event() -> io::Result<File> {
    // SAFETY: a descriptor that was just made has no other owner.
    match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
        -1 => Err(io::Error::last_os_error()),
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
    }
}

// Either fails only if the event is in that state already.
fn raise(mut event: &File) {
    let _ = event.write(&1_u64.to_ne_bytes());
}

fn lower(mut event: &File) {
    let _ = event.read(&mut [0; 8]);
}
