//! One file's chain of operations, with the memory that the kernel reads for it.

use std::os::fd::RawFd;

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{DestinationSlot, Fd, Fixed};

use super::call::{Call, File, Kind};
use super::header::{HEADER_BYTES, Header};

/// A tag is a slot's number times this, plus the step.
pub const STEPS: u64 = 4;
const OPEN: u64 = 0;
const MOVE: u64 = 1;
const CLOSE: u64 = 2;
const CANCEL: u64 = 3;
/// An open, two moves, a close and two cancellations.
pub const MAX_ENTRIES: usize = 6;
const FILE_MODE: libc::mode_t = 0o600;
/// A block this large is written before its header, so that it gets an aligned extent of its own.
/// On a virtual disk that is about 50% faster; for smaller blocks the second write only costs.
const OWN_EXTENT_BYTES: usize = 2 << 20;

pub struct Slot {
    number: u32,
    header: Box<Header>,
    /// The header's and the block's.
    iovecs: Box<[libc::iovec; 2]>,
    /// The ticket of its call and its file's position there, while it is in use.
    pub owner: Option<(u64, usize)>,
    steps_left: usize,
    /// A count of bytes, or `-errno`.
    result: i64,
    is_opened: bool,
}

impl Slot {
    pub fn new(number: u32) -> Self {
        let nothing = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        let (header, iovecs) = (Box::new(Header([0; HEADER_BYTES])), Box::new([nothing; 2]));
        Self { number, header, iovecs, owner: None, steps_left: 0, result: 0, is_opened: false }
    }

    /// Queues the operations for the call's next file. They point into it and into this slot.
    ///
    /// Unless `reads_inline`, the kernel's workers do everything, and not the thread that submits.
    pub fn start(&mut self, call: &Call, folder: RawFd, reads_inline: bool, out: &mut Vec<Entry>) {
        let (file, before) = (&call.files[call.started], out.len());
        (self.owner, self.result, self.is_opened) = (Some((call.ticket, call.started)), 0, false);
        if let Some(block) = &file.block {
            let header = self.header.0.as_mut_ptr().cast();
            self.iovecs[0] = libc::iovec { iov_base: header, iov_len: HEADER_BYTES };
            self.iovecs[1] =
                libc::iovec { iov_base: block.pages.start().cast(), iov_len: block.pages.len() };
            let is_direct_read = call.kind == Kind::Read && call.flags & libc::O_DIRECT != 0;
            let place = if is_direct_read && reads_inline { Flags::empty() } else { Flags::ASYNC };
            let open = opcode::OpenAt::new(Fd(folder), file.name.as_ptr())
                .file_index(DestinationSlot::try_from_slot_target(self.number).ok())
                .flags(call.flags)
                .mode(FILE_MODE);
            out.push(self.tagged(open.build(), OPEN).flags(place | Flags::IO_LINK));
            if call.kind == Kind::Write {
                self.header.fill(&block.meta);
            }
            // A hard link closes the file even after a move that failed.
            let linked = |entry| self.tagged(entry, MOVE).flags(place | Flags::IO_HARDLINK);
            let (target, both) = (Fixed(self.number), self.iovecs.as_ptr());
            if call.kind == Kind::Read {
                out.push(linked(opcode::Readv::new(target, both, 2).build()));
            } else if block.pages.len() < OWN_EXTENT_BYTES {
                out.push(linked(opcode::Writev::new(target, both, 2).build()));
            } else {
                let body = opcode::Writev::new(target, &self.iovecs[1], 1);
                out.push(linked(body.offset(HEADER_BYTES as u64).build()));
                out.push(linked(opcode::Writev::new(target, both, 1).build()));
            }
            out.push(self.tagged(opcode::Close::new(target).build(), CLOSE));
        } else {
            let unlink = opcode::UnlinkAt::new(Fd(folder), file.name.as_ptr()).build();
            out.push(self.tagged(unlink, MOVE).flags(Flags::ASYNC));
        }
        self.steps_left = out.len() - before;
    }

    pub fn cancel(&mut self, out: &mut Vec<Entry>) {
        for step in [OPEN, MOVE] {
            out.push(self.tagged(opcode::AsyncCancel::new(self.tag(step)).build(), CANCEL));
            self.steps_left += 1;
        }
    }

    /// Takes one completion, and says whether it was the last.
    pub fn note(&mut self, step: u64, result: i32) -> bool {
        self.is_opened |= step == OPEN && result >= 0;
        // A failed open cancels the steps after it, whose results then say nothing.
        if result < 0 && (step == OPEN || (step == MOVE && self.result >= 0)) {
            self.result = result.into();
        } else if step == MOVE && self.result >= 0 {
            self.result += i64::from(result);
        }
        self.steps_left -= 1;
        self.steps_left == 0
    }

    /// Records the outcome in `file`, once every completion has come.
    pub fn finish(&self, kind: Kind, file: &mut File) {
        file.was_opened = self.is_opened;
        file.error = match &file.block {
            _ if self.result < 0 => -self.result as i32,
            None => 0,
            Some(block) if self.result as usize != HEADER_BYTES + block.pages.len() => {
                if kind == Kind::Write { libc::ENOSPC } else { libc::ENODATA }
            }
            Some(block) if kind == Kind::Read && !self.header.describes(&block.meta) => {
                libc::EBADMSG
            }
            Some(_) => 0,
        };
    }

    fn tag(&self, step: u64) -> u64 {
        u64::from(self.number) * STEPS + step
    }

    fn tagged(&self, entry: Entry, step: u64) -> Entry {
        entry.user_data(self.tag(step))
    }
}
