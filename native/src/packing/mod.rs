//! Lossless packing between an engine's scattered pages and blocks in the arena.
//!
//! `kvcached/wire/packed.py` defines the format.

#[cfg_attr(not(target_arch = "x86_64"), path = "no_avx2.rs")]
mod avx2;
mod block;
mod tile;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::pages::{Run, STREAMING_BYTES, detached_if_large, runs_of};
use crate::{crew, streaming};
use block::{Format, Page};

/// Packs each page into the `size` bytes at the offset beside it, and returns those that did not fit.
///
/// The runs hold bare addresses. The caller vouches for them and for the page numbers.
#[pyfunction]
pub fn pack_pages(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<usize>,
    pages: Vec<usize>,
    runs: &Bound<'_, PyAny>,
    size: usize,
) -> PyResult<Vec<usize>> {
    let batch = Batch::new(runs, pages)?;
    if size < batch.format.bytes {
        return Err(PyValueError::new_err("that size is too small for a packed block"));
    }
    let memory = Buffer::writable(arena)?;
    batch.require(&memory, &offsets, size)?;
    // SAFETY: each block lies in `memory`, and the caller vouches for the pages.
    Ok(batch.failures(arena.py(), |at, page| unsafe {
        block::pack(&batch.format, page, Some((memory.start().add(offsets[at]), size)))
    }))
}

/// What `pack_pages` would return.
#[pyfunction]
pub fn unfit_pages(pages: Vec<usize>, runs: &Bound<'_, PyAny>) -> PyResult<Vec<usize>> {
    let batch = Batch::new(runs, pages)?;
    // SAFETY: the caller vouches for the pages.
    Ok(batch.failures(runs.py(), |_, page| unsafe { block::pack(&batch.format, page, None) }))
}

/// Fills each page from the packed block at the offset beside it. Returns the pages of malformed
/// blocks, which may be partly written.
///
/// The caller vouches as for `pack_pages`.
#[pyfunction]
pub fn unpack_pages(
    arena: &Bound<'_, PyAny>,
    offsets: Vec<usize>,
    pages: Vec<usize>,
    runs: &Bound<'_, PyAny>,
) -> PyResult<Vec<usize>> {
    let batch = Batch::new(runs, pages)?;
    let memory = Buffer::readable(arena)?;
    batch.require(&memory, &offsets, batch.format.bytes)?;
    // SAFETY: as in `pack_pages`.
    Ok(batch.failures(arena.py(), |at, page| unsafe {
        block::unpack(&batch.format, memory.start().add(offsets[at]), page)
    }))
}

struct Batch {
    format: Format,
    runs: Vec<Run>,
    pages: Vec<usize>,
}

impl Batch {
    fn new(runs: &Bound<'_, PyAny>, pages: Vec<usize>) -> PyResult<Self> {
        let runs = runs_of(runs)?;
        let follow =
            |end: usize, run: &Run| end.checked_add(run.length).filter(|_| run.offset == end);
        let format = runs.iter().try_fold(0, follow).and_then(Format::of);
        let format = format.ok_or_else(|| PyValueError::new_err("such blocks cannot be packed"))?;
        Ok(Self { format, runs, pages })
    }

    fn require(&self, arena: &Buffer, offsets: &[usize], size: usize) -> PyResult<()> {
        if offsets.len() != self.pages.len() {
            return Err(PyValueError::new_err("each page needs one offset"));
        }
        offsets.iter().try_for_each(|&offset| arena.require(offset, size).map(drop))
    }

    /// The pages for which `work`, given their position too, is false. It may run without the GIL.
    fn failures(&self, py: Python<'_>, work: impl Fn(usize, Page) -> bool + Sync) -> Vec<usize> {
        let bytes = self.format.plain_bytes.saturating_mul(self.pages.len());
        let streams = bytes >= STREAMING_BYTES && streaming::available();
        let pages: Vec<_> = self.pages.iter().copied().enumerate().collect();
        let mut results = vec![false; pages.len()];
        detached_if_large(py, bytes, || {
            crew::share(crew::threads_for(bytes), &pages, &mut results, |pages, results| {
                for (&(at, number), result) in pages.iter().zip(results) {
                    *result = work(at, Page::new(&self.runs, number, streams));
                }
                streaming::fence();
            });
        });
        pages.iter().zip(results).filter(|(_, is_done)| !is_done).map(|(page, _)| page.1).collect()
    }
}
