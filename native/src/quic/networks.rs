//! The networks whose hosts are no strangers. Python decides which they are.

use std::net::IpAddr;

/// Each is an address and the length of its prefix.
pub struct Networks(pub Vec<(IpAddr, u32)>);

impl Networks {
    pub fn contains(&self, host: IpAddr) -> bool {
        self.0.iter().any(|&(network, prefix)| match (network, host.to_canonical()) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix,
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= prefix,
            _ => false,
        })
    }
}
