//! Compiles `sim/c` into one folder that holds all of a node's libraries.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{Cupti, cache, wheels};

/// The library behind `node.h`, to which all the others link.
pub(crate) const NODE_LIBRARY: &str = "libsimnode.so";

/// NVIDIA's own NVTX library.
pub(crate) const NVTX_LIBRARY: &str = "libnvToolsExt.so.1";

/// The folder of libraries for a node that plays `cupti`, compiled if the sources have changed.
pub(crate) fn libraries(cupti: Cupti) -> Result<PathBuf> {
    ensure!(cupti <= Cupti::V13_1, "CUPTI {cupti} needs a real driver, so it cannot be simulated");
    let sources = sources()?;
    let texts = sources.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
    let (real, dcgm) = (cupti.library()?, wheels::dcgm()?);
    let name = format!("{cupti}-{}", cache::key((texts, &real, include_str!("build.rs"))));
    cache::once(&cache::folder().join("nodes"), &name, |out| {
        let nvtx = wheels::nvtx()?;
        let include_dirs = [cupti.include_dirs()?, vec![nvtx.join("include")]].concat();
        let build = Build { out, sources, include_dirs };
        build.library("node", NODE_LIBRARY, &[])?;
        build.library("cuda", "libcuda.so.1", &[NODE_LIBRARY])?;
        build.library("cupti", cupti.soname(), &[NODE_LIBRARY, "libcuda.so.1"])?;
        build.library("nvml", "libnvidia-ml.so.1", &[NODE_LIBRARY])?;
        build.library("dcgm", "libdcgmmoduleprofiling.so.3", &[NODE_LIBRARY])?;
        build.library("proxy", "libdcgm-proxy.so.3", &[NODE_LIBRARY])?;
        symlink("libcuda.so.1", out.join("libcuda.so"))?;
        symlink("libdcgmmoduleprofiling.so.3", out.join("libdcgmmoduleprofiling.so.4"))?;
        symlink(dcgm, out.join("libdcgm.so.3"))?;
        symlink(nvtx.join("lib").join(NVTX_LIBRARY), out.join(NVTX_LIBRARY))?;
        symlink(&real, out.join("nvidia-cupti.so"))?;
        for name in ["libnvperf_host.so", "libnvperf_target.so"] {
            symlink(real.with_file_name(name), out.join(name))?;
        }
        Ok(())
    })
}

fn sources() -> Result<Vec<PathBuf>> {
    let folder = crate::root().join("sim/c");
    let entries = fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut sources = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    sources.sort();
    Ok(sources)
}

struct Build<'a> {
    out: &'a Path,
    sources: Vec<PathBuf>,
    include_dirs: Vec<PathBuf>,
}

impl Build<'_> {
    /// Compiles `PREFIX*.c` into `soname`.
    fn library(&self, prefix: &str, soname: &str, needs: &[&str]) -> Result<()> {
        let is_part = |name: &str| name.starts_with(prefix) && name.ends_with(".c");
        let parts =
            self.sources.iter().filter(|path| path.file_name().and_then(|n| n.to_str()).is_some_and(is_part));
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let mut options = cc::Build::new();
        options.target(&target).host(&target).opt_level(2).debug(false).cargo_metadata(false);
        let mut cc = options.try_get_compiler()?.to_command();
        cc.args([
            "-std=gnu11",
            "-D_GNU_SOURCE",
            "-g1",
            "-shared",
            "-pthread",
            "-Wno-unused-parameter",
            "-Wno-missing-field-initializers",
        ]);
        cc.args(["-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types"]);
        // Calls within a library stay there, even where NVIDIA's copy exports the same names.
        cc.args([
            "-Wl,-Bsymbolic-functions,-z,defs,-z,nodelete,-rpath,$ORIGIN",
            &format!("-Wl,-soname,{soname}"),
        ]);
        for dir in &self.include_dirs {
            cc.arg("-isystem").arg(dir);
        }
        cc.args(parts).args(needs.iter().map(|name| self.out.join(name))).args(["-ldl", "-lm", "-o"]);
        cache::run(cc.arg(self.out.join(soname)))
    }
}
