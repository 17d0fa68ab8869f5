//! Sharing a large batch among cores that are idle. No thread outlives its call, so forks are safe.

use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

/// More than this gain little: memory is the limit by then.
const MAX_THREADS: usize = 4;
/// A core hashes at a fraction of the rate at which a GPU's bus delivers.
const MAX_HASHING_THREADS: usize = 8;
/// Starting a thread takes about a tenth of the time of copying this.
const BYTES_A_THREAD: usize = 4 << 20;
const SHARES_A_THREAD: usize = 8;

/// How many threads should copy `bytes`, the caller's included.
pub fn threads_for(bytes: usize) -> usize {
    useful_threads(bytes, MAX_THREADS)
}

/// As `threads_for`, for bytes that are only read.
pub fn threads_to_hash(bytes: usize) -> usize {
    useful_threads(bytes, MAX_HASHING_THREADS)
}

fn useful_threads(bytes: usize, most: usize) -> usize {
    match (bytes / BYTES_A_THREAD).min(most) {
        0 | 1 => 1,
        useful => useful.min(allowed_cores()).min(1 + idle_cores().unwrap_or(0)),
    }
}

/// Calls `work` for consecutive parts of `items` and `results`, on up to `threads` threads.
pub fn share<I: Sync, T: Send>(
    threads: usize,
    items: &[I],
    results: &mut [T],
    work: impl Fn(&[I], &mut [T]) + Sync,
) {
    if threads < 2 || items.len() < 2 {
        return work(items, results);
    }
    // Small shares, so that a thread which starts late holds nobody up.
    let size = items.len().div_ceil(threads * SHARES_A_THREAD);
    let shares = Mutex::new(items.chunks(size).zip(results.chunks_mut(size)));
    let next = || shares.lock().ok()?.next();
    let take_shares = || {
        while let Some((items, results)) = next() {
            work(items, results);
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If it cannot start, the others take its shares.
            let _ = thread::Builder::new().spawn_scoped(scope, take_shares);
        }
        take_shares();
    });
}

/// By affinity and the control group's quota, which are slow to look up.
fn allowed_cores() -> usize {
    static ALLOWED: AtomicUsize = AtomicUsize::new(0);
    if ALLOWED.load(Relaxed) == 0 {
        ALLOWED.store(thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    ALLOWED.load(Relaxed)
}

fn idle_cores() -> Option<usize> {
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let running: usize = load.split([' ', '/']).nth(3)?.parse().ok()?;
    // SAFETY: it only reads a setting.
    let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    usize::try_from(online).ok()?.checked_sub(running)
}
