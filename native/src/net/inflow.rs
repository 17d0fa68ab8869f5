//! Where a stream's next bytes go. Python makes one, an engine feeds it, and Python reads the result.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::landing::{ADDRESS_BYTES, Landed, Landing, Place};
use super::lock;
use super::writer::Writer;
use crate::buffer::Buffer;
use crate::streaming;

/// A run's first place, that block's metadata, and the checksums.
type LandedRun = (usize, Vec<u8>, Vec<u64>);

/// Fills buffers, in order.
struct Filling {
    buffers: Vec<Buffer>,
    index: usize,
    offset: usize,
    /// None unless they are wanted.
    checksums: Option<Vec<u64>>,
    writer: Option<Writer>,
}

impl Filling {
    fn wanted(&self) -> usize {
        self.buffers.get(self.index).map_or(0, |buffer| buffer.len() - self.offset)
    }

    fn feed(&mut self, bytes: &[u8]) {
        let buffer = &self.buffers[self.index];
        let target = buffer.range(self.offset, bytes.len()).expect("no more than was wanted");
        if let Some(checksums) = &mut self.checksums {
            // SAFETY: the export is writable, and outlives the writer.
            let start = || unsafe { Writer::new(buffer.start(), buffer.len()) };
            checksums.extend(self.writer.get_or_insert_with(start).write(bytes));
        } else {
            // SAFETY: the export is writable, and covers the range.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) };
        }
        self.offset += bytes.len();
        if self.offset == buffer.len() {
            (self.index, self.offset, self.writer) = (self.index + 1, 0, None);
        }
    }
}

enum Goal {
    Fill(Filling),
    /// With the export in which its places lie.
    Land(Landing, #[expect(dead_code, reason = "it is only kept alive")] Buffer),
    Closed,
}

/// The engines' handle. It holds nothing of Python's once `Inflow` is closed or gone, so any
/// thread may drop it.
pub struct Intake {
    goal: Mutex<Goal>,
    /// Under a lock of its own, so that Python never waits for a copy.
    landed: Mutex<Landed>,
    has_begun: AtomicBool,
    /// Whether it takes checksums, which is no work for the event loop's thread.
    pub is_bulk: bool,
}

impl Intake {
    pub fn feeder(&self) -> Feeder<'_> {
        Feeder { goal: lock(&self.goal), intake: self }
    }
}

pub struct Feeder<'a> {
    goal: MutexGuard<'a, Goal>,
    intake: &'a Intake,
}

impl Feeder<'_> {
    /// The most that `feed` takes next; 0 at the end.
    pub fn wanted(&self) -> usize {
        match &*self.goal {
            Goal::Fill(filling) => filling.wanted(),
            Goal::Land(landing, _) => landing.wanted(),
            Goal::Closed => 0,
        }
    }

    /// Takes from 1 to `wanted` bytes.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.intake.has_begun.store(true, Ordering::Relaxed);
        match &mut *self.goal {
            Goal::Fill(filling) => filling.feed(bytes),
            Goal::Land(landing, _) => landing.feed(bytes, || lock(&self.intake.landed)),
            Goal::Closed => {}
        }
    }
}

impl Drop for Feeder<'_> {
    fn drop(&mut self) {
        streaming::fence();
    }
}

#[pyclass(frozen, module = "kvcached._native")]
pub struct Inflow {
    pub intake: Arc<Intake>,
}

#[pymethods]
impl Inflow {
    #[staticmethod]
    #[pyo3(signature = (buffers, *, checksums = false))]
    fn filling(buffers: Vec<Bound<'_, PyAny>>, checksums: bool) -> PyResult<Self> {
        let mut buffers = buffers.iter().map(Buffer::writable).collect::<PyResult<Vec<_>>>()?;
        buffers.retain(|buffer| buffer.len() > 0);
        let sums = checksums.then(Vec::new);
        let filling = Filling { buffers, index: 0, offset: 0, checksums: sums, writer: None };
        Ok(Self::new(Goal::Fill(filling), checksums))
    }

    #[staticmethod]
    fn landing(
        header_limits: Vec<usize>,
        memory: &Bound<'_, PyAny>,
        addresses: &[u8],
        offsets: Vec<usize>,
        sizes: Vec<usize>,
    ) -> PyResult<Self> {
        let addresses = addresses.as_chunks::<ADDRESS_BYTES>().0;
        if offsets.len() != sizes.len() || offsets.len() > addresses.len() || sizes.contains(&0) {
            return Err(PyValueError::new_err("each offset needs an address and a size"));
        }
        let memory = Buffer::writable(memory)?;
        let mut places = Vec::with_capacity(offsets.len());
        for ((&address, offset), size) in addresses.iter().zip(offsets).zip(sizes) {
            places.push(Place { address, target: memory.require(offset, size)?, size });
        }
        // SAFETY: the goal holds the export for as long as it holds the landing.
        let landing = unsafe { Landing::new(header_limits, places) };
        Ok(Self::new(Goal::Land(landing, memory), true))
    }

    #[getter]
    fn has_begun(&self) -> bool {
        self.intake.has_begun.load(Ordering::Relaxed)
    }

    fn head(&self) -> Vec<u8> {
        match &*lock(&self.intake.goal) {
            Goal::Land(landing, _) => landing.head.clone(),
            _ => Vec::new(),
        }
    }

    fn checksums(&self) -> Vec<u64> {
        match &*lock(&self.intake.goal) {
            Goal::Fill(Filling { checksums: Some(checksums), .. }) => checksums.clone(),
            _ => Vec::new(),
        }
    }

    fn take_landed(&self) -> Vec<LandedRun> {
        let runs = std::mem::take(&mut lock(&self.intake.landed).runs);
        runs.into_iter().map(|run| (run.first_place, run.first_meta, run.checksums)).collect()
    }

    fn close(&self) {
        // The exports are given up after the lock.
        let _goal = std::mem::replace(&mut *lock(&self.intake.goal), Goal::Closed);
    }
}

impl Inflow {
    fn new(goal: Goal, is_bulk: bool) -> Self {
        let (goal, landed, has_begun) = (Mutex::new(goal), Mutex::default(), false.into());
        Self { intake: Arc::new(Intake { goal, landed, has_begun, is_bulk }) }
    }
}

impl Drop for Inflow {
    fn drop(&mut self) {
        self.close();
    }
}
