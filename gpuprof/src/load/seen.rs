//! What is known of the libraries on this host, for a diagnosis.

use std::path::PathBuf;

use super::{Library, cuda, cupti, dcgm, nvml};

/// A library's file, whether or not it works.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub path: PathBuf,
    pub version: Option<Version>,
}

/// A version as its library gives it.
#[derive(Clone, Debug)]
pub(crate) enum Version {
    /// CUDA's and CUPTI's.
    Number(u32),
    /// NVML's and DCGM's.
    Text(String),
}

/// Initialises nothing, and loads neither CUPTI nor DCGM.
pub(crate) fn seen(library: Library) -> Option<Seen> {
    let number = |(path, version): (_, Option<_>)| Seen { path, version: version.map(Version::Number) };
    let text = |(path, version): (_, Option<_>)| Seen { path, version: version.map(Version::Text) };
    match library {
        Library::Cuda => {
            let cuda = cuda::uninitialised().ok()?;
            Some(number((cuda.path.clone(), Some(cuda.version).filter(|&version| version != 0))))
        }
        Library::Cupti => cupti::seen().map(number),
        Library::Nvml => nvml::seen().map(text),
        Library::Dcgm => dcgm::seen().map(text),
    }
}
