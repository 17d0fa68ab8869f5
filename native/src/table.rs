//! The reader of the shared table. `kvcached/wire/table.py` has the layout and its rules.
//!
//! Another process writes the table, so every word is loaded atomically and no value is trusted.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::types::{PyBytes, PyList, PySequence};
use pyo3::{ffi, prelude::*};
use twox_hash::XxHash3_64;

use crate::buffer::Buffer;
use crate::copy::{Copier, Destination, Span};

const VERSION: u32 = 1;
const HEADER_BYTES: usize = 4096;
const PAGE_BYTES: usize = 4096;
// The header's live fields, as indexes of 64-bit words.
const EPOCH: usize = 8;
const HEARTBEAT: usize = 9;
const LIFE_WORD: usize = 11;
const UNLINKS: usize = 16;
const OWNER_DIED: u32 = 0x4000_0000;
const IN_RAM: u32 = 1 << 2;
const STORED: u32 = IN_RAM | 1 << 3;
const MAX_PROBES: usize = 2048;

#[repr(C)]
struct Entry {
    generation: AtomicU64,
    digest: [AtomicU64; 4],
    first_layer: AtomicU32,
    layers: AtomicU32,
    size: AtomicU32,
    tiers: AtomicU32,
    page: AtomicU32,
    next: AtomicU32,
}

impl Entry {
    fn is_named(&self, digest: &[u8; 32]) -> bool {
        let (words, _) = digest.as_chunks();
        self.digest.iter().zip(words).all(|(ours, word)| ours.load(Relaxed).to_ne_bytes() == *word)
    }

    /// Whether everything read since `generation` was loaded belongs to one block.
    fn is_still(&self, generation: u64) -> bool {
        fence(Acquire);
        self.generation.load(Relaxed) == generation
    }
}

/// The members of Python's `Stop`, in order.
#[derive(Clone, Copy)]
pub enum Stop {
    End,
    Miss,
    Unsure,
}

/// A consistent copy of an entry.
pub struct Block {
    pub number: u32,
    generation: u64,
    first_layer: u32,
    layers: u32,
    size: u32,
    tiers: u32,
    page: u32,
}

/// Blocks' numbers, generations, offsets and sizes.
type Places = (Vec<u32>, Vec<u64>, Vec<usize>, Vec<usize>);

/// The daemon's signs of life.
pub struct Pulse {
    pub epoch: u64,
    pub heartbeat: f64,
}

#[pyclass(frozen, module = "kvcached._native")]
pub struct SharedTable {
    memory: Buffer,
    arena: Buffer,
    buckets: usize,
    entries_offset: usize,
    capacity: usize,
}

#[pymethods]
impl SharedTable {
    #[new]
    fn new(
        version: u32,
        memory: &Bound<'_, PyAny>,
        arena: &Bound<'_, PyAny>,
        buckets: u32,
        entries_offset: usize,
        capacity: u32,
    ) -> PyResult<Self> {
        if version != VERSION {
            return Err(PyValueError::new_err("kvcached._native is out of date: build it again"));
        }
        let (memory, arena) = (Buffer::readable(memory)?, Buffer::readable(arena)?);
        let (buckets, capacity) = (buckets as usize, capacity as usize);
        memory.require(HEADER_BYTES, buckets.saturating_mul(4))?;
        let entries =
            memory.require(entries_offset, capacity.saturating_mul(size_of::<Entry>()))?;
        let aligned = [memory.start(), entries].iter().all(|at| at.cast::<Entry>().is_aligned());
        if !(aligned && buckets.is_power_of_two()) {
            return Err(PyValueError::new_err("the shared table's layout is impossible"));
        }
        Ok(Self { memory, arena, buckets, entries_offset, capacity })
    }

    #[pyo3(name = "match")]
    fn match_run(
        &self,
        digests: &Bound<'_, PyAny>,
        layer: u32,
        run: &Bound<'_, PyList>,
    ) -> PyResult<u8> {
        for digest in digests.try_iter()? {
            match self.find(&digest?, layer)? {
                Ok(block) => run.append(block.number)?,
                Err(stop) => return Ok(stop as u8),
            }
        }
        Ok(Stop::End as u8)
    }

    fn read(
        &self,
        digests: &Bound<'_, PySequence>,
        start: usize,
        layer: u32,
        whole: bool,
        out: &Bound<'_, PySequence>,
        run: &Bound<'_, PyList>,
    ) -> PyResult<u8> {
        let py = digests.py();
        let (mut plan, mut exports, mut fresh) = (Vec::new(), Vec::new(), Vec::new());
        let mut stop = Stop::End;
        for position in start..digests.len()? {
            let found = self.find(&digests.get_item(position)?, layer)?;
            let (block, (source, length)) = match found.and_then(|it| self.place(it, layer, whole))
            {
                Ok(placed) => placed,
                Err(reason) => {
                    stop = reason;
                    break;
                }
            };
            let wanted = out.get_item(position)?;
            let target = if wanted.is_none() {
                let (bytes, target) = unfilled_bytes(py, length)?;
                fresh.push((position, bytes));
                target
            } else {
                let export = Buffer::writable(&wanted)?;
                if export.len() != length {
                    stop = Stop::Unsure;
                    break;
                }
                let target = export.start();
                exports.push(export);
                target
            };
            plan.push((block, Span { source, target, length }));
        }
        let destination =
            if fresh.is_empty() { Destination::Caller } else { Destination::FreshMemory };
        // SAFETY: `self.arena`, `exports` and `fresh` hold every span.
        let intact = unsafe { self.copy_intact(py, &plan, destination) };
        for (position, bytes) in fresh.into_iter().filter(|(at, _)| *at < start + intact) {
            out.set_item(position, bytes)?;
        }
        for (block, _) in &plan[..intact] {
            run.append(block.number)?;
        }
        Ok(if intact < plan.len() { Stop::Unsure } else { stop } as u8)
    }

    /// The leading blocks in RAM that have from `least` to `most` bytes.
    fn sized_places(
        &self,
        digests: &Bound<'_, PyAny>,
        least: usize,
        most: usize,
    ) -> PyResult<Places> {
        let (mut numbers, mut generations, mut offsets, mut sizes) = Places::default();
        for digest in digests.try_iter()? {
            match self.find(&digest?, 0)?.and_then(|block| self.place(block, 0, true)) {
                Ok((block, (start, length))) if (least..=most).contains(&length) => {
                    numbers.push(block.number);
                    generations.push(block.generation);
                    offsets.push(start.addr() - self.arena.start().addr());
                    sizes.push(length);
                }
                _ => break,
            }
        }
        Ok((numbers, generations, offsets, sizes))
    }

    /// How many leading blocks are still what and where `sized_places` found them.
    fn unchanged(&self, numbers: Vec<usize>, generations: Vec<u64>) -> usize {
        let is_still = |&(number, generation): &(usize, u64)| {
            self.entries().get(number).is_some_and(|entry| entry.is_still(generation))
        };
        numbers.into_iter().zip(generations).take_while(is_still).count()
    }
}

impl SharedTable {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// None if the daemon has stopped or died, or if its death would not show.
    pub fn pulse(&self) -> Option<Pulse> {
        let (epoch, life_word) = (self.header(EPOCH), self.header(LIFE_WORD) as usize);
        if epoch == 0 || !(1..HEADER_BYTES / 4).contains(&life_word) {
            return None;
        }
        // SAFETY: the word lies in the header, which lies before the heads.
        let life = unsafe { &*self.memory.start().cast::<AtomicU32>().add(life_word) };
        let heartbeat = f64::from_bits(self.header(HEARTBEAT));
        (life.load(Relaxed) & OWNER_DIED == 0).then_some(Pulse { epoch, heartbeat })
    }

    /// Copies blocks, and returns how many leading ones did not change meanwhile.
    ///
    /// # Safety
    /// Every span must stay mapped, and its target writable.
    pub unsafe fn copy_intact(
        &self,
        py: Python<'_>,
        plan: &[(Block, Span)],
        destination: Destination,
    ) -> usize {
        let copy = |copier: &Copier, (block, span): &(Block, Span)| {
            unsafe { copier.copy(span) };
            self.entries()[block.number as usize].is_still(block.generation)
        };
        let intact = Copier::batch(py, plan, |(_, span)| Some(span), destination, copy);
        intact.into_iter().take_while(|&is_intact| is_intact).count()
    }

    fn entries(&self) -> &[Entry] {
        // SAFETY: `new` checked the range and its alignment.
        unsafe {
            slice::from_raw_parts(
                self.memory.start().add(self.entries_offset).cast(),
                self.capacity,
            )
        }
    }

    fn heads(&self) -> &[AtomicU32] {
        // SAFETY: as in `entries`.
        unsafe { slice::from_raw_parts(self.memory.start().add(HEADER_BYTES).cast(), self.buckets) }
    }

    fn header(&self, word: usize) -> u64 {
        // SAFETY: the header lies before the heads.
        acquire(unsafe { &*self.memory.start().cast::<AtomicU64>().add(word) })
    }

    fn find(&self, digest: &Bound<'_, PyAny>, layer: u32) -> PyResult<Result<Block, Stop>> {
        Ok(self.probe(digest.cast::<PyBytes>()?.as_bytes().try_into()?, layer))
    }

    pub fn probe(&self, digest: &[u8; 32], layer: u32) -> Result<Block, Stop> {
        let unlinks = self.header(UNLINKS);
        let bucket = XxHash3_64::oneshot(digest) as usize & (self.buckets - 1);
        let mut number = self.heads()[bucket].load(Relaxed);
        for _ in 0..MAX_PROBES {
            fence(Acquire);
            if number == 0 {
                return Err(if self.header(UNLINKS) == unlinks {
                    Stop::Miss
                } else {
                    Stop::Unsure
                });
            }
            let entry = self.entries().get(number as usize).ok_or(Stop::Unsure)?;
            let generation = acquire(&entry.generation);
            if entry.is_named(digest) {
                let block = Block {
                    number,
                    generation,
                    tiers: entry.tiers.load(Relaxed),
                    first_layer: entry.first_layer.load(Relaxed),
                    layers: entry.layers.load(Relaxed),
                    size: entry.size.load(Relaxed),
                    page: entry.page.load(Relaxed),
                };
                if generation & 1 == 1 || !entry.is_still(generation) {
                    break;
                }
                let covers =
                    layer.checked_sub(block.first_layer).is_some_and(|it| it < block.layers);
                if covers && block.tiers & STORED != 0 {
                    return Ok(block);
                }
            }
            number = entry.next.load(Relaxed);
        }
        Err(Stop::Unsure)
    }

    /// Where in the arena the wanted bytes lie, and how many they are.
    pub fn place(
        &self,
        block: Block,
        layer: u32,
        whole: bool,
    ) -> Result<(Block, (*const u8, usize)), Stop> {
        let skipped = (layer - block.first_layer) as usize;
        let length = if whole { block.size } else { block.size / block.layers } as usize;
        if block.tiers & IN_RAM == 0 || length == 0 || (whole && skipped != 0) {
            return Err(Stop::Unsure);
        }
        let offset =
            (block.page as usize).saturating_mul(PAGE_BYTES).saturating_add(skipped * length);
        Ok((block, (self.arena.range(offset, length).ok_or(Stop::Unsure)?, length)))
    }
}

/// Only relaxed loads are certain to work on a read-only mapping.
fn acquire(word: &AtomicU64) -> u64 {
    let value = word.load(Relaxed);
    fence(Acquire);
    value
}

/// A `bytes` object that must be filled before Python sees it.
fn unfilled_bytes(py: Python<'_>, length: usize) -> PyResult<(Bound<'_, PyAny>, *mut u8)> {
    // SAFETY: without a source, CPython returns a new object that its creator may write to.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(ptr::null(), length as ffi::Py_ssize_t);
        let bytes = Bound::from_owned_ptr_or_err(py, object)?;
        Ok((bytes, ffi::PyBytes_AsString(object).cast()))
    }
}
