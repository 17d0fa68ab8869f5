//! The arithmetic on one tile, as loops that the compiler vectorises.

pub const VALUES: usize = 4096;
pub const MAX_BASE: u8 = 120;
pub const MAGNITUDE: u8 = 0x7f;
pub const WINDOW: u8 = 8;

const SIGN: u8 = 0x80;
const MAX_ABOVE_MEAN: u8 = 4;
const POSITION_BITS: u32 = 12;

/// A byte for each value of a tile.
#[repr(align(64))]
pub struct Scratch(pub [u8; VALUES]);

impl Scratch {
    #[inline(always)]
    pub fn new() -> Self {
        Self([0; VALUES])
    }
}

/// Parts `plain`, which starts at byte `at` of its tile, into its values' low and high bytes.
#[inline(always)]
pub fn split(mut plain: &[u8], at: usize, lows: &mut [u8], highs: &mut [u8]) {
    if let (1, [first, rest @ ..]) = (at % 2, plain) {
        (highs[at / 2], plain) = (*first, rest);
    }
    let (first, (values, rest)) = (at.div_ceil(2), plain.as_chunks());
    for ((value, low), high) in values.iter().zip(&mut lows[first..]).zip(&mut highs[first..]) {
        let value = u16::from_le_bytes(*value);
        (*low, *high) = (value as u8, (value >> 8) as u8);
    }
    if let [last] = rest {
        lows[first + values.len()] = *last;
    }
}

/// The inverse of `split`.
#[inline(always)]
pub fn join(lows: &[u8], highs: &[u8], at: usize, plain: &mut [u8]) {
    let (head, plain) = plain.split_at_mut(plain.len().min(at % 2));
    if let [first] = head {
        *first = highs[at / 2];
    }
    let (first, (values, rest)) = (at.div_ceil(2), plain.as_chunks_mut());
    for ((value, &low), &high) in values.iter_mut().zip(&lows[first..]).zip(&highs[first..]) {
        *value = (u16::from(low) | u16::from(high) << 8).to_le_bytes();
    }
    if let [last] = rest {
        *last = lows[first + values.len()];
    }
}

/// Of some values' magnitudes.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub largest: u8,
    pub sum: u32,
}

impl Summary {
    pub fn and(self, other: Self) -> Self {
        Self { largest: self.largest.max(other.largest), sum: self.sum + other.sum }
    }

    /// The lowest magnitude of the window, for a tile of `count` values.
    pub fn base(self, count: usize) -> u8 {
        let mean = (self.sum / count as u32) as u8;
        self.largest.min(mean + MAX_ABOVE_MEAN).saturating_sub(WINDOW - 1)
    }
}

#[inline(always)]
pub fn summary(highs: &[u8]) -> Summary {
    let magnitudes = || highs.iter().map(|high| high & MAGNITUDE);
    Summary { largest: magnitudes().fold(0, u8::max), sum: magnitudes().map(u32::from).sum() }
}

/// A bit for each value whose magnitude lies outside the window.
#[inline(always)]
pub fn outside(highs: &[u8; 64], base: u8) -> u64 {
    let is_outside = |high: &u8| u64::from((high & MAGNITUDE).wrapping_sub(base) >= WINDOW);
    if highs.iter().fold(0, |any, high| any | (high & MAGNITUDE).wrapping_sub(base)) < WINDOW {
        return 0;
    }
    highs.iter().rev().fold(0, |bits, high| bits << 1 | is_outside(high))
}

#[inline(always)]
pub fn exception(highs: &[u8], position: usize) -> u16 {
    position as u16 | u16::from((highs[position] & MAGNITUDE) >> 3) << POSITION_BITS
}

/// Each high byte's sign and last three bits, two to a byte.
#[inline(always)]
pub fn encode(highs: &[u8], codes: &mut [u8]) {
    for (code, pair) in codes.iter_mut().zip(highs.as_chunks().0) {
        let pair = u16::from_le_bytes(*pair);
        let nibbles = pair & 0x0707 | pair >> 4 & 0x0808;
        *code = (nibbles | nibbles >> 4) as u8;
    }
}

/// The high bytes, as if every magnitude lay in the window.
#[inline(always)]
pub fn decode(codes: &[u8], base: u8, highs: &mut [u8]) {
    // Two values at a time. Neither byte carries into the other, since the base is at most 120.
    let (bases, ahead) =
        (u16::from(base) * 0x0101, u16::from(base.wrapping_neg() % WINDOW) * 0x0101);
    for (pair, &code) in highs.as_chunks_mut().0.iter_mut().zip(codes) {
        let nibbles = (u16::from(code) | u16::from(code) << 4) & 0x0f0f;
        *pair = ((bases + ((nibbles + ahead) & 0x0707)) | (nibbles & 0x0808) << 4).to_le_bytes();
    }
}

/// Applies the exceptions. Returns whether their positions rise and lie in the tile.
#[inline(always)]
pub fn patch(highs: &mut [u8], exceptions: impl Iterator<Item = u16>) -> bool {
    let mut next = 0;
    for exception in exceptions {
        let position = usize::from(exception) % VALUES;
        if !(next..highs.len()).contains(&position) {
            return false;
        }
        let upper = (exception >> POSITION_BITS) as u8;
        highs[position] = highs[position] & (SIGN | (WINDOW - 1)) | upper << 3;
        next = position + 1;
    }
    true
}
