//! Python buffers that can be used without the GIL.

use std::mem::MaybeUninit;

use pyo3::exceptions::PyValueError;
use pyo3::{ffi, prelude::*};

use crate::gil;

/// A contiguous export of any element type. Its memory cannot be freed or unmapped while it lives.
///
/// Other threads and processes may write to that memory, so it is reached through raw pointers.
pub struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: the export is only read after its creation, and `drop` attaches to the interpreter.
unsafe impl Send for Buffer {}
unsafe impl Sync for Buffer {}

impl Buffer {
    pub fn readable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::export(object, ffi::PyBUF_SIMPLE)
    }

    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::export(object, ffi::PyBUF_WRITABLE)
    }

    fn export(object: &Bound<'_, PyAny>, flags: i32) -> PyResult<Self> {
        let mut view = Box::new(MaybeUninit::<ffi::Py_buffer>::uninit());
        // SAFETY: the call fills `view` whenever it succeeds.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), view.as_mut_ptr(), flags) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            Ok(Self(view.assume_init()))
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.0.buf.cast()
    }

    pub fn len(&self) -> usize {
        self.0.len as usize
    }

    /// Where `length` bytes at `offset` begin, if all of them lie inside.
    pub fn range(&self, offset: usize, length: usize) -> Option<*mut u8> {
        (offset.checked_add(length)? <= self.len()).then(|| self.start().wrapping_add(offset))
    }

    pub fn require(&self, offset: usize, length: usize) -> PyResult<*mut u8> {
        self.range(offset, length).ok_or_else(|| {
            let size = self.len();
            PyValueError::new_err(format!(
                "{length} bytes at offset {offset} do not fit in a buffer of {size}"
            ))
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the export is released once. A finalised interpreter needs no release.
        Python::try_attach(|py| unsafe { gil::release_buffer(py, &mut self.0) });
    }
}
