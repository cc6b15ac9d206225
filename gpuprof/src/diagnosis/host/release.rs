//! The releases of the driver and of CUPTI, from the several ways in which they are numbered.

use std::fmt;

use super::{BLACKWELL, Host, parse};
use crate::diagnosis::Library;

/// A CUDA release, such as 12.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    /// The oldest CUPTI that gpuprof can use.
    pub const OLDEST: Self = Self(11, 8);
    /// The first CUPTI with the Range Profiler API.
    pub const COUNTERS: Self = Self(12, 6);
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl Host<'_> {
    pub fn version(&self, library: Library) -> Option<String> {
        Some(self.snapshot.library(library)?.version.as_ref()?.to_string())
    }

    /// The driver's branch, such as 550. Where `/proc` does not give it, NVML does.
    pub fn driver_branch(&self) -> Option<u32> {
        let version = self.kernel_driver.map(String::from).or_else(|| self.version(Library::Nvml))?;
        parse::numbers(&version).first().copied()
    }

    /// The CUDA release that libcuda reports.
    pub fn cuda_release(&self) -> Option<Release> {
        let number: u32 = self.version(Library::Cuda)?.parse().ok()?;
        (number >= 1000).then_some(Release(number / 1000, number % 1000 / 10))
    }

    /// The newest CUDA major version that the driver runs.
    pub fn driver_major(&self) -> Option<u32> {
        self.cuda_release().map(|release| release.0).or_else(|| match self.driver_branch()? {
            580.. => Some(13),
            525.. => Some(12),
            450.. => Some(11),
            _ => Some(10),
        })
    }

    pub fn cupti_release(&self) -> Option<Release> {
        match self.version(Library::Cupti)?.parse::<u32>().ok()? {
            0 => None,
            // 11.8, 12.0 and 12.1 all say 18.
            18 if self.cupti_soname() == Some(12) => Some(Release(12, 0)),
            18 => Some(Release::OLDEST),
            old @ ..18 => Some(Release(11, old.saturating_sub(10))),
            api @ 19..=26 => Some(Release(12, (api - 18).max(2))),
            27..100_000 => Some(Release(12, 9)),
            number => Some(Release(number / 10_000, number / 100 % 100)),
        }
    }

    pub fn cupti_major(&self) -> Option<u32> {
        self.cupti_release().map(|release| release.0).or_else(|| self.cupti_soname())
    }

    fn cupti_soname(&self) -> Option<u32> {
        let suffix = self.path(Library::Cupti)?.rsplit_once("libcupti.so.")?.1;
        // A toolkit names the file itself for its year.
        parse::numbers(suffix).first().copied().filter(|&major| major < 100)
    }

    /// The first CUPTI that knows every GPU here.
    pub fn cupti_for_gpus(&self) -> Release {
        let first = [((12, 1), Release(12, 9)), (BLACKWELL, Release(12, 8))];
        let needed = first.into_iter().find(|&(chip, _)| self.gpus.iter().any(|gpu| gpu.is_at_least(chip)));
        needed.map_or(Release::OLDEST, |(_, release)| release)
    }
}
