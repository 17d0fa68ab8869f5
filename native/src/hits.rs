//! A whole `get_into` in one call, for the common case: plain arguments, and every block in RAM.
//!
//! For a 64 KiB block, the same steps in Python take as long as the copy.

use std::slice;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use crate::buffer::Buffer;
use crate::copy::{Destination, Span};
use crate::table::{Pulse, SharedTable};

/// `GET` in `kvcached/wire/local.py`.
const GET: u8 = 1;

/// `Run` in `kvcached/wire/local.py`.
type Run = (u8, Vec<u32>, u32, u32, f64);

#[pyclass(frozen, module = "kvcached._native")]
pub struct Hits {
    table: Py<SharedTable>,
    touches: Buffer,
    epoch: u64,
    clock_offset: f64,
    silence_seconds: f64,
}

#[pymethods]
impl Hits {
    #[new]
    fn new(
        table: Py<SharedTable>,
        touches: &Bound<'_, PyAny>,
        epoch: u64,
        clock_offset: f64,
        silence_seconds: f64,
    ) -> PyResult<Self> {
        let touches = Buffer::writable(touches)?;
        let start = touches.require(0, table.get().capacity().saturating_mul(8))?;
        if !start.cast::<AtomicU64>().is_aligned() {
            return Err(PyValueError::new_err("the touch times are not aligned"));
        }
        Ok(Self { table, touches, epoch, clock_offset, silence_seconds })
    }

    /// Returns None, with the buffers undefined, for whatever needs a decision or an error.
    fn fill(
        &self,
        digests: &Bound<'_, PyAny>,
        buffers: &Bound<'_, PyAny>,
        layer: &Bound<'_, PyAny>,
        first_layer: &Bound<'_, PyAny>,
    ) -> Option<Run> {
        let (table, started, whole) = (self.table.get(), self.now(), layer.is_none());
        let digests = digests.cast_exact::<PyList>().ok()?;
        let buffers = buffers.cast_exact::<PyList>().ok()?;
        let layer = if whole { first_layer } else { layer }.extract().ok()?;
        let is_beating = |pulse: Pulse| started - pulse.heartbeat < self.silence_seconds;
        if digests.len() != buffers.len() || !self.pulse().is_some_and(is_beating) {
            return None;
        }
        let mut plan = Vec::with_capacity(digests.len());
        let mut exports = Vec::with_capacity(digests.len());
        for (digest, buffer) in digests.iter().zip(buffers) {
            let digest = digest.cast_exact::<PyBytes>().ok()?.as_bytes().try_into().ok()?;
            let found = table.probe(digest, layer).ok()?;
            let (block, (source, length)) = table.place(found, layer, whole).ok()?;
            let export = Buffer::writable(&buffer).ok().filter(|it| it.len() == length)?;
            plan.push((block, Span { source, target: export.start(), length }));
            exports.push(export);
        }
        // SAFETY: the table's arena and `exports` hold every span.
        if unsafe { table.copy_intact(digests.py(), &plan, Destination::Caller) } < plan.len() {
            return None;
        }
        // A successor may have reused a warm arena during the copy.
        self.pulse()?;
        let (ended, touches) = (self.now(), self.touches());
        let run: Vec<u32> = plan.iter().map(|(block, _)| block.number).collect();
        run.iter().for_each(|&block| touches[block as usize].store(ended.to_bits(), Relaxed));
        Some((GET, run, 0, layer, ended - started))
    }
}

impl Hits {
    /// None once the daemon that this mapping belongs to has stopped or died.
    fn pulse(&self) -> Option<Pulse> {
        self.table.get().pulse().filter(|pulse| pulse.epoch == self.epoch)
    }

    /// On the daemon's monotonic clock.
    fn now(&self) -> f64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable, and this clock always exists.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9 + self.clock_offset
    }

    fn touches(&self) -> &[AtomicU64] {
        // SAFETY: `new` checked the range and its alignment.
        unsafe { slice::from_raw_parts(self.touches.start().cast(), self.table.get().capacity()) }
    }
}
