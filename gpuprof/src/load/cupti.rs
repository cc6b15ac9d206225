//! libcupti: which copy suits the driver, and when it is safe to call.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;

use super::search::{Search, not_loaded, open};
use super::{Failure, Library, Loaded, call, cuda};

pub(crate) type Cupti = Loaded<cupti_sys::Cupti>;

const SEARCH: Search = Search {
    library: Library::Cupti,
    variable: "GPUPROF_CUPTI_LIB",
    sonames: &["libcupti.so.13", "libcupti.so.12", "libcupti.so.11.8"],
    file_pattern: "libcupti.so.1[1-3]*",
    in_wheels: &["nvidia/cu13/lib", "nvidia/cuda_cupti/lib"],
    symbol: "cuptiGetVersion",
    rank: |path| major(path) * 1_000_000 + version_on_disk(path).unwrap_or(0),
};

/// From this release on, CUPTI crashes or refuses every call unless the driver works.
const NEEDS_DRIVER: u32 = 130_200;

const NVPERF_HOST: (&str, &str) = ("libnvperf_host.so", "NVPW_InitializeHost");
const NVPERF_TARGET: (&str, &str) = ("libnvperf_target.so", "NVPW_InitializeTarget");

static CUPTI: OnceCell<Cupti> = OnceCell::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// CUPTI, over a driver that works.
pub(crate) fn cupti() -> Result<&'static Cupti, Failure> {
    if forked() {
        return Err(Failure::forked());
    }
    cuda()?;
    cupti_offline()
}

/// CUPTI for the calls that need no GPU: the metric catalog, names, and walking a buffer of records.
pub(crate) fn cupti_offline() -> Result<&'static Cupti, Failure> {
    CUPTI.get_or_try_init(|| {
        let opened = SEARCH.open(suits_driver)?;
        // SAFETY: the symbol is only looked up. It came with 13.2.
        if unsafe { opened.handle.get::<*const ()>(b"cuptiActivityGetStructSize") }.is_ok() {
            driver_works().map_err(|why| {
                not_loaded(Library::Cupti, vec![format!("{}: {why}", opened.path.display())])
            })?;
        }
        // SAFETY: it is libcupti, whose functions have the declared signatures.
        let table = unsafe { cupti_sys::Cupti::from_library(opened.handle) }
            .map_err(|error| not_loaded(Library::Cupti, vec![error.to_string()]))?;
        let cupti = Loaded { table, library: Library::Cupti, path: opened.path, version: 0 };
        let mut version = 0;
        // SAFETY: the pointer is valid, and the releases that crash without a driver were ruled out above.
        unsafe { call!(cupti.cuptiGetVersion(&mut version)) }?;
        extern "C" fn in_child() {
            FORKED.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic, which is safe after a fork.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        Ok(Loaded { version, ..cupti })
    })
}

/// The file for another process to load. Where a driver and a fitting file are in plain sight, it initialises nothing.
pub(crate) fn cupti_file() -> Result<PathBuf, Failure> {
    let driver = cuda::uninitialised()?.version / 1000;
    let fits = |path: &Path| (1..=driver).contains(&major(path));
    match SEARCH.first_file(fits).filter(|path| fits(path)) {
        Some(path) => Ok(path),
        None => cupti().map(|cupti| cupti.path.clone()),
    }
}

/// The copy in use, else the newest on disk, even if the driver is too old for it.
pub(super) fn seen() -> Option<(PathBuf, Option<u32>)> {
    if let Some(cupti) = CUPTI.get() {
        return Some((cupti.path.clone(), Some(cupti.version)));
    }
    let path = SEARCH.first_file(|_| true)?;
    let version = version_on_disk(&path).or((major(&path) >= 13).then(|| major(&path) * 10_000));
    Some((path, version))
}

/// Whether this process was forked after loading CUPTI. It must then make no CUPTI call, and take no lock that a thread
/// of its parent may have held.
pub(crate) fn forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Call before a `cuptiProfilerHost` function. Each nvperf library zeroes up to 100 MB as it loads, and through 13.1 those
/// functions are known to need only one.
pub(crate) fn load_nvperf_host(cupti: &Cupti) {
    static ONCE: Once = Once::new();
    if cupti.version >= NEEDS_DRIVER {
        return load_nvperf(cupti);
    }
    ONCE.call_once(|| preload(cupti, NVPERF_HOST));
}

/// Call before any other profiler function.
pub(crate) fn load_nvperf(cupti: &Cupti) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| [NVPERF_HOST, NVPERF_TARGET].into_iter().for_each(|library| preload(cupti, library)));
}

/// CUPTI opens these by bare name, which finds them only if they are on the loader path or already loaded. Where one is
/// missing, the profiler call itself reports it.
fn preload(cupti: &Cupti, (name, symbol): (&str, &str)) {
    let _ = open(&cupti.path.with_file_name(name), symbol, 0);
}

fn suits_driver(path: &Path) -> Result<(), String> {
    let driver = cuda::uninitialised().map_or(0, |cuda| cuda.version / 1000);
    if driver != 0 && major(path) > driver {
        return Err(format!("needs a driver for CUDA {}, and this one is for CUDA {driver}", major(path)));
    }
    if version_on_disk(path).is_some_and(|version| version >= NEEDS_DRIVER) {
        driver_works()?;
    }
    Ok(())
}

fn driver_works() -> Result<(), String> {
    cuda().map(drop).map_err(|_| "CUPTI 13.2 and later need a working driver".to_owned())
}

/// The CUDA major version in a name such as `libcupti.so.12`.
fn major(path: &Path) -> u32 {
    version_in_name(path).map_or(0, |(major, _)| major)
}

fn version_in_name(path: &Path) -> Option<(u32, u32)> {
    let mut parts = path.file_name()?.to_str()?.strip_prefix("libcupti.so.")?.split('.').map(str::parse);
    Some((parts.next()?.ok()?, parts.next().and_then(Result::ok).unwrap_or(0)))
}

/// The release, numbered as by `cuptiGetVersion`. Loading a copy to ask it is no option, since it could never be unloaded.
fn version_on_disk(path: &Path) -> Option<u32> {
    let real = path.is_absolute().then(|| path.canonicalize().ok())??;
    // Toolkits and conda link the soname to a file named for its year and release. Wheels hold the header instead.
    match version_in_name(&real) {
        Some((2022, _) | (2023, 1)) => Some(18),
        Some((2023, release)) => Some(18 + release),
        Some((2024, release)) => Some(21 + release),
        Some((2025, release @ 1..=2)) => Some(24 + 2 * release),
        Some((2025, release)) => Some(130_000 + 100 * release.saturating_sub(3)),
        Some((year @ 2026..=2099, release)) => Some(130_100 + 100 * (4 * (year - 2026) + release.min(4))),
        _ => {
            let header =
                std::fs::read_to_string(real.parent()?.with_file_name("include/cupti_version.h")).ok()?;
            header
                .lines()
                .find_map(|line| line.strip_prefix("#define CUPTI_API_VERSION")?.trim().parse().ok())
        }
    }
}
