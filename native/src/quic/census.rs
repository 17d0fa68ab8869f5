//! The incoming connections of all the sockets that share a port, for the caps on their number.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::net::lock;

/// One connection's entry, which counts for as long as its link holds it.
pub struct Seat {
    host: IpAddr,
    is_stranger: AtomicBool,
    is_open: AtomicBool,
}

impl Seat {
    pub fn set_stranger(&self, is_stranger: bool) {
        self.is_stranger.store(is_stranger, Ordering::Relaxed);
    }

    pub fn close(&self) {
        self.is_open.store(false, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Count {
    pub open: usize,
    pub open_from_host: usize,
    pub lingering: usize,
}

#[derive(Default)]
pub struct Census(Mutex<Vec<Weak<Seat>>>);

impl Census {
    /// No other socket admits anybody while the result lives.
    pub fn seats(&self) -> Seats<'_> {
        let mut seats = lock(&self.0);
        seats.retain(|seat| seat.strong_count() > 0);
        Seats(seats)
    }
}

pub struct Seats<'a>(MutexGuard<'a, Vec<Weak<Seat>>>);

impl Seats<'_> {
    /// Counts the strangers' connections, or the others.
    pub fn count(&self, host: IpAddr, is_stranger: bool) -> Count {
        let mut count = Count::default();
        for seat in self.0.iter().filter_map(Weak::upgrade) {
            if seat.is_stranger.load(Ordering::Relaxed) == is_stranger {
                let is_open = seat.is_open.load(Ordering::Relaxed);
                count.open += usize::from(is_open);
                count.open_from_host += usize::from(is_open && seat.host == host);
                count.lingering += usize::from(!is_open);
            }
        }
        count
    }

    pub fn take(mut self, host: IpAddr, is_stranger: bool) -> Arc<Seat> {
        let seat = Arc::new(Seat { host, is_stranger: is_stranger.into(), is_open: true.into() });
        self.0.push(Arc::downgrade(&seat));
        seat
    }
}
