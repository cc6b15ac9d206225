//! NVIDIA's libraries and headers, from pinned wheels that pip fetches on first use.
//!
//! They are kept in `target/sim/wheels`, or in the folder that `GPUPROF_WHEELS` names.
//!
//! ```no_run
//! println!("{}", sim::Cupti::V13_0.library()?.display());
//! # anyhow::Ok(())
//! ```

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result};

use crate::cache;

const PINS: &str = include_str!("../wheels.txt");

/// A release of CUPTI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cupti {
    /// The oldest that gpuprof supports. It has no Range Profiler API.
    V11_8,
    /// The first with the Range Profiler API.
    V12_6,
    /// The simulator's default.
    V13_0,
    /// The last that works with no driver.
    V13_1,
    /// The newest. It needs a real driver, so the simulator cannot play it.
    V13_5,
}

impl Cupti {
    /// Every pinned release.
    pub const ALL: [Self; 5] = [Self::V11_8, Self::V12_6, Self::V13_0, Self::V13_1, Self::V13_5];
    /// One release of each major version.
    pub const SIMULATED: [Self; 3] = [Self::V11_8, Self::V12_6, Self::V13_0];
    /// Those of [`Self::SIMULATED`] that collect counters.
    pub const WITH_COUNTERS: [Self; 2] = [Self::V12_6, Self::V13_0];

    /// NVIDIA's libcupti. The nvperf libraries are beside it.
    pub fn library(self) -> Result<PathBuf> {
        Ok(self.part(self.pins().0, "cuda_cupti")?.join("lib").join(self.soname()))
    }

    /// The folders that `#include <cupti.h>` and the profiler headers need, from C.
    pub fn include_dirs(self) -> Result<Vec<PathBuf>> {
        let (cupti, runtime) = self.pins();
        // cupti_profiler_host.h includes <string> and uses nothing from it.
        let shim =
            cache::once(&folder(), "empty-string-header", |dir| Ok(fs::write(dir.join("string"), "")?))?;
        Ok(vec![
            self.part(cupti, "cuda_cupti")?.join("include"),
            self.part(runtime, "cuda_runtime")?.join("include"),
            fetch("nvidia-cuda-crt==13.0.88")?.join("nvidia/cu13/include"),
            shim,
        ])
    }

    /// The library's file name.
    pub fn soname(self) -> &'static str {
        match self {
            Self::V11_8 => "libcupti.so.11.8",
            Self::V12_6 => "libcupti.so.12",
            _ => "libcupti.so.13",
        }
    }

    fn pins(self) -> (&'static str, &'static str) {
        match self {
            Self::V11_8 => ("nvidia-cuda-cupti-cu11==11.8.87", "nvidia-cuda-runtime-cu11==11.8.89"),
            Self::V12_6 => ("nvidia-cuda-cupti-cu12==12.6.80", "nvidia-cuda-runtime-cu12==12.6.77"),
            Self::V13_0 => ("nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.0.96"),
            Self::V13_1 => ("nvidia-cuda-cupti==13.1.115", "nvidia-cuda-runtime==13.1.80"),
            Self::V13_5 => ("nvidia-cuda-cupti==13.5.76", "nvidia-cuda-runtime==13.5.76"),
        }
    }

    fn part(self, pin: &str, name_before_13: &str) -> Result<PathBuf> {
        Ok(fetch(pin)?.join("nvidia").join(if self < Self::V13_0 { name_before_13 } else { "cu13" }))
    }
}

impl fmt::Display for Cupti {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}")[1..].replace('_', "."))
    }
}

impl FromStr for Cupti {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = || Self::ALL.map(|release| release.to_string()).join(", ");
        let found = Self::ALL.into_iter().find(|release| release.to_string() == text.trim());
        found.with_context(|| format!("no CUPTI {text} is pinned; there are {}", known()))
    }
}

/// NVIDIA's libdcgm 3.2.6.
pub fn dcgm() -> Result<PathBuf> {
    let libraries = fetch("nvidia-pytriton==0.7.0")?.join("nvidia_pytriton.libs");
    for entry in fs::read_dir(&libraries)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with("libdcgm-") {
            return Ok(entry.path());
        }
    }
    anyhow::bail!("no libdcgm in {}", libraries.display())
}

/// The folder that holds NVTX's `include` and `lib`.
pub(crate) fn nvtx() -> Result<PathBuf> {
    Ok(fetch("nvidia-nvtx-cu12==12.6.77")?.join("nvidia/nvtx"))
}

/// The folder that holds libclang 18.1.1, for `LIBCLANG_PATH`.
pub fn libclang() -> Result<PathBuf> {
    Ok(fetch("libclang==18.1.1")?.join("clang/native"))
}

/// NVIDIA's PTX assembler.
pub fn ptxas() -> Result<PathBuf> {
    Ok(fetch("nvidia-cuda-nvcc-cu12==12.6.85")?.join("nvidia/cuda_nvcc/bin/ptxas"))
}

/// A `python3` command that can import `packages` (each `name==version`) and their dependencies.
pub fn python(packages: &[&str]) -> Result<Command> {
    let interpreter = Command::new("python3").arg("--version").output().context("cannot run python3")?;
    let name = format!("python-{}", cache::key((packages, interpreter.stdout)));
    let site = cache::once(&folder(), &name, |dir| cache::run(pip_install(dir).args(packages)))?;
    let mut command = Command::new("python3");
    command.env("PYTHONPATH", site);
    Ok(command)
}

fn folder() -> PathBuf {
    std::env::var_os("GPUPROF_WHEELS").map_or_else(|| cache::folder().join("wheels"), PathBuf::from)
}

fn fetch(pin: &str) -> Result<PathBuf> {
    cache::once(&folder(), &pin.replace("==", "-"), |dir| {
        let line = PINS.lines().find(|line| line.split(' ').next() == Some(pin));
        let requirements = dir.join("requirements.txt");
        fs::write(&requirements, line.with_context(|| format!("{pin} is not in wheels.txt"))?)?;
        eprintln!("fetching {pin}");
        let mut pip = pip_install(dir);
        pip.args(["--no-deps", "--require-hashes", "--only-binary=:all:", "--ignore-requires-python"]);
        // The parts used here need an older glibc than some of the wheels are tagged for.
        for tag in ["1", "2014", "_2_25", "_2_26", "_2_35"] {
            pip.arg(format!("--platform=manylinux{tag}_{}", std::env::consts::ARCH));
        }
        cache::run(pip.arg("-r").arg(requirements))
    })
}

fn pip_install(target: &Path) -> Command {
    let mut pip = Command::new("python3");
    pip.args(["-m", "pip", "install", "--quiet", "--no-compile", "--target"]).arg(target);
    pip
}
