//! Recycled packet memory. The allocator would hand it back to the kernel after every burst, and
//! faulting it in again costs more than encrypting it.

use bytes::BytesMut;

const SLAB_BYTES: usize = 64 << 10;
/// Less than this gets its own allocation, so that a few bytes never hold a whole slab.
pub const SLAB_WORTHY_BYTES: usize = SLAB_BYTES / 4;
const SLABS_KEPT: usize = 128;

#[derive(Default)]
pub struct Slabs {
    /// The unused ends of slabs that quinn may still hold, oldest first.
    lent: Vec<BytesMut>,
}

impl Slabs {
    /// `SLAB_BYTES` of arbitrary content. The latest free slab is the likeliest to be cached.
    pub fn take(&mut self) -> BytesMut {
        let free = self.lent.iter_mut().rposition(|slab| slab.try_reclaim(SLAB_BYTES));
        let Some(index) = free else { return BytesMut::zeroed(SLAB_BYTES) };
        let mut slab = self.lent.remove(index);
        // SAFETY: the whole allocation was initialised when it was made.
        unsafe { slab.set_len(SLAB_BYTES) };
        slab
    }

    /// Cuts the first `length` bytes from `slab`, which comes back here once they are dropped.
    pub fn lend(&mut self, mut slab: BytesMut, length: usize) -> BytesMut {
        let used = slab.split_to(length);
        slab.clear();
        if self.lent.len() == SLABS_KEPT {
            self.lent.remove(0);
        }
        self.lent.push(slab);
        used
    }
}
