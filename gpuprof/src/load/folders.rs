//! The folders in which NVIDIA's libraries get installed.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use glob::Pattern;

use super::variable;

/// Glob patterns of folders, in order of preference. `in_wheels` are the folders below `site-packages`.
pub(super) fn patterns(in_wheels: &[&str]) -> Vec<String> {
    let mut patterns = listed("LD_LIBRARY_PATH");
    patterns.extend([format!("/usr/lib/{ARCH}-linux-gnu"), "/usr/lib64".into(), "/usr/lib".into()]);

    let mut toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"].map(listed).concat();
    toolkits.extend(["/usr/local/cuda", "/usr/local/cuda-*", "/opt/cuda"].map(String::from));
    toolkits.extend(listed("CONDA_PREFIX"));
    patterns.extend(below(&toolkits, &["extras/CUPTI/lib64", "lib64", "targets/*/lib", "lib"]));

    patterns.extend(below(&site_packages(), in_wheels));
    let mut seen = std::collections::HashSet::new();
    patterns.retain(|pattern| seen.insert(pattern.clone()));
    patterns
}

/// Where pip installs: the active environment, the user's folder, then the system's.
fn site_packages() -> Vec<String> {
    let mut prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONUSERBASE"].map(listed).concat();
    prefixes.extend(below(&listed("HOME"), &[".local", ".pyenv/versions/*"]));
    // An environment is often entered by PATH alone, as in a Dockerfile.
    let on_path = paths("PATH").into_iter().filter(|bin| bin.join("python3").exists());
    prefixes.extend(on_path.filter_map(|bin| escape(bin.parent()?)));
    prefixes.extend(["/usr/local", "/usr"].map(String::from));
    [listed("PYTHONPATH"), below(&prefixes, &["lib*/python3*/*-packages"])].concat()
}

fn below(parents: &[String], children: &[&str]) -> Vec<String> {
    parents.iter().flat_map(|parent| children.iter().map(move |child| format!("{parent}/{child}"))).collect()
}

fn listed(name: &str) -> Vec<String> {
    paths(name).iter().filter_map(|path| escape(path)).collect()
}

fn paths(name: &str) -> Vec<PathBuf> {
    let value = variable(name).unwrap_or_default();
    std::env::split_paths(&value).filter_map(|path| std::path::absolute(path).ok()).collect()
}

fn escape(path: &Path) -> Option<String> {
    Some(Pattern::escape(path.to_str()?.trim_end_matches('/')))
}
