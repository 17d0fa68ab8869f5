//! Python's buffers on their way into or out of a stream.

use std::sync::Arc;

use bytes::Bytes;

use crate::buffer::Buffer;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send { finish: bool },
    Receive,
}

/// Dropping one takes the GIL, so only Python's threads do, and never under the node's lock.
pub struct Transfer {
    pub direction: Direction,
    buffers: Vec<Buffer>,
    index: usize,
    offset: usize,
    left: usize,
    /// Each `Loan` holds a clone.
    loans: Arc<()>,
}

impl Transfer {
    pub fn new(direction: Direction, mut buffers: Vec<Buffer>) -> Self {
        buffers.retain(|buffer| buffer.len() > 0);
        let left = buffers.iter().map(Buffer::len).sum();
        Self { direction, buffers, index: 0, offset: 0, left, loans: Arc::default() }
    }

    /// What is left of all the buffers.
    pub fn left(&self) -> usize {
        self.left
    }

    /// What is left of the current buffer.
    pub fn rest(&self) -> Option<(*mut u8, usize)> {
        let buffer = self.buffers.get(self.index)?;
        Some((buffer.start().wrapping_add(self.offset), buffer.len() - self.offset))
    }

    pub fn skip(&mut self, bytes: usize) {
        self.left -= bytes;
        self.offset += bytes;
        if self.offset == self.buffers[self.index].len() {
            (self.index, self.offset) = (self.index + 1, 0);
        }
    }

    /// `piece` without a copy.
    ///
    /// # Safety
    /// It must lie in this transfer's buffers, and the result must not be read once they are gone.
    pub unsafe fn lend(&self, piece: &[u8]) -> Bytes {
        Bytes::from_owner(Loan { piece, _count: self.loans.clone() })
    }

    pub fn loans(&self) -> usize {
        Arc::strong_count(&self.loans) - 1
    }
}

struct Loan {
    piece: *const [u8],
    _count: Arc<()>,
}

// SAFETY: the memory is only read, and belongs to no thread.
unsafe impl Send for Loan {}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: see `Transfer::lend`.
        unsafe { &*self.piece }
    }
}
