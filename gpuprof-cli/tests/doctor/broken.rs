//! No library can crash or hang the doctor.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use sim::{Node, Test};
use tempfile::TempDir;

use crate::{Run, doctor, isolate, patient};

pub fn tests() -> Vec<Test> {
    let on = |name: &str, test: fn()| {
        Test::new(format!("broken::{name}"), test).on([Node::a100()]).simulator_only()
    };
    vec![
        on("a_crash_is_a_finding", a_crash_is_a_finding),
        on("a_crashing_driver_is_named", a_crashing_driver_is_named),
        on("a_hang_spares_the_other_probes", a_hang_spares_the_other_probes),
        on("hanging_libraries_leave_no_process", hanging_libraries_leave_no_process),
    ]
}

/// A folder in which each of `names` is a broken library.
fn libraries(names: &[&str], flags: &[&str]) -> TempDir {
    isolate();
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("broken.c");
    fs::write(&source, include_str!("broken.c")).unwrap();
    for name in names {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC"]).args(flags).arg(&source).arg("-o").arg(folder.path().join(name));
        assert!(cc.status().unwrap().success());
    }
    folder
}

fn first_on_the_loader_path(folder: &TempDir) -> OsString {
    let rest = std::env::var_os("LD_LIBRARY_PATH").unwrap();
    std::env::join_paths([PathBuf::from(folder.path())].into_iter().chain(std::env::split_paths(&rest)))
        .unwrap()
}

fn a_crash_is_a_finding() {
    let folder = libraries(&["broken.so"], &[]);
    let broken = folder.path().join("broken.so");
    Run::of(patient().env("GPUPROF_DCGM_LIB", &broken)).assert(["ok", "ok", "library-crashed"], 1);
    let run = Run::of(patient().env("GPUPROF_CUPTI_LIB", &broken));
    run.assert(["library-crashed", "library-crashed", "watch-embedded"], 1);
    let evidence =
        run.json["findings"][0]["evidence"].as_array().unwrap().iter().flat_map(|line| line.as_str());
    let evidence = evidence.collect::<String>();
    assert!(["CUPTI", "SIGSEGV", "goodbye"].iter().all(|part| evidence.contains(part)), "{evidence}");
    assert!(!evidence.contains('\x1b'));
}

fn a_crashing_driver_is_named() {
    let folder = libraries(&["libcuda.so.1"], &[]);
    let run = Run::of(patient().env("LD_LIBRARY_PATH", first_on_the_loader_path(&folder)));
    assert_eq!(run.checks()[..2], ["library-crashed"; 2]);
    assert!(run.json["findings"][0]["evidence"][0].as_str().unwrap().contains("CUDA"), "{:#}", run.json);
}

fn a_hang_spares_the_other_probes() {
    let folder = libraries(&["broken.so"], &["-DHANG"]);
    let with = |variable| {
        Run::of(doctor(&["--json", "--timeout", "10"]).env(variable, folder.path().join("broken.so")))
    };
    with("GPUPROF_CUPTI_LIB").assert(["no-answer", "no-answer", "watch-embedded"], 1);
    with("GPUPROF_DCGM_LIB").assert(["ok", "ok", "no-answer"], 1);
}

fn hanging_libraries_leave_no_process() {
    let folder = libraries(&["libcuda.so.1", "libnvidia-ml.so.1"], &["-DHANG"]);
    // SAFETY: this `prctl` takes no pointer. Whatever the doctor leaves behind becomes a child of this process.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) };
    let began = Instant::now();
    let run = Run::of(doctor(&["--json"]).env("LD_LIBRARY_PATH", first_on_the_loader_path(&folder)));
    assert!(began.elapsed() < Duration::from_secs(10));
    run.assert(["no-answer"; 3], 1);
    // SAFETY: a null status is allowed. A probe that lived on would block this until the test's timeout.
    while unsafe { libc::wait(std::ptr::null_mut()) } > 0 {}
}
