//! Copies between blocks in the arena and an engine's scattered pages, and checksums of blocks.

use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use twox_hash::XxHash3_64;

use crate::buffer::Buffer;
use crate::copy::{DETACH_BYTES, Span};
use crate::{crew, gil, streaming};

/// A smaller batch stays in the cache, where its checksum or the engine reads it next.
pub const STREAMING_BYTES: usize = 4 << 20;
/// Shorter runs have too many partial cache lines to gain from streaming stores.
pub const STREAMING_RUN_BYTES: usize = 1024;

/// A row of `Layout.runs`: bytes that are contiguous in both a page and a block.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Run {
    pub address: usize,
    pub stride: usize,
    pub offset: usize,
    pub length: usize,
}

pub fn runs_of(table: &Bound<'_, PyAny>) -> PyResult<Vec<Run>> {
    let table = Buffer::readable(table)?;
    if table.len() % size_of::<Run>() != 0 {
        return Err(PyValueError::new_err("each run needs four words"));
    }
    // SAFETY: the row lies in the table, and any bits make a `Run`.
    let read = |row| unsafe { table.start().cast::<Run>().add(row).read_unaligned() };
    Ok((0..table.len() / size_of::<Run>()).map(read).collect())
}

/// Copies the block at each offset to or from the page beside it.
///
/// The runs hold bare addresses. The caller vouches for them and for the page numbers.
#[pyfunction]
pub fn copy_pages(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<usize>,
    pages: Vec<usize>,
    runs: &Bound<'_, PyAny>,
    to_pages: bool,
) -> PyResult<()> {
    let py = arena.py();
    let arena = if to_pages { Buffer::readable(arena) } else { Buffer::writable(arena) }?;
    let runs = runs_of(runs)?;
    if offsets.len() != pages.len() {
        return Err(PyValueError::new_err("each page needs one offset"));
    }
    let size = runs.iter().map(|run| run.offset.saturating_add(run.length)).max().unwrap_or(0);
    for &offset in &offsets {
        arena.require(offset, size)?;
    }
    let blocks: Vec<_> = offsets.into_iter().zip(pages).collect();
    let bytes = size.saturating_mul(blocks.len());
    let streams = bytes >= STREAMING_BYTES && streaming::available();
    let copy_block = |&(offset, page): &(usize, usize)| {
        for run in &runs {
            let in_block = arena.start().wrapping_add(offset + run.offset);
            let in_page = ptr::with_exposed_provenance_mut(run.address + page * run.stride);
            let (source, target) = if to_pages { (in_block, in_page) } else { (in_page, in_block) };
            let apart = source.addr().abs_diff(target.addr()) >= run.length;
            // SAFETY: the block lies in `arena`, and the caller vouches for the page.
            unsafe {
                if streams && apart && run.length >= STREAMING_RUN_BYTES {
                    streaming::copy(&Span { source, target, length: run.length });
                } else {
                    ptr::copy(source, target, run.length);
                }
            }
        }
    };
    detached_if_large(py, bytes, || {
        crew::share(crew::threads_for(bytes), &blocks, &mut vec![(); blocks.len()], |blocks, _| {
            blocks.iter().for_each(copy_block);
            streaming::fence();
        });
    });
    Ok(())
}

/// The XXH3-64 of the block at each offset. The offset `skip` gives 0 instead.
#[pyfunction]
pub fn checksums(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<i128>,
    sizes: Vec<usize>,
    skip: i128,
) -> PyResult<Vec<u64>> {
    let py = arena.py();
    let arena = Buffer::readable(arena)?;
    let mut blocks = Vec::with_capacity(offsets.len());
    for (offset, size) in offsets.into_iter().zip(sizes) {
        blocks.push(if offset == skip { None } else { Some((offset.try_into()?, size)) });
    }
    let mut bytes = 0;
    for &(offset, size) in blocks.iter().flatten() {
        arena.require(offset, size)?;
        bytes += size;
    }
    let mut sums = vec![0; blocks.len()];
    detached_if_large(py, bytes, || {
        crew::share(crew::threads_to_hash(bytes), &blocks, &mut sums, |blocks, sums| {
            for (block, sum) in blocks.iter().zip(sums) {
                if let Some((offset, size)) = *block {
                    // SAFETY: the block lies in `arena`.
                    let data = unsafe { slice::from_raw_parts(arena.start().add(offset), size) };
                    *sum = XxHash3_64::oneshot(data);
                }
            }
        });
    });
    Ok(sums)
}

pub fn detached_if_large(py: Python<'_>, bytes: usize, work: impl FnOnce() + Send) {
    if bytes < DETACH_BYTES { work() } else { gil::released(py, work) }
}
