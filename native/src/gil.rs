//! Calls that can wait for the GIL, made so that they survive the interpreter's exit.
//!
//! Before 3.14, CPython ends a daemon thread that asks for the GIL during exit by unwinding it,
//! and through PyO3's frames that aborts the whole process. Here the thread just stops.

use std::{mem, thread};

use pyo3::{Python, ffi};

unsafe extern "C-unwind" {
    fn PyEval_RestoreThread(state: *mut ffi::PyThreadState);
    fn PyBuffer_Release(view: *mut ffi::Py_buffer);
}

/// Runs `work` without the GIL. It must neither use nor drop anything of Python's.
pub fn released<T: Send>(_attached: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    // SAFETY: this thread holds the GIL, and `Released` takes it back even after a panic.
    let _released = Released(unsafe { ffi::PyEval_SaveThread() });
    work()
}

/// Ends an export. If it was the last use of an `mmap`, that lets go of the GIL to unmap itself.
///
/// # Safety
/// `view` must be a live export, and is one no longer.
pub unsafe fn release_buffer(_attached: Python<'_>, view: &mut ffi::Py_buffer) {
    stopping_at_exit(|| unsafe { PyBuffer_Release(view) });
}

struct Released(*mut ffi::PyThreadState);

impl Drop for Released {
    fn drop(&mut self) {
        // SAFETY: the state is this thread's own.
        stopping_at_exit(|| unsafe { PyEval_RestoreThread(self.0) });
    }
}

fn stopping_at_exit(call: impl FnOnce()) {
    let if_unwound = SleepForEver;
    call();
    mem::forget(if_unwound);
}

struct SleepForEver;

impl Drop for SleepForEver {
    fn drop(&mut self) {
        loop {
            thread::park();
        }
    }
}
