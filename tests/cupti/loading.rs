//! Which libcupti is chosen, among copies of NVIDIA's own laid out as installers lay them out.

use std::path::PathBuf;
use std::process::Command;

use gpuprof::counters::Catalog;
use sim::{Cupti, Node, Test};

use crate::driver::mapped_cuptis;
use crate::test;

pub fn tests() -> Vec<Test> {
    let driver_12 = Node::h100().cupti(Cupti::V12_6);
    vec![
        test!(each_kind_of_installation_is_found).simulator_only(),
        test!(the_newest_that_the_driver_supports_wins)
            .on([Node::h100(), driver_12.clone()])
            .simulator_only(),
        test!(a_copy_in_the_process_wins).simulator_only(),
        test!(the_variable_has_no_fallback).simulator_only(),
        test!(a_failure_lists_where_it_looked).on([driver_12]).simulator_only(),
        Test::role("print-cupti", print_cupti),
    ]
}

/// Skips a test whose wheel cannot be had, as in the GPU kit. In a checkout that is a failure.
pub fn unavailable(error: impl std::fmt::Display) -> ! {
    assert!(std::env::var_os("GPUPROF_ROOT").is_some(), "{error}");
    sim::ignore(error)
}

pub fn require_no_driver() {
    // SAFETY: it only loads the driver's library.
    if unsafe { cudarc::driver::sys::is_culib_present() } {
        sim::ignore("this machine has a driver");
    }
}

fn print_cupti() {
    // SAFETY: it is NVIDIA's library.
    let _resident =
        std::env::var_os("PRELOAD").map(|path| unsafe { libloading::Library::new(path) }.unwrap());
    match Catalog::chips() {
        Ok(_) => println!("{:?}", mapped_cuptis()),
        Err(error) => println!("{error}"),
    }
}

/// An empty machine with the simulator's driver.
struct Machine(tempfile::TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(tempfile::Builder::new().prefix("a [machine]*").tempdir().unwrap());
        let node = PathBuf::from(std::env::var_os("GPUPROF_CUPTI_LIB").unwrap());
        std::fs::create_dir(machine.path("driver")).unwrap();
        for entry in node.parent().unwrap().read_dir().unwrap().map(Result::unwrap) {
            if !entry.file_name().to_string_lossy().starts_with("libcupti") {
                std::os::unix::fs::symlink(entry.path(), machine.path("driver").join(entry.file_name()))
                    .unwrap();
            }
        }
        if machine.chosen(&[]).starts_with('[') {
            sim::ignore("this machine has a libcupti of its own");
        }
        machine
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Links the release into `folder`, and gives what `print-cupti` prints when it is chosen.
    fn install(&self, release: Cupti, folder: &str) -> String {
        let real = release.library().unwrap_or_else(|error| unavailable(error));
        std::fs::create_dir_all(self.path(folder)).unwrap();
        for file in real.parent().unwrap().read_dir().unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(file.path(), self.path(folder).join(file.file_name())).unwrap();
        }
        format!("{:?}\n", [real.canonicalize().unwrap()])
    }

    fn chosen(&self, variables: &[(&str, &str)]) -> String {
        let mut command: Command = sim::role("print-cupti");
        for name in [
            "GPUPROF_CUPTI_LIB",
            "CUDA_HOME",
            "CUDA_PATH",
            "CONDA_PREFIX",
            "VIRTUAL_ENV",
            "PYTHONPATH",
            "PATH",
            "HOME",
        ] {
            command.env_remove(name);
        }
        command
            .env("LD_LIBRARY_PATH", std::env::join_paths([self.path("driver"), self.path("lib")]).unwrap());
        let output =
            command.envs(variables.iter().map(|(name, path)| (name, self.path(path)))).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

fn each_kind_of_installation_is_found() {
    for (variable, value, folder) in [
        ("UNUSED", "", "lib"),
        ("CUDA_HOME", "cuda", "cuda/extras/CUPTI/lib64"),
        ("CUDA_HOME", "cuda/", "cuda/targets/sbsa-linux/lib"),
        ("CONDA_PREFIX", "conda", "conda/lib"),
        ("VIRTUAL_ENV", "venv", "venv/lib/python3.12/site-packages/nvidia/cuda_cupti/lib"),
        ("HOME", "home", "home/.local/lib/python3.9/site-packages/nvidia/cuda_cupti/lib"),
        ("PYTHONPATH", "target", "target/nvidia/cuda_cupti/lib"),
    ] {
        let machine = Machine::new();
        let expected = machine.install(Cupti::V12_6, folder);
        assert_eq!(machine.chosen(&[(variable, value)]), expected, "{folder}");
    }
}

fn the_newest_that_the_driver_supports_wins() {
    let machine = Machine::new();
    machine.install(Cupti::V11_8, "lib");
    let twelve = machine.install(Cupti::V12_6, "cuda/lib64");
    machine.install(Cupti::V13_0, "conda/lib");
    let thirteen = machine.install(Cupti::V13_1, "venv/lib/python3.12/site-packages/nvidia/cu13/lib");
    let mut driver = 0;
    cu!(cuDriverGetVersion(&raw mut driver));
    let chosen = machine.chosen(&[("CUDA_HOME", "cuda"), ("CONDA_PREFIX", "conda"), ("VIRTUAL_ENV", "venv")]);
    assert_eq!(chosen, if driver >= 13_000 { thirteen } else { twelve });
}

fn a_copy_in_the_process_wins() {
    let machine = Machine::new();
    machine.install(Cupti::V13_0, "lib");
    let resident = machine.install(Cupti::V12_6, "torch");
    assert_eq!(machine.chosen(&[("PRELOAD", "torch/libcupti.so.12")]), resident);
}

fn the_variable_has_no_fallback() {
    let machine = Machine::new();
    machine.install(Cupti::V13_0, "lib");
    let named = machine.install(Cupti::V12_6, "mine");
    assert_eq!(machine.chosen(&[("GPUPROF_CUPTI_LIB", "mine/libcupti.so.12 \n")]), named);
    for wrong in ["mine/absent.so", "mine/libnvperf_target.so"] {
        let error = machine.chosen(&[("GPUPROF_CUPTI_LIB", wrong)]);
        assert!(error.contains("GPUPROF_CUPTI_LIB") && error.contains(wrong), "{error}");
    }
}

fn a_failure_lists_where_it_looked() {
    let machine = Machine::new();
    let error = machine.chosen(&[("CUDA_HOME", "cuda"), ("VIRTUAL_ENV", "venv")]);
    for place in ["cuda/extras/CUPTI/lib64", "venv/lib", "/usr/local/cuda", "nvidia-cuda-cupti-cu12"] {
        assert!(error.contains(place), "{place} is not in {error}");
    }
    machine.install(Cupti::V13_0, "lib");
    let error = machine.chosen(&[]);
    assert!(error.contains("lib/libcupti.so.13") && error.contains("driver"), "{error}");
}
