//! Python's buffers on their way into a stream.

use std::slice;
use std::sync::Arc;

use bytes::Bytes;
use pyo3::prelude::*;

use crate::buffer::Buffer;

/// Dropping one takes the GIL, so only Python's threads do, and never under an engine's lock.
pub struct Outflow {
    buffers: Vec<Buffer>,
    index: usize,
    offset: usize,
    left: usize,
    /// Each `Loan` holds a clone.
    loans: Arc<()>,
}

impl Outflow {
    pub fn new(buffers: &[Bound<'_, PyAny>]) -> PyResult<Self> {
        let mut buffers = buffers.iter().map(Buffer::readable).collect::<PyResult<Vec<_>>>()?;
        buffers.retain(|buffer| buffer.len() > 0);
        let left = buffers.iter().map(Buffer::len).sum();
        Ok(Self { buffers, index: 0, offset: 0, left, loans: Arc::default() })
    }

    /// What is left of all the buffers.
    pub fn left(&self) -> usize {
        self.left
    }

    /// From 1 to `most` of the next bytes.
    pub fn next(&self, most: usize) -> Option<&[u8]> {
        let buffer = self.buffers.get(self.index).filter(|_| most > 0)?;
        let length = most.min(buffer.len() - self.offset);
        // SAFETY: the export covers this range.
        Some(unsafe { slice::from_raw_parts(buffer.start().add(self.offset), length) })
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
    /// It must lie in these buffers, and the result must not be read once they are gone.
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
        // SAFETY: see `Outflow::lend`.
        unsafe { &*self.piece }
    }
}
