//! One packed block: its header, its directory and its exceptions.
//!
//! A block may be damaged, and another process may write to it meanwhile. So each number that
//! decides an address is read once and checked.

use std::{ptr, slice};

use super::avx2;
use super::tile::{self, MAX_BASE, Scratch, Summary, VALUES};
use crate::pages::{Run, STREAMING_RUN_BYTES};
use crate::streaming;

const MAGIC: u32 = u32::from_le_bytes(*b"KVP\x01");
const HEADER_BYTES: usize = 8;
const ALIGNMENT: usize = 128;
/// The vector code takes 64 values at a time.
const ROW_BYTES: usize = 128;
const VALUES_PER_EXCEPTION: usize = 64;
const MAX_PLAIN_BYTES: usize = 1 << 30;
const END_BITS: u32 = 24;

/// Where the parts of a packed block lie.
pub struct Format {
    pub plain_bytes: usize,
    pub bytes: usize,
    tiles_at: usize,
    exceptions_at: usize,
    max_exceptions: usize,
}

impl Format {
    pub fn of(plain_bytes: usize) -> Option<Self> {
        if !(1..=MAX_PLAIN_BYTES).contains(&plain_bytes) || !plain_bytes.is_multiple_of(ALIGNMENT) {
            return None;
        }
        let values = plain_bytes / 2;
        let tiles_at = (HEADER_BYTES + 4 * values.div_ceil(VALUES)).next_multiple_of(ALIGNMENT);
        let exceptions_at = tiles_at + values / 2 * 3;
        let max_exceptions = values / VALUES_PER_EXCEPTION;
        let bytes = exceptions_at + 2 * max_exceptions;
        Some(Self { plain_bytes, bytes, tiles_at, exceptions_at, max_exceptions })
    }

    /// Each tile's entry in the directory, its own offset, and its number of values.
    fn tiles(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let values = self.plain_bytes / 2;
        (0..values.div_ceil(VALUES)).map(move |tile| {
            let first = tile * VALUES;
            (HEADER_BYTES + 4 * tile, self.tiles_at + first / 2 * 3, VALUES.min(values - first))
        })
    }
}

/// One page's bytes, from first to last.
pub struct Page<'a> {
    runs: &'a [Run],
    number: usize,
    passed: usize,
    /// Whether the batch is so large that its stores should bypass the cache.
    streams: bool,
}

impl<'a> Page<'a> {
    pub fn new(runs: &'a [Run], number: usize, streams: bool) -> Self {
        Self { runs, number, passed: 0, streams }
    }

    /// Where `next` will start, or null at the end.
    #[inline(always)]
    fn position(&self) -> *mut u8 {
        let address = |run: &Run| run.address + self.number * run.stride + self.passed;
        ptr::with_exposed_provenance_mut(self.runs.first().map_or(0, address))
    }

    /// The next contiguous bytes: at most `most`, and none from an empty run.
    #[inline(always)]
    fn next(&mut self, most: usize) -> (*mut u8, usize) {
        let (run, start) = (self.runs[0], self.position());
        let length = most.min(run.length - self.passed);
        self.passed += length;
        if self.passed == run.length {
            (self.runs, self.passed) = (&self.runs[1..], 0);
        }
        (start, length)
    }
}

/// Returns whether the page fits. With no `block`, which has a start and a size, that is all.
///
/// # Safety
/// The page must be mapped and of the format's size. The block must be writable and no smaller.
pub unsafe fn pack(format: &Format, page: Page, block: Option<(*mut u8, usize)>) -> bool {
    avx2::vectorised(
        #[inline(always)]
        || unsafe { pack_tiles(format, page, block) },
    )
}

/// Returns whether the block was well formed.
///
/// # Safety
/// The page must be writable, and both it and the block of the format's size.
pub unsafe fn unpack(format: &Format, block: *const u8, page: Page) -> bool {
    avx2::vectorised(
        #[inline(always)]
        || unsafe { unpack_tiles(format, block, page) },
    )
}

#[inline(always)]
unsafe fn pack_tiles(format: &Format, mut page: Page, block: Option<(*mut u8, usize)>) -> bool {
    let put = |at: usize, bytes: &[u8]| {
        if let Some((start, _)) = block {
            unsafe { bytes.as_ptr().copy_to_nonoverlapping(start.add(at), bytes.len()) }
        }
    };
    let has_rows =
        streaming::available() && page.runs.iter().all(|run| run.length % ROW_BYTES == 0);
    let streams = page.streams && block.is_some_and(|(start, _)| start.align_offset(32) == 0);
    let (mut highs, mut unwanted) = (Scratch::new(), [0; VALUES / 2 * 3]);
    let mut used = 0;
    for (entry_at, tile_at, count) in format.tiles() {
        let highs = &mut highs.0[..count];
        let target =
            block.map_or(unwanted.as_mut_ptr(), |(start, _)| unsafe { start.add(tile_at) });
        let summary = if has_rows {
            unsafe { split_rows(&mut page, target, highs, streams) }
        } else {
            unsafe { split_any(&mut page, target, highs) }
        };
        let base = summary.base(count);
        for (row, values) in highs.as_chunks().0.iter().enumerate() {
            let mut bits = if has_rows {
                unsafe { avx2::outside(values, base) }
            } else {
                tile::outside(values, base)
            };
            while bits != 0 {
                if used == format.max_exceptions {
                    return false;
                }
                let exception = tile::exception(highs, 64 * row + bits.trailing_zeros() as usize);
                put(format.exceptions_at + 2 * used, &exception.to_le_bytes());
                (used, bits) = (used + 1, bits & (bits - 1));
            }
        }
        put(entry_at, &(used as u32 | u32::from(base) << END_BITS).to_le_bytes());
    }
    put(0, &MAGIC.to_le_bytes());
    put(4, &(format.plain_bytes as u32).to_le_bytes());
    if let Some((start, size)) = block {
        // The room may hold an evicted block's bytes.
        let directory_end = HEADER_BYTES + 4 * format.plain_bytes.div_ceil(2 * VALUES);
        for gap in [directory_end..format.tiles_at, format.exceptions_at + 2 * used..size] {
            unsafe { start.add(gap.start).write_bytes(0, gap.len()) }
        }
    }
    true
}

/// Writes the page's next values to the tile at `target`, and leaves their high bytes in `highs`.
#[inline(always)]
unsafe fn split_any(page: &mut Page, target: *mut u8, highs: &mut [u8]) -> Summary {
    let (count, mut done) = (highs.len(), 0);
    let (lows, codes) =
        unsafe { slice::from_raw_parts_mut(target, count / 2 * 3) }.split_at_mut(count);
    while done < 2 * count {
        let (start, length) = page.next(2 * count - done);
        tile::split(unsafe { slice::from_raw_parts(start, length) }, done, lows, highs);
        done += length;
    }
    tile::encode(highs, codes);
    tile::summary(highs)
}

/// `split_any`, with AVX2, for a page whose runs are whole rows.
#[inline(always)]
unsafe fn split_rows(page: &mut Page, target: *mut u8, highs: &mut [u8], streams: bool) -> Summary {
    let (count, mut done, mut summary) = (highs.len(), 0, Summary::default());
    while done < count {
        let (start, length) = page.next(2 * (count - done));
        summary = summary.and(unsafe {
            let targets = (target.add(done), target.add(count + done / 2));
            let source = (slice::from_raw_parts(start, length), page.position().cast_const());
            avx2::split(source, targets, &mut highs[done..], streams)
        });
        done += length / 2;
    }
    summary
}

#[inline(always)]
unsafe fn unpack_tiles(format: &Format, block: *const u8, mut page: Page) -> bool {
    let word =
        |at: usize| u32::from_le_bytes(unsafe { block.add(at).cast::<[u8; 4]>().read_volatile() });
    let half =
        |at: usize| u16::from_le_bytes(unsafe { block.add(at).cast::<[u8; 2]>().read_volatile() });
    if word(0) != MAGIC || word(4) as usize != format.plain_bytes {
        return false;
    }
    let (mut highs, has_avx2) = (Scratch::new(), streaming::available());
    let mut used = 0;
    for (entry_at, tile_at, count) in format.tiles() {
        let entry = word(entry_at);
        let (base, end) = ((entry >> END_BITS) as u8, entry as usize % (1 << END_BITS));
        if base > MAX_BASE || !(used..=format.max_exceptions).contains(&end) {
            return false;
        }
        let tile = unsafe { slice::from_raw_parts(block.add(tile_at), count / 2 * 3) };
        let ((lows, codes), highs) = (tile.split_at(count), &mut highs.0[..count]);
        tile::decode(codes, base, highs);
        if !tile::patch(highs, (used..end).map(|at| half(format.exceptions_at + 2 * at))) {
            return false;
        }
        used = end;
        let mut done = 0;
        while done < 2 * count {
            let (start, length) = page.next(2 * count - done);
            let mut joined = 0;
            if has_avx2 && done % 2 == 0 {
                let halves = (&lows[done / 2..][..length / 2], &highs[done / 2..]);
                let in_next_tile = tile.as_ptr_range().end.wrapping_add(done / 4 * 3);
                let streams = page.streams && length >= STREAMING_RUN_BYTES;
                joined = unsafe { avx2::join(halves, in_next_tile, start, streams) };
            }
            let rest = unsafe { slice::from_raw_parts_mut(start.add(joined), length - joined) };
            tile::join(lows, highs, done + joined, rest);
            done += length;
        }
    }
    true
}
