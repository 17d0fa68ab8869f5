//! Block files in batches: open, read or write, verify and close a run of them through io_uring.

mod call;
mod driver;
mod folder;
mod header;
mod lane;
mod mailbox;
mod slot;

use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::{io, iter};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use self::call::{Block, Call, File, Kind};
use self::driver::{Driver, Settings};
pub use self::folder::{file_lengths, list_folder};
use self::mailbox::Mailbox;
use crate::buffer::Buffer;
use crate::gil;

type Blobs<'py> = Vec<Bound<'py, PyBytes>>;
/// A ticket, and for each of its files an errno, a checksum and whether it was opened.
type Outcome = (u64, Vec<i32>, Vec<u64>, Vec<bool>);

/// One folder's ring and the thread that drives it. No method but `close` waits for the disk.
#[pyclass]
pub struct FileRing {
    /// None once it is closed.
    driver: Option<(Arc<Mailbox>, JoinHandle<()>)>,
    last_ticket: u64,
}

#[pymethods]
impl FileRing {
    #[new]
    fn new(folder: RawFd, kept: RawFd, depths: [usize; 3]) -> PyResult<Self> {
        let mailbox = Arc::new(Mailbox::new().map_err(os_error)?);
        let (shared, (report, started)) = (mailbox.clone(), mpsc::channel());
        let drive = move || match Driver::new(&Settings { folder, kept, depths }, shared) {
            Ok(mut driver) => {
                let _ = report.send(Ok(()));
                driver.run();
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let driver = thread::Builder::new().name("kvcached-files".into()).spawn(drive);
        let driver = driver.map_err(os_error)?;
        started.recv().map_err(io::Error::other).and_then(|started| started).map_err(os_error)?;
        Ok(Self { driver: Some((mailbox, driver)), last_ticket: 0 })
    }

    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.mailbox()?.news.as_raw_fd())
    }

    /// Starts to write the files if `flags` has O_WRONLY, or else to read them.
    fn transfer(
        &mut self,
        names: Blobs<'_>,
        flags: i32,
        metas: Blobs<'_>,
        pages: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<u64> {
        if names.len() != metas.len() || names.len() != pages.len() {
            return Err(PyValueError::new_err("each file needs its metadata and its pages"));
        }
        let kind = if flags & libc::O_WRONLY == 0 { Kind::Read } else { Kind::Write };
        let export = if kind == Kind::Read { Buffer::writable } else { Buffer::readable };
        let mut blocks = Vec::with_capacity(names.len());
        for (meta, pages) in metas.iter().zip(&pages) {
            let (meta, pages) = (meta.as_bytes().to_vec(), export(pages)?);
            let size = header::block_bytes(&meta).filter(|&size| size <= pages.len());
            let size = size.ok_or_else(|| PyValueError::new_err("a block exceeds its pages"))?;
            blocks.push(Some(Block { meta, size, pages }));
        }
        self.start(kind, flags, &names, blocks.into_iter())
    }

    fn unlink(&mut self, names: Blobs<'_>) -> PyResult<u64> {
        self.start(Kind::Unlink, 0, &names, iter::repeat_with(|| None))
    }

    fn cancel(&self, ticket: u64) -> PyResult<()> {
        self.mailbox()?.order(|orders| orders.cancelled.push(ticket));
        Ok(())
    }

    fn collect(&self) -> PyResult<Vec<Outcome>> {
        let outcome = |Call { ticket, files, .. }| {
            let errors = files.iter().map(|file| file.error).collect();
            let checksums = files.iter().map(|file| file.checksum).collect();
            (ticket, errors, checksums, files.iter().map(|file| file.was_opened).collect())
        };
        Ok(self.mailbox()?.collect().into_iter().map(outcome).collect())
    }

    fn close(&mut self, py: Python<'_>) {
        if let Some((mailbox, driver)) = self.driver.take() {
            mailbox.order(|orders| orders.is_closed = true);
            let _ = gil::released(py, || driver.join());
        }
    }
}

impl FileRing {
    fn mailbox(&self) -> PyResult<&Mailbox> {
        let open = self.driver.as_ref().map(|(mailbox, _)| mailbox.as_ref());
        open.ok_or_else(|| PyValueError::new_err("the ring is closed"))
    }

    fn start(
        &mut self,
        kind: Kind,
        flags: i32,
        names: &[Bound<'_, PyBytes>],
        blocks: impl Iterator<Item = Option<Block>>,
    ) -> PyResult<u64> {
        if names.is_empty() {
            return Err(PyValueError::new_err("a call needs at least one file"));
        }
        let names = folder::c_strings(names)?.into_iter();
        let files: Vec<_> = names.zip(blocks).map(|(name, block)| File::new(name, block)).collect();
        self.last_ticket += 1;
        let (ticket, unfinished) = (self.last_ticket, files.len());
        let call = Call { ticket, kind, flags, files, started: 0, unfinished };
        self.mailbox()?.order(|orders| orders.calls.push(call));
        Ok(ticket)
    }
}

impl Drop for FileRing {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}

/// Unlike PyO3's own conversion, it keeps `errno` and `strerror`.
fn os_error(error: io::Error) -> PyErr {
    let (code, text) = (error.raw_os_error().unwrap_or(libc::EIO), error.to_string());
    PyOSError::new_err((code, text.split(" (os error").next().unwrap_or_default().to_owned()))
}
