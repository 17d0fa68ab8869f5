//! Which waiting file of one kind goes to the kernel next.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

/// Calls take turns, so a short one does not wait for the whole of a long one.
pub const FILES_PER_TURN: usize = 256;
/// A device may finish all that it was given at once. So past this a paced lane gives it only half
/// of what is to be done, and it works on the rest while the first blocks are verified and copied.
const EAGER_BYTES: usize = 8 << 20;
/// Operations that have stalled hold up the others for no longer than this.
const PACING: Duration = Duration::from_millis(50);

pub struct Lane {
    pub free_slots: Vec<usize>,
    /// The tickets of the calls with files still to start.
    pub waiting: VecDeque<u64>,
    pub waiting_bytes: usize,
    pub running_bytes: usize,
    pub started_at: Instant,
    is_paced: bool,
}

impl Lane {
    pub fn new(slots: Range<usize>, is_paced: bool) -> Self {
        Self {
            free_slots: slots.collect(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            running_bytes: 0,
            started_at: Instant::now(),
            is_paced,
        }
    }

    /// For how much longer pacing may hold the next file back, if no other finishes first.
    pub fn pause(&self, last_start: Instant, now: Instant) -> Option<Duration> {
        let is_ahead = self.is_paced && self.running_bytes >= EAGER_BYTES.max(self.waiting_bytes);
        (last_start + PACING).checked_duration_since(now).filter(|_| is_ahead)
    }
}
