//! The thread that owns one folder's ring. It never takes the GIL.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, slice, thread};

use io_uring::squeue::Entry;
use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{IoUring, opcode};
use rustc_hash::FxHashMap;
use twox_hash::XxHash3_64;

use super::call::{Call, Kind};
use super::lane::{FILES_PER_TURN, Lane};
use super::mailbox::Mailbox;
use super::slot::{MAX_ENTRIES, STEPS, Slot};
use crate::crew;

const DOORBELL_TAG: u64 = u64::MAX;
/// The ring is looked at again after this much hashing.
const HASH_STEP_BYTES: usize = 16 << 20;
const RESUBMIT: Duration = Duration::from_millis(10);

pub struct Settings {
    pub folder: RawFd,
    /// The ring keeps it open until its last operation has ended, even after the process has.
    pub kept: RawFd,
    /// How many reads, writes and unlinks may be in flight.
    pub depths: [usize; 3],
}

pub struct Driver {
    // It goes first, because its operations point into the fields below.
    ring: IoUring,
    folder: RawFd,
    reads_inline: bool,
    mailbox: Arc<Mailbox>,
    calls: FxHashMap<u64, Call>,
    lanes: [Lane; 3],
    slots: Vec<Slot>,
    queued: Vec<Entry>,
    /// Files that were read whole, by ticket and position.
    unhashed: VecDeque<(u64, usize)>,
    is_listening: bool,
    is_closing: bool,
}

impl Driver {
    /// Call it on the thread that will `run`.
    pub fn new(settings: &Settings, mailbox: Arc<Mailbox>) -> io::Result<Self> {
        let [reads, writes, unlinks] = settings.depths;
        let count = reads + writes + unlinks;
        // The flag needs Linux 5.18, which has everything else that is used here.
        let ring = IoUring::builder().setup_submit_all().build((MAX_ENTRIES * count + 1) as u32)?;
        let mut files = vec![-1; count];
        files.push(settings.kept);
        ring.submitter().register_files(&files)?;
        // A worker for each slot, so that none holds up another.
        ring.submitter().register_iowq_max_workers(&mut [count as u32; 2])?;
        Ok(Self {
            ring,
            folder: settings.folder,
            reads_inline: honours_nowait(settings.folder),
            mailbox,
            calls: FxHashMap::default(),
            lanes: [
                Lane::new(0..reads, true),
                Lane::new(reads..reads + writes, false),
                Lane::new(reads + writes..count, false),
            ],
            slots: (0..count as u32).map(Slot::new).collect(),
            queued: Vec::new(),
            unhashed: VecDeque::new(),
            is_listening: false,
            is_closing: false,
        })
    }

    /// Returns once the mailbox is closed and the kernel has let go of every buffer.
    pub fn run(&mut self) {
        loop {
            if !self.is_listening {
                self.take_orders();
            }
            if self.is_closing && self.calls.is_empty() {
                return;
            }
            let pause = (0..self.lanes.len()).filter_map(|lane| self.start_some(lane)).min();
            self.enter(self.unhashed.is_empty(), pause);
            self.hash_some();
            self.reap();
        }
    }

    fn take_orders(&mut self) {
        let orders = self.mailbox.take_orders();
        for call in orders.calls {
            let lane = &mut self.lanes[call.kind as usize];
            lane.waiting.push_back(call.ticket);
            lane.waiting_bytes += call.files.iter().map(|file| file.bytes()).sum::<usize>();
            self.calls.insert(call.ticket, call);
        }
        self.is_closing = orders.is_closed;
        let all = || self.calls.keys().copied().collect();
        for ticket in if orders.is_closed { all() } else { orders.cancelled } {
            self.cancel(ticket);
        }
        let doorbell =
            opcode::PollAdd::new(Fd(self.mailbox.doorbell.as_raw_fd()), libc::POLLIN as _);
        self.queued.push(doorbell.build().user_data(DOORBELL_TAG));
        self.is_listening = true;
    }

    /// Starts no more of the call's files, and interrupts its reads.
    fn cancel(&mut self, ticket: u64) {
        let Some(call) = self.calls.get_mut(&ticket) else { return };
        let lane = &mut self.lanes[call.kind as usize];
        lane.waiting.retain(|&other| other != ticket);
        let unstarted = &call.files[call.started..];
        lane.waiting_bytes -= unstarted.iter().map(|file| file.bytes()).sum::<usize>();
        let count = unstarted.len();
        call.started = call.files.len();
        if call.kind == Kind::Read {
            for slot in &mut self.slots {
                if slot.owner.is_some_and(|(owner, _)| owner == ticket) {
                    slot.cancel(&mut self.queued);
                }
            }
        }
        self.finish_files(ticket, count);
    }

    /// Returns how soon to call it again, if no operation finishes first.
    fn start_some(&mut self, lane: usize) -> Option<Duration> {
        let (lane, now) = (&mut self.lanes[lane], Instant::now());
        let mut last_start = lane.started_at;
        while let (Some(ticket), Some(&slot)) = (lane.waiting.front(), lane.free_slots.last()) {
            if lane.running_bytes == 0 {
                last_start = now;
            } else if let Some(pause) = lane.pause(last_start, now) {
                return Some(pause);
            }
            let call = self.calls.get_mut(ticket)?;
            self.slots[slot].start(call, self.folder, self.reads_inline, &mut self.queued);
            lane.free_slots.pop();
            lane.started_at = now;
            lane.running_bytes += call.files[call.started].bytes();
            lane.waiting_bytes -= call.files[call.started].bytes();
            call.started += 1;
            if call.started == call.files.len() {
                lane.waiting.pop_front();
            } else if call.started.is_multiple_of(FILES_PER_TURN) {
                lane.waiting.rotate_left(1);
            }
        }
        None
    }

    /// Hands over what is queued and, if it `waits`, sleeps until a completion or the `pause` ends.
    fn enter(&mut self, waits: bool, pause: Option<Duration>) {
        // SAFETY: the entries point into `calls` and `slots`, which stay until they have completed.
        if unsafe { self.ring.submission().push_multiple(&self.queued) }.is_ok() {
            self.queued.clear();
        }
        let entered = match pause.map(Timespec::from) {
            Some(limit) if waits => {
                self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&limit))
            }
            _ => self.ring.submit_and_wait(waits.into()),
        };
        if entered.is_err_and(|e| !matches!(e.raw_os_error(), Some(libc::ETIME | libc::EINTR))) {
            thread::sleep(RESUBMIT); // The kernel is short of memory.
        }
    }

    fn reap(&mut self) {
        let completions: Vec<_> =
            self.ring.completion().map(|done| (done.user_data(), done.result())).collect();
        for (tag, result) in completions {
            let number = (tag / STEPS) as usize;
            if tag == DOORBELL_TAG {
                self.is_listening = false;
            } else if self.slots[number].note(tag % STEPS, result) {
                self.free_slot(number);
            }
        }
    }

    fn free_slot(&mut self, number: usize) {
        let Some((ticket, position)) = self.slots[number].owner.take() else { return };
        let Some(call) = self.calls.get_mut(&ticket) else { return };
        let (file, lane) = (&mut call.files[position], &mut self.lanes[call.kind as usize]);
        self.slots[number].finish(call.kind, file);
        lane.free_slots.push(number);
        lane.running_bytes -= file.bytes();
        if call.kind == Kind::Read && file.error == 0 {
            self.unhashed.push_back((ticket, position));
        } else {
            self.finish_files(ticket, 1);
        }
    }

    /// If the disk is faster than one core, more has arrived each time, and idle cores join in.
    fn hash_some(&mut self) {
        let (mut blocks, mut bytes) = (Vec::new(), 0);
        for (ticket, position) in &self.unhashed {
            if bytes >= HASH_STEP_BYTES {
                break;
            }
            let block = self.calls[ticket].files[*position].block.as_ref();
            // SAFETY: the call holds the export, and the kernel has finished with it.
            let data = block.map(|b| unsafe { slice::from_raw_parts(b.pages.start(), b.size) });
            bytes += data.map_or(0, <[u8]>::len);
            blocks.push(data.unwrap_or_default());
        }
        let mut sums = vec![0; blocks.len()];
        crew::share(crew::threads_to_hash(bytes), &blocks, &mut sums, |blocks, sums| {
            for (block, sum) in blocks.iter().zip(sums) {
                *sum = XxHash3_64::oneshot(block);
            }
        });
        for sum in sums {
            if let Some((ticket, position)) = self.unhashed.pop_front() {
                self.calls.entry(ticket).and_modify(|call| call.files[position].checksum = sum);
                self.finish_files(ticket, 1);
            }
        }
    }

    fn finish_files(&mut self, ticket: u64, count: usize) {
        let Some(call) = self.calls.get_mut(&ticket) else { return };
        call.unfinished -= count;
        if call.unfinished == 0 {
            self.mailbox.give_back(self.calls.remove(&ticket));
        }
    }
}

/// Whether an open and a direct read there hand over to a worker instead of blocking.
fn honours_nowait(folder: RawFd) -> bool {
    // SAFETY: the call fills `status`, for which zeros are valid too.
    let mut status: libc::statfs = unsafe { mem::zeroed() };
    let is_known = unsafe { libc::fstatfs(folder, &mut status) } == 0;
    is_known && [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC].contains(&(status.f_type as _))
}
