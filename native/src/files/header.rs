//! The first page of a `.kvb` file. It repeats `kvcached/wire/kvb.py`: change both.

use twox_hash::XxHash3_64;

pub const HEADER_BYTES: usize = 4096;
const MAGIC: &[u8; 8] = b"\x89KVB\r\n\x1a\n";
const VERSION: u32 = 1;
const SEALED_AT: usize = 16;
const META_AT: usize = 24;
/// Packed metadata starts with the address, the layer count, the size and the checksum.
const IDENTITY_BYTES: usize = 56;
const SIZE_AT: usize = 40;

/// Aligned, as O_DIRECT needs.
#[repr(C, align(4096))]
pub struct Header(pub [u8; HEADER_BYTES]);

impl Header {
    pub fn fill(&mut self, meta: &[u8]) {
        let page = &mut self.0;
        page.fill(0);
        page[..8].copy_from_slice(MAGIC);
        page[SEALED_AT..][..4].copy_from_slice(&VERSION.to_le_bytes());
        page[SEALED_AT + 4..][..4].copy_from_slice(&(meta.len() as u32).to_le_bytes());
        page[META_AT..][..meta.len()].copy_from_slice(meta);
        let seal = XxHash3_64::oneshot(&page[SEALED_AT..]);
        page[8..SEALED_AT].copy_from_slice(&seal.to_le_bytes());
    }

    /// Whether this is an intact header for the bytes that `meta` names.
    pub fn describes(&self, meta: &[u8]) -> bool {
        let page = &self.0;
        page.starts_with(MAGIC)
            && page[8..SEALED_AT] == XxHash3_64::oneshot(&page[SEALED_AT..]).to_le_bytes()
            && page[SEALED_AT..][..4] == VERSION.to_le_bytes()
            && number(&page[SEALED_AT + 4..][..4]) <= HEADER_BYTES - META_AT
            && page[META_AT..][..IDENTITY_BYTES] == meta[..IDENTITY_BYTES]
    }
}

/// The size of the block, or `None` if `meta` cannot be a header's metadata.
pub fn block_bytes(meta: &[u8]) -> Option<usize> {
    let fits = (IDENTITY_BYTES..=HEADER_BYTES - META_AT).contains(&meta.len());
    fits.then(|| number(&meta[SIZE_AT..][..8]))
}

fn number(little_endian: &[u8]) -> usize {
    little_endian.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}
