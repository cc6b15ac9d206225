//! Picks one copy of a library among those installed, and opens it for good.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library as Handle, RTLD_LAZY};

use super::{Failure, Library, Reason, folders, variable};

/// How to find one library.
pub(super) struct Search {
    pub library: Library,
    /// Names the file to load. When it is set, nothing else is tried.
    pub variable: &'static str,
    /// Newest first.
    pub sonames: &'static [&'static str],
    /// Matches the library's files within a folder.
    pub file_pattern: &'static str,
    /// Folders below `site-packages`.
    pub in_wheels: &'static [&'static str],
    /// A function that every release has.
    pub symbol: &'static str,
    /// Tells a copy's age without loading it; the highest is tried first.
    pub rank: fn(&Path) -> u32,
}

/// An open library, which is never unloaded.
pub(super) struct Opened {
    pub handle: Handle,
    pub path: PathBuf,
}

impl Search {
    /// Opens the first copy that passes `usable`, which says why not and is asked before anything is loaded.
    /// The variable's choice and a copy already in the process are taken as they are.
    pub(super) fn open(&self, usable: impl Fn(&Path) -> Result<(), String>) -> Result<Opened, Failure> {
        if let Some(path) = variable(self.variable) {
            return open(Path::new(&path), self.symbol, 0)
                .map_err(|why| not_loaded(self.library, vec![format!("{}: {why}", self.variable)]));
        }
        // Another path would load as a second copy, with a state of its own.
        if let Some(resident) = self.resident() {
            return Ok(resident);
        }
        let patterns = folders::patterns(self.in_wheels);
        let mut tried = Vec::new();
        for path in self.candidates(&patterns) {
            match usable(&path).map(|()| open(&path, self.symbol, 0)) {
                Ok(Ok(opened)) => return Ok(opened),
                Ok(Err(why)) => tried.push(why),
                Err(why) if path.is_absolute() => tried.push(format!("{}: {why}", path.display())),
                Err(_) => {}
            }
        }
        tried.extend(patterns.iter().map(|folder| format!("{folder}/{}", self.file_pattern)));
        Err(not_loaded(self.library, tried))
    }

    /// The file that [`open`](Self::open) would try first, in a process that has no copy yet.
    pub(super) fn first_file(&self, usable: impl Fn(&Path) -> bool) -> Option<PathBuf> {
        match variable(self.variable) {
            Some(path) => std::path::absolute(path).ok().filter(|path| path.is_file()),
            None => {
                let candidates = self.candidates(&folders::patterns(self.in_wheels));
                candidates.into_iter().find(|path| path.is_absolute() && usable(path))
            }
        }
    }

    fn resident(&self) -> Option<Opened> {
        self.sonames.iter().find_map(|name| open(Path::new(name), self.symbol, libc::RTLD_NOLOAD).ok())
    }

    /// Files, then bare sonames for the loader to resolve through its cache and the program's run path.
    fn candidates(&self, folders: &[String]) -> Vec<PathBuf> {
        let mut seen = std::collections::HashSet::new();
        let mut found: Vec<PathBuf> = folders
            .iter()
            .filter_map(|folder| glob::glob(&format!("{folder}/{}", self.file_pattern)).ok())
            .flat_map(|matches| matches.flatten())
            .filter(|path| path.canonicalize().is_ok_and(|real| seen.insert(real)))
            .chain(self.sonames.iter().map(PathBuf::from))
            .collect();
        found.sort_by_cached_key(|path| std::cmp::Reverse((self.rank)(path)));
        found
    }
}

/// Opens one of the driver's own libraries, which only the loader may choose: the program's CUDA must be the same.
pub(super) fn open_driver(library: Library, soname: &str, symbol: &str) -> Result<Opened, Failure> {
    open(Path::new(soname), symbol, 0).map_err(|why| not_loaded(library, vec![why]))
}

pub(super) fn not_loaded(library: Library, tried: Vec<String>) -> Failure {
    Failure::new(library, "dlopen", Reason::NotLoaded(tried))
}

pub(super) fn open(path: &Path, symbol: &str, flags: i32) -> Result<Opened, String> {
    // SAFETY: the initialisers of NVIDIA's libraries have no preconditions, and with RTLD_NODELETE no finaliser runs
    // before exit. The caller's environment vouches for the path, as it does for every other library of the program.
    let handle = unsafe { Handle::open(Some(path), RTLD_LAZY | libc::RTLD_NODELETE | flags) };
    let handle = handle.map_err(loaders_words)?;
    // SAFETY: the symbol is used as an address only.
    let address = *unsafe { handle.get::<*const c_void>(symbol) }.map_err(loaders_words)?;
    Ok(Opened { path: file_of(address).unwrap_or_else(|| path.to_owned()), handle })
}

/// The error itself only says which call failed; its source holds the text of `dlerror`.
fn loaders_words(error: libloading::Error) -> String {
    error.source().unwrap_or(&error).to_string()
}

fn file_of(address: *const c_void) -> Option<PathBuf> {
    let mut info = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr has filled `info`, whose file name lives as long as the library does.
    unsafe {
        (libc::dladdr(address, info.as_mut_ptr()) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes()).into())
    }
}

/// What follows `.so.` in the name of the file that `path` leads to.
pub(super) fn release_in_name(path: &Path) -> Option<String> {
    let real = if path.is_absolute() { path.canonicalize().ok()? } else { path.to_owned() };
    Some(real.file_name()?.to_str()?.split_once(".so.")?.1.to_owned())
}
