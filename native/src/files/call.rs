//! One call from Python: the same operation on a run of files.

use std::ffi::CString;

use crate::buffer::Buffer;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    Unlink,
}

pub struct Block {
    pub meta: Vec<u8>,
    pub size: usize,
    pub pages: Buffer,
}

pub struct File {
    pub name: CString,
    /// None for an unlink.
    pub block: Option<Block>,
    pub error: i32,
    pub checksum: u64,
    pub was_opened: bool,
}

impl File {
    pub fn new(name: CString, block: Option<Block>) -> Self {
        Self { name, block, error: libc::ECANCELED, checksum: 0, was_opened: false }
    }

    pub fn bytes(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.pages.len())
    }
}

/// It holds Python's buffers, so only Python's threads may drop it.
pub struct Call {
    pub ticket: u64,
    pub kind: Kind,
    pub flags: i32,
    pub files: Vec<File>,
    pub started: usize,
    /// Files that are waiting, with the kernel, or yet to be hashed.
    pub unfinished: usize,
}
