//! The optional accelerator. It holds no policy, and starts no thread until it is asked to.

mod buffer;
mod copy;
mod crew;
mod digest;
#[cfg(target_os = "linux")]
mod files;
mod gil;
mod hits;
#[cfg(target_os = "linux")]
mod net;
mod packing;
mod pages;
#[cfg(target_os = "linux")]
mod quic;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_streaming.rs")]
mod streaming;
mod table;
#[cfg(target_os = "linux")]
mod tcp;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::copy::{copy_in, copy_out};
    #[pymodule_export]
    use crate::digest::digest_chain;
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use crate::files::{FileRing, file_lengths, list_folder};
    #[pymodule_export]
    use crate::hits::Hits;
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use crate::net::inflow::Inflow;
    #[pymodule_export]
    use crate::packing::{pack_pages, unfit_pages, unpack_pages};
    #[pymodule_export]
    use crate::pages::{checksums, copy_pages};
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use crate::quic::QuicEndpoint;
    #[pymodule_export]
    use crate::table::SharedTable;
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use crate::tcp::{TlsConnection, TlsContext, TlsWorkers};
}
