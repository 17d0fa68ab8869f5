//! The loops that touch memory, for AVX2. Streaming stores must be followed by `streaming::fence`.

use std::arch::x86_64::*;

use super::tile::{MAGNITUDE, Summary, WINDOW};

const PREFETCH_BYTES: usize = 2048;

/// Runs `work`, and whatever is inlined into it, compiled for AVX2 if this CPU has that.
#[inline(always)]
pub fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[target_feature(enable = "avx2")]
    fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    // SAFETY: the CPU has AVX2.
    if crate::streaming::available() { unsafe { with_avx2(work) } } else { work() }
}

/// `tile::split`, `tile::encode` and `tile::summary` in one pass, for whole rows of 64 values.
///
/// `following` is where the page goes on after `plain`, and is only prefetched.
///
/// # Safety
/// The CPU must have AVX2. `lows` and `codes` must have room, and be aligned if `streams`.
#[target_feature(enable = "avx2")]
pub unsafe fn split(
    (plain, following): (&[u8], *const u8),
    (lows, codes): (*mut u8, *mut u8),
    highs: &mut [u8],
    streams: bool,
) -> Summary {
    let (byte, word) = (|it: u8| _mm256_set1_epi8(it as i8), |it| _mm256_set1_epi16(it));
    // Packing works within each half of a register.
    let narrow = |[a, b]: [__m256i; 2]| _mm256_permute4x64_epi64::<0xd8>(_mm256_packus_epi16(a, b));
    let (mut largest, mut sums) = (byte(0), byte(0));
    let distance = PREFETCH_BYTES.min(plain.len());
    let (last_near, near) = (plain.len() - distance, plain.as_ptr().wrapping_add(distance));
    let far = following.wrapping_sub(last_near);
    let rows = plain.as_chunks::<128>().0.iter().zip(highs.as_chunks_mut::<64>().0);
    for (row, (plain, highs)) in rows.enumerate() {
        let mut pairs = [byte(0); 2];
        let ahead = if 128 * row < last_near { near } else { far }.wrapping_add(128 * row);
        for (half, pair) in pairs.iter_mut().enumerate() {
            let from = plain[64 * half..].as_ptr();
            _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(64 * half).cast());
            let [a, b] = unsafe { [load(from), load(from.add(32))] };
            let low = narrow([_mm256_and_si256(a, word(0xff)), _mm256_and_si256(b, word(0xff))]);
            let high = narrow([_mm256_srli_epi16::<8>(a), _mm256_srli_epi16::<8>(b)]);
            unsafe { store(lows.add(64 * row + 32 * half), low, streams) };
            unsafe { _mm256_storeu_si256(highs[32 * half..].as_mut_ptr().cast(), high) };
            let magnitude = _mm256_and_si256(high, byte(MAGNITUDE));
            largest = _mm256_max_epu8(largest, magnitude);
            sums = _mm256_add_epi64(sums, _mm256_sad_epu8(magnitude, byte(0)));
            let sign = _mm256_and_si256(_mm256_srli_epi16::<4>(high), byte(WINDOW));
            let code = _mm256_or_si256(sign, _mm256_and_si256(high, byte(WINDOW - 1)));
            *pair = _mm256_maddubs_epi16(code, word(0x1001));
        }
        unsafe { store(codes.add(32 * row), narrow(pairs), streams) };
    }
    // SAFETY: both are 64 plain bytes.
    let Lanes(largest, sums) =
        unsafe { std::mem::transmute::<[__m256i; 2], Lanes>([largest, sums]) };
    Summary { largest: largest.into_iter().fold(0, u8::max), sum: sums.iter().sum::<u64>() as u32 }
}

#[repr(C)]
struct Lanes([u8; 32], [u64; 4]);

/// As `tile::outside`.
///
/// # Safety
/// The CPU must have AVX2.
#[inline]
#[target_feature(enable = "avx2")]
pub unsafe fn outside(highs: &[u8; 64], base: u8) -> u64 {
    let half = |at: usize| {
        let above =
            _mm256_sub_epi8(unsafe { load(highs[at..].as_ptr()) }, _mm256_set1_epi8(base as i8));
        let beyond = _mm256_and_si256(above, _mm256_set1_epi8((MAGNITUDE - (WINDOW - 1)) as i8));
        u64::from(_mm256_movemask_epi8(_mm256_cmpgt_epi8(beyond, _mm256_setzero_si256())) as u32)
    };
    half(0) | half(32) << 32
}

/// `tile::join` for whole cache lines. Returns how many bytes it stored.
///
/// It prefetches as many packed bytes from `ahead` on as it unpacks.
///
/// # Safety
/// The CPU must have AVX2, `target` room for twice `lows`, and `highs` must be no shorter.
#[target_feature(enable = "avx2")]
pub unsafe fn join(
    (lows, highs): (&[u8], &[u8]),
    ahead: *const u8,
    target: *mut u8,
    streams: bool,
) -> usize {
    let streams = streams && target.align_offset(32) == 0;
    let (lows, highs) = (lows.as_chunks::<32>().0, highs.as_chunks::<32>().0);
    for (line, (low, high)) in lows.iter().zip(highs).enumerate() {
        _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(48 * line).cast());
        unsafe {
            let (low, high) = (load(low.as_ptr()), load(high.as_ptr()));
            let (a, b) = (_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high));
            let line = target.add(64 * line);
            store(line, _mm256_permute2x128_si256::<0x20>(a, b), streams);
            store(line.add(32), _mm256_permute2x128_si256::<0x31>(a, b), streams);
        }
    }
    64 * lows.len()
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn load(from: *const u8) -> __m256i {
    unsafe { _mm256_loadu_si256(from.cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
unsafe fn store(to: *mut u8, bytes: __m256i, streams: bool) {
    if streams {
        unsafe { _mm256_stream_si256(to.cast(), bytes) }
    } else {
        unsafe { _mm256_storeu_si256(to.cast(), bytes) }
    }
}
