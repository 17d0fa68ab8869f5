//! Reads frames of the peer protocol, and lands the blocks that were expected in their places.
//!
//! It repeats layouts from `kvcached/wire/frame.py` and `meta.py`. It judges nothing: it stops
//! at the first frame that is not just as expected, and Python reads that one.

use std::collections::VecDeque;
use std::ops::{DerefMut, Range};

use super::writer::Writer;

const PREFIX_BYTES: usize = 16;
const MAGIC_AND_VERSION: &[u8] = b"KV\x01";
const BLOCKS: u8 = 3;
const MAX_BODY_BYTES: u64 = 1 << 30;

pub const ADDRESS_BYTES: usize = 36;
// The fields of a block's metadata.
const DIGEST: Range<usize> = 0..32;
const SHAPE: Range<usize> = 32..48;
const SIZE: Range<usize> = 40..48;
const CHECKSUM: Range<usize> = 48..56;
const FIRST_PUT: Range<usize> = 56..64;
const HAS_PARENT: usize = 64;
const PARENT: Range<usize> = 65..97;
const SCOPE: usize = 97;

/// Room for one expected block.
pub struct Place {
    pub address: [u8; ADDRESS_BYTES],
    pub target: *mut u8,
    pub size: usize,
}

// SAFETY: `target` belongs to no thread.
unsafe impl Send for Place {}

/// Blocks in consecutive places, each the child of the one before and otherwise like the first.
pub struct Run {
    pub first_place: usize,
    pub first_meta: Vec<u8>,
    /// Empty for a single block whose bytes do not match its checksum.
    pub checksums: Vec<u64>,
}

/// The runs that have landed since Python last asked.
#[derive(Default)]
pub struct Landed {
    pub runs: Vec<Run>,
    last_digest: [u8; 32],
}

impl Landed {
    fn add(&mut self, place: usize, meta: &[u8], checksum: u64) {
        let is_intact = checksum == number(&meta[CHECKSUM]);
        let follows = meta[HAS_PARENT] == 1 && meta[PARENT] == self.last_digest;
        self.last_digest.copy_from_slice(&meta[DIGEST]);
        match self.runs.last_mut() {
            Some(Run { first_place, first_meta, checksums })
                if is_intact
                    && follows
                    && !checksums.is_empty()
                    && *first_place + checksums.len() == place
                    && [SHAPE, FIRST_PUT]
                        .into_iter()
                        .all(|at| meta[at.clone()] == first_meta[at])
                    && meta[SCOPE..] == first_meta[SCOPE..] =>
            {
                checksums.push(checksum);
            }
            _ => self.runs.push(Run {
                first_place: place,
                first_meta: meta.to_vec(),
                checksums: Vec::from_iter(is_intact.then_some(checksum)),
            }),
        }
    }
}

pub struct Landing {
    /// The longest header of each operation, from 1 on.
    header_limits: Vec<usize>,
    places: Vec<Place>,
    /// Blocks come in the order of the request, so no place before this one is filled any more.
    next_place: usize,
    /// The current frame's prefix and header, as far as they have come.
    pub head: Vec<u8>,
    /// The length at which `head` is looked at again.
    head_bytes: usize,
    /// The current frame's unfinished blocks: their places, and where `head` describes them.
    coming: VecDeque<(usize, Range<usize>)>,
    writer: Option<Writer>,
}

impl Landing {
    /// # Safety
    /// The places must stay writable for as long as `feed` is called.
    pub unsafe fn new(header_limits: Vec<usize>, places: Vec<Place>) -> Self {
        Self {
            header_limits,
            places,
            next_place: 0,
            head: Vec::new(),
            head_bytes: PREFIX_BYTES,
            coming: VecDeque::new(),
            writer: None,
        }
    }

    /// The most that `feed` takes next; 0 once it has stopped.
    pub fn wanted(&self) -> usize {
        self.writer.as_ref().map_or(self.head_bytes - self.head.len(), Writer::left)
    }

    /// `landed` is called at the end of each block.
    pub fn feed<L: DerefMut<Target = Landed>>(&mut self, bytes: &[u8], landed: impl FnOnce() -> L) {
        if let Some(writer) = &mut self.writer {
            if let Some(checksum) = writer.write(bytes) {
                let (place, meta) = self.coming.pop_front().expect("a writer has a block");
                crate::streaming::fence();
                landed().add(place, &self.head[meta], checksum);
                self.start_block();
            }
            return;
        }
        self.head.extend_from_slice(bytes);
        if self.head.len() < self.head_bytes {
            return;
        }
        if self.head_bytes == PREFIX_BYTES {
            self.head_bytes += self.header_bytes().unwrap_or(0);
        } else if let Some(coming) = self.expected_blocks() {
            self.coming = coming;
            self.start_block();
        }
    }

    /// The length of the header, if the prefix is within the limits.
    fn header_bytes(&self) -> Option<usize> {
        let (operation, length) = (self.head[3], number(&self.head[4..8]) as usize);
        let limit = *self.header_limits.get(usize::from(operation).checked_sub(1)?)?;
        let body_limit = if operation == BLOCKS { MAX_BODY_BYTES } else { 0 };
        let is_ours = self.head.starts_with(MAGIC_AND_VERSION);
        (is_ours && length <= limit && self.body_bytes() <= body_limit).then_some(length)
    }

    fn body_bytes(&self) -> u64 {
        number(&self.head[8..PREFIX_BYTES])
    }

    /// The frame's blocks, if each has a place of its address and size.
    fn expected_blocks(&self) -> Option<VecDeque<(usize, Range<usize>)>> {
        if self.head[3] != BLOCKS {
            return None;
        }
        let mut blocks = VecDeque::new();
        let (mut position, mut next_place, mut total) = (PREFIX_BYTES, self.next_place, 0);
        while position < self.head.len() {
            let start = position + 2;
            position = start + number(self.head.get(position..start)?) as usize;
            let meta = self.head.get(start..position).filter(|meta| meta.len() > SCOPE)?;
            let place = (next_place..self.places.len())
                .find(|&place| meta.starts_with(&self.places[place].address))
                .filter(|&place| self.places[place].size as u64 == number(&meta[SIZE]))?;
            blocks.push_back((place, start..position));
            next_place = place + 1;
            total += self.places[place].size as u64;
        }
        (total == self.body_bytes()).then_some(blocks)
    }

    /// Turns to the frame's next block, or else to the next frame.
    fn start_block(&mut self) {
        self.writer = self.coming.front().map(|&(place, _)| {
            self.next_place = place + 1;
            let Place { target, size, .. } = self.places[place];
            // SAFETY: see `new`.
            unsafe { Writer::new(target, size) }
        });
        if self.writer.is_none() {
            self.head.clear();
            self.head_bytes = PREFIX_BYTES;
        }
    }
}

/// A little-endian number of up to eight bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}
