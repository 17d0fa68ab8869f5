//! Stores a block that arrives in small pieces, and takes its checksum in the same pass.

use std::hash::Hasher;
use std::ptr;

use twox_hash::XxHash3_64;

use crate::copy::Span;
use crate::streaming;

/// Pieces are gathered in the first-level cache, so that whole lines go to memory without being
/// read from it first.
const STAGE_BYTES: usize = 8 << 10;

pub struct Writer {
    stage: Vec<u8>,
    hasher: XxHash3_64,
    /// Where `stage` belongs.
    target: *mut u8,
    /// What has still to arrive.
    left: usize,
}

// SAFETY: `target` belongs to no thread.
unsafe impl Send for Writer {}

impl Writer {
    /// # Safety
    /// `length` bytes at `target` must stay writable for as long as `write` is called.
    pub unsafe fn new(target: *mut u8, length: usize) -> Self {
        let stage = Vec::with_capacity(STAGE_BYTES.min(length));
        Self { stage, hasher: XxHash3_64::new(), target, left: length }
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// Takes at most `left` bytes, and returns the checksum after the last of them. Other threads
    /// see the bytes after `streaming::fence`.
    pub fn write(&mut self, mut bytes: &[u8]) -> Option<u64> {
        self.left = self.left.checked_sub(bytes.len()).expect("no more than was wanted");
        while !bytes.is_empty() {
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(STAGE_BYTES - self.stage.len()));
            if piece.len() == STAGE_BYTES {
                store(&mut self.hasher, &mut self.target, piece);
                continue;
            }
            self.stage.extend_from_slice(piece);
            if self.stage.len() == STAGE_BYTES || (self.left == 0 && bytes.is_empty()) {
                store(&mut self.hasher, &mut self.target, &self.stage);
                self.stage.clear();
            }
        }
        (self.left == 0).then(|| self.hasher.finish())
    }
}

fn store(hasher: &mut XxHash3_64, target: &mut *mut u8, bytes: &[u8]) {
    hasher.write(bytes);
    let span = Span { source: bytes.as_ptr(), target: *target, length: bytes.len() };
    // SAFETY: `Writer::write` keeps within the range that `Writer::new` was promised.
    unsafe {
        if streaming::available() {
            streaming::copy(&span);
        } else {
            ptr::copy_nonoverlapping(span.source, span.target, span.length);
        }
    }
    *target = target.wrapping_add(span.length);
}
