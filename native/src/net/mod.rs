//! What the QUIC and TCP engines share: credentials, wake-ups, and the two ends of a transfer.

pub mod bell;
pub mod identity;
pub mod inflow;
mod landing;
pub mod outflow;
pub mod trust;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic costs connections, and must not spread to the threads that clean up after it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
