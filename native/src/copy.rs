//! Bulk copies between the arena and callers' buffers.

use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use twox_hash::XxHash3_64;

use crate::buffer::Buffer;
use crate::{crew, gil, streaming};

/// Smaller batches are copied sooner than a contended GIL is handed back.
pub const DETACH_BYTES: usize = 256 << 10;

/// Where a batch goes, which decides from what size on it is written past the cache.
pub enum Destination {
    /// The writer will not read it again.
    Arena,
    /// The caller reads it next, so it is left in the cache for as long as that has room.
    Caller,
    /// The kernel has just zeroed it, in the cache.
    FreshMemory,
}

/// One copy, whose two ends were checked against buffers that outlive it.
#[derive(Clone, Copy)]
pub struct Span {
    pub source: *const u8,
    pub target: *mut u8,
    pub length: usize,
}

// SAFETY: a span is only an address range; whoever copies it vouches for it.
unsafe impl Sync for Span {}

/// Copies with the stores that suit a batch's size and this CPU.
pub struct Copier {
    streaming: bool,
}

impl Copier {
    /// Calls `work` for each item, without the GIL if that pays. Its stores are visible on return.
    pub fn batch<I: Sync, T: Send + Default + Clone>(
        py: Python<'_>,
        items: &[I],
        span_of: impl Fn(&I) -> Option<&Span> + Sync,
        destination: Destination,
        work: impl Fn(&Self, &I) -> T + Sync,
    ) -> Vec<T> {
        let spans = || items.iter().filter_map(&span_of);
        let bytes: usize = spans().map(|span| span.length).sum();
        let streaming = streaming::available()
            && match destination {
                Destination::Arena => bytes >= 1 << 20,
                Destination::Caller => bytes >= 4 << 20,
                Destination::FreshMemory => false,
            };
        let run = || {
            let mut results = vec![T::default(); items.len()];
            // With one thread, the last of several blocks for one buffer is what stays there.
            let threads = crew::threads_for(bytes);
            let threads = if threads > 1 && targets_overlap(spans()) { 1 } else { threads };
            crew::share(threads, items, &mut results, |items, results| {
                for (item, result) in items.iter().zip(results) {
                    *result = work(&Self { streaming }, item);
                }
                if streaming {
                    streaming::fence();
                }
            });
            results
        };
        if bytes < DETACH_BYTES { run() } else { gil::released(py, run) }
    }

    /// # Safety
    /// Both ends of `span` must be mapped, and its target writable.
    pub unsafe fn copy(&self, span: &Span) {
        if self.streams(span) {
            unsafe { streaming::copy(span) }
        } else {
            unsafe { ptr::copy(span.source, span.target, span.length) }
        }
    }

    /// Returns the XXH3-64 of the copy: the source may be changing under us.
    ///
    /// # Safety
    /// As for `copy`.
    unsafe fn copy_and_hash(&self, span: &Span) -> u64 {
        unsafe {
            let fused = if self.streams(span) { streaming::copy_and_hash(span) } else { None };
            fused.unwrap_or_else(|| {
                ptr::copy(span.source, span.target, span.length);
                XxHash3_64::oneshot(slice::from_raw_parts(span.target, span.length))
            })
        }
    }

    fn streams(&self, span: &Span) -> bool {
        self.streaming && span.source.addr().abs_diff(span.target.addr()) >= span.length
    }
}

fn targets_overlap<'a>(spans: impl Iterator<Item = &'a Span>) -> bool {
    let mut targets: Vec<_> = spans.map(|span| (span.target.addr(), span.length)).collect();
    targets.sort_unstable();
    targets.windows(2).any(|pair| pair[0].0 + pair[0].1 > pair[1].0)
}

/// Copies each block to its offset and returns the checksums. The offset `skip` gives 0 instead.
#[pyfunction]
pub fn copy_in(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<i128>,
    blocks: Vec<Bound<'_, PyAny>>,
    skip: i128,
) -> PyResult<Vec<u64>> {
    let py = arena.py();
    let arena = Buffer::writable(arena)?;
    let blocks = blocks.iter().map(Buffer::readable).collect::<PyResult<Vec<_>>>()?;
    let mut spans = Vec::with_capacity(blocks.len());
    for (block, offset) in blocks.iter().zip(offsets) {
        let (source, length) = (block.start().cast_const(), block.len());
        spans.push(match offset {
            _ if offset == skip => None,
            _ => Some(Span { source, target: arena.require(offset.try_into()?, length)?, length }),
        });
    }
    Ok(Copier::batch(py, &spans, Option::as_ref, Destination::Arena, |copier, span| {
        // SAFETY: `arena` and `blocks` hold every span.
        span.map_or(0, |span| unsafe { copier.copy_and_hash(&span) })
    }))
}

/// Fills each target from its offset.
#[pyfunction]
pub fn copy_out(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<usize>,
    targets: Vec<Bound<'_, PyAny>>,
) -> PyResult<()> {
    if offsets.len() != targets.len() {
        return Err(PyValueError::new_err("each target needs one offset"));
    }
    let py = arena.py();
    let arena = Buffer::readable(arena)?;
    let targets = targets.iter().map(Buffer::writable).collect::<PyResult<Vec<_>>>()?;
    let mut spans = Vec::with_capacity(targets.len());
    for (target, offset) in targets.iter().zip(offsets) {
        let source = arena.require(offset, target.len())?;
        spans.push(Span { source, target: target.start(), length: target.len() });
    }
    // SAFETY: `arena` and `targets` hold every span.
    let copy = |copier: &Copier, span: &Span| unsafe { copier.copy(span) };
    Copier::batch(py, &spans, |span| Some(span), Destination::Caller, copy);
    Ok(())
}
