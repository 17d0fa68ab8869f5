//! Looking at many of a folder's files in one call, without the GIL.

use std::ffi::{CStr, CString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::{crew, gil};

/// An inode that is not cached is a read from the disk, and several of those overlap.
const STAT_THREADS: usize = 4;
const NAMES_PER_THREAD: usize = 256;
const LISTING_BYTES: usize = 256 << 10;
// In the kernel's `linux_dirent64`.
const RECORD_LENGTH_AT: usize = 16;
const NAME_AT: usize = 19;

/// The length of each file, or 0 if it cannot be had.
#[pyfunction]
pub fn file_lengths(
    py: Python<'_>,
    folder: RawFd,
    names: Vec<Bound<'_, PyBytes>>,
) -> PyResult<Vec<i64>> {
    let names = c_strings(&names)?;
    let length = |name: &CString| {
        let mut status = MaybeUninit::<libc::stat>::uninit();
        // SAFETY: the call fills `status` whenever it succeeds.
        unsafe {
            let flags = libc::AT_SYMLINK_NOFOLLOW;
            let failed = libc::fstatat(folder, name.as_ptr(), status.as_mut_ptr(), flags) != 0;
            if failed { 0 } else { status.assume_init().st_size }
        }
    };
    let mut lengths = vec![0; names.len()];
    gil::released(py, || {
        let threads = STAT_THREADS.min(names.len() / NAMES_PER_THREAD);
        crew::share(threads, &names, &mut lengths, |names, lengths| {
            names.iter().zip(lengths).for_each(|(name, found)| *found = length(name));
        });
    });
    Ok(lengths)
}

/// The next names in an open folder, or none at its end.
#[pyfunction]
pub fn list_folder(py: Python<'_>, folder: RawFd) -> PyResult<Vec<Bound<'_, PyBytes>>> {
    let mut listing = vec![0_u8; LISTING_BYTES];
    let length = gil::released(py, || {
        let (start, room) = (listing.as_mut_ptr(), listing.len());
        // SAFETY: the kernel writes no more than `room` bytes.
        let length = unsafe { libc::syscall(libc::SYS_getdents64, folder, start, room) };
        usize::try_from(length).map_err(|_| io::Error::last_os_error())
    })
    .map_err(super::os_error)?;
    let (mut rest, mut names) = (&listing[..length], Vec::new());
    while rest.len() > NAME_AT {
        let name = CStr::from_bytes_until_nul(&rest[NAME_AT..]).unwrap_or_default();
        names.push(PyBytes::new(py, name.to_bytes()));
        let step = u16::from_ne_bytes([rest[RECORD_LENGTH_AT], rest[RECORD_LENGTH_AT + 1]]);
        rest = &rest[step.into()..];
    }
    Ok(names)
}

pub fn c_strings(names: &[Bound<'_, PyBytes>]) -> PyResult<Vec<CString>> {
    names.iter().map(|name| Ok(CString::new(name.as_bytes())?)).collect()
}
