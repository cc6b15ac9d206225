//! libdcgm.

use std::path::{Path, PathBuf};

use once_cell::sync::OnceCell;

use super::search::{Search, not_loaded, release_in_name};
use super::{Failure, Library, Loaded, call};

pub(crate) type Dcgm = Loaded<dcgm_sys::Dcgm>;

const SEARCH: Search = Search {
    library: Library::Dcgm,
    variable: "GPUPROF_DCGM_LIB",
    sonames: &["libdcgm.so.4", "libdcgm.so.3"],
    file_pattern: "libdcgm[-.]*[34]*",
    in_wheels: &["nvidia_pytriton.libs"],
    symbol: "dcgmInit",
    rank,
};

static DCGM: OnceCell<(Dcgm, String)> = OnceCell::new();

/// libdcgm, initialised. Its version is the major one.
pub(crate) fn dcgm() -> Result<&'static Dcgm, Failure> {
    let loaded = DCGM.get_or_try_init(|| {
        let known = |path: &Path| if rank(path) > 0 { Ok(()) } else { Err("not DCGM 3 or 4".to_owned()) };
        let opened = SEARCH.open(known)?;
        // SAFETY: it is libdcgm, whose functions have the declared signatures.
        let table = unsafe { dcgm_sys::Dcgm::from_library(opened.handle) }
            .map_err(|error| not_loaded(Library::Dcgm, vec![error.to_string()]))?;
        let dcgm = Loaded { table, library: Library::Dcgm, path: opened.path, version: 0 };
        let mut info = dcgm_sys::dcgmVersionInfo_v2::new();
        // SAFETY: the pointer is valid, and its struct is tagged.
        unsafe {
            call!(dcgm.dcgmInit())?;
            call!(dcgm.dcgmVersionInfo(&mut info))?;
        }
        let info = dcgm_sys::text(&info.rawBuildInfoString);
        let release = info.split(';').find_map(|pair| pair.strip_prefix("version:")).unwrap_or_default();
        Ok((Loaded { version: major(release), ..dcgm }, release.to_owned()))
    });
    loaded.map(|(dcgm, _)| dcgm)
}

/// The copy in use, else the one that would be tried first.
pub(super) fn seen() -> Option<(PathBuf, Option<String>)> {
    match DCGM.get() {
        Some((dcgm, release)) => Some((dcgm.path.clone(), Some(release.clone()))),
        None => SEARCH.first_file(|_| true).map(|path| (path.clone(), release_in_name(&path))),
    }
}

/// An installed package comes before a wheel's private copy, which has no profiling module.
fn rank(path: &Path) -> u32 {
    let in_wheel = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libdcgm-"));
    match release_in_name(path).map_or(0, |release| major(&release)) {
        3 | 4 if in_wheel => 1,
        major @ (3 | 4) => major,
        _ => 0,
    }
}

fn major(release: &str) -> u32 {
    release.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0)
}
