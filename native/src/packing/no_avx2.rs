//! `avx2.rs` for CPUs other than x86-64, where the compiler vectorises `tile.rs` by itself.

use super::tile::{self, Summary};

#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    work()
}

pub unsafe fn split(
    _: (&[u8], *const u8),
    _: (*mut u8, *mut u8),
    _: &mut [u8],
    _: bool,
) -> Summary {
    unreachable!("`streaming::available` is false")
}

pub unsafe fn outside(highs: &[u8; 64], base: u8) -> u64 {
    tile::outside(highs, base)
}

pub unsafe fn join(_: (&[u8], &[u8]), _: *const u8, _: *mut u8, _: bool) -> usize {
    unreachable!("`streaming::available` is false")
}
