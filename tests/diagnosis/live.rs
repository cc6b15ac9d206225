//! Gathering, on the real kernel. Only the driver is simulated: it denies the counters, so that facts are gathered.

use std::ffi::CString;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Output};

use gpuprof::diagnosis::Cause;
use serde_json::json;
use sim::{Holder, Node, Test};

use crate::errors::take_counters;
use crate::facts::{CAPABILITY_NODE, Facts, PARAMS, PERFMON, SYS_ADMIN};

pub const ROLE: &str = "print-snapshot";

pub fn tests() -> Vec<Test> {
    let live = |name: &str, test: fn()| Test::new(format!("live::{name}"), test).on([Node::denied()]);
    vec![
        Test::role(ROLE, || print!("{}", gather().0)),
        Test::role("named", named),
        live("as_root", as_root),
        live("as_an_ordinary_user", as_an_ordinary_user),
        live("with_capabilities_dropped", with_capabilities_dropped),
        live("in_a_user_namespace", in_a_user_namespace),
        live("with_a_drivers_files", with_a_drivers_files),
        live("only_listed_variables_are_kept", only_listed_variables_are_kept),
        live("only_known_living_programs_are_listed", only_known_living_programs_are_listed),
    ]
}

fn gather() -> Facts {
    let error = take_counters().unwrap_err();
    let file = tempfile::NamedTempFile::new().unwrap();
    error.diagnosis().unwrap().snapshot().save(&file).unwrap();
    Facts(serde_json::from_slice(&fs::read(&file).unwrap()).unwrap())
}

fn facts_of(output: Output) -> Facts {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Facts(serde_json::from_slice(&output.stdout).unwrap())
}

/// A line of the gathered `/proc/self/status`, as a number.
fn status(facts: &Facts, key: &str, radix: u32) -> u64 {
    let text = facts.0["files"]["/proc/self/status"].as_str().unwrap();
    let line = text.lines().find(|line| line.starts_with(key)).unwrap();
    u64::from_str_radix(line.split('\t').nth(1).unwrap(), radix).unwrap()
}

/// The cause that `facts` give on a stock driver, outside any container or inside Docker, wherever the test runs.
fn cause(facts: &Facts, in_docker: bool) -> Cause {
    let mut facts = facts.clone().set(&["env"], json!({})).file(PARAMS, "RmProfilingAdminOnly: 1\n");
    let files = facts.0["files"].as_object_mut().unwrap();
    files.retain(|path, _| path.starts_with("/proc/self") || path == PARAMS);
    if in_docker { facts.file("/.dockerenv", "") } else { facts }.first().cause()
}

fn needs_initial_namespace() {
    if !fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295") {
        sim::ignore("the tests run in a user namespace");
    }
}

fn uid() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

fn needs_root() {
    needs_initial_namespace();
    if uid() != 0 {
        sim::ignore("needs root");
    }
}

/// Whether the kernel itself lets this process do something that takes CAP_SYS_ADMIN. It then has its own mounts.
fn has_sys_admin() -> bool {
    // SAFETY: `unshare` takes no pointer.
    unsafe { libc::unshare(libc::CLONE_NEWNS) == 0 }
}

fn as_root() {
    needs_root();
    if !has_sys_admin() {
        sim::ignore("this root lacks CAP_SYS_ADMIN");
    }
    let facts = gather();
    assert_eq!((status(&facts, "Uid", 10), status(&facts, "CapEff", 16) & SYS_ADMIN), (0, SYS_ADMIN));
    assert_eq!(facts.0["files"]["/.dockerenv"].is_string(), Path::new("/.dockerenv").exists());
    assert_eq!((cause(&facts, false), cause(&facts, true)), (Cause::Unknown, Cause::Unknown));
}

fn as_an_ordinary_user() {
    needs_initial_namespace();
    let facts = facts_of(sim::unprivileged(&sim::role(ROLE)).unwrap());
    assert_eq!(status(&facts, "Uid", 10), if uid() == 0 { 65534 } else { uid().into() });
    assert_eq!(status(&facts, "CapEff", 16), 0);
    assert_eq!(cause(&facts, false), Cause::AdminOnly);
    // SAFETY: this `prctl` takes no pointer.
    if unsafe { libc::prctl(libc::PR_CAPBSET_READ, 21) } == 1 {
        assert_eq!(cause(&facts, true), Cause::CapabilityNotEffective);
    }
}

/// Runs the role after `prepare`, and ends the test as ignored if the kernel refuses that.
fn prepared(prepare: fn() -> bool) -> Facts {
    let mut command: Command = sim::role(ROLE);
    // SAFETY: this process has one thread, so its child may do anything before it execs.
    unsafe { command.pre_exec(move || if prepare() { Ok(()) } else { Err(io::Error::last_os_error()) }) };
    facts_of(command.output().unwrap_or_else(|error| sim::ignore(format!("the kernel refuses: {error}"))))
}

fn with_capabilities_dropped() {
    needs_root();
    // SAFETY: this `prctl` takes no pointer.
    let facts =
        prepared(|| [21, 38].iter().all(|&bit| unsafe { libc::prctl(libc::PR_CAPBSET_DROP, bit) } == 0));
    assert_eq!(status(&facts, "Uid", 10), 0);
    assert_eq!((status(&facts, "CapEff", 16) | status(&facts, "CapBnd", 16)) & (SYS_ADMIN | PERFMON), 0);
    assert_eq!((cause(&facts, false), cause(&facts, true)), (Cause::AdminOnly, Cause::CapabilityNotGranted));
}

fn in_a_user_namespace() {
    let facts = prepared(|| {
        let map = format!("0 {} 1", uid());
        // SAFETY: `unshare` takes no pointer.
        (unsafe { libc::unshare(libc::CLONE_NEWUSER) }) == 0 && fs::write("/proc/self/uid_map", map).is_ok()
    });
    // It is root there with every capability, and the driver takes none of them.
    assert_eq!((status(&facts, "Uid", 10), status(&facts, "CapEff", 16) & SYS_ADMIN), (0, SYS_ADMIN));
    assert_eq!((cause(&facts, false), cause(&facts, true)), (Cause::UserNamespace, Cause::UserNamespace));
}

fn mount(folder: &str, flags: libc::c_ulong) {
    let path = CString::new(folder).unwrap();
    // SAFETY: the strings outlive the call.
    if unsafe { libc::mount(c"tmpfs".as_ptr(), path.as_ptr(), c"tmpfs".as_ptr(), flags, std::ptr::null()) }
        != 0
    {
        sim::ignore(format!("cannot mount on {folder}: {}", io::Error::last_os_error()));
    }
}

fn write(path: &str, text: &str, mode: u32) {
    fs::create_dir_all(Path::new(path).parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn with_a_drivers_files() {
    needs_root();
    if !has_sys_admin() {
        sim::ignore("cannot make a mount namespace");
    }
    // The libraries load while the real /etc is in place.
    gather();
    mount("/", libc::MS_REC | libc::MS_PRIVATE);
    ["/proc/driver", "/etc", "/dev", "/sys/class"].into_iter().for_each(|folder| mount(folder, 0));
    fs::create_dir("/proc/driver/nvidia").unwrap();
    mount("/proc/driver/nvidia", 0);
    let version = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  615.71.09  (alice@builder)\n";
    let option =
        "# Asked for by alice\noptions nvidia NVreg_EnableMSI=1 \\\n NVreg_RestrictProfilingToAdminUsers=0\n";
    write("/proc/driver/nvidia/version", version, 0o444);
    write(PARAMS, "ResmanDebugLevel: 4294967295\nRmProfilingAdminOnly: 1\n", 0o444);
    write("/proc/driver/nvidia/capabilities/profiler-device", "DeviceFileMinor: 4324\n", 0o444);
    write("/etc/modprobe.d/profiling.conf", option, 0o644);
    write("/etc/modprobe.d/other.conf", "blacklist nouveau\n", 0o644);
    write("/sys/class/infiniband/rdmap0/device/uevent", "DRIVER=efa\nPCI_CLASS=20000\n", 0o644);
    write("/dev/nvidiactl", "", 0o666);
    write("/dev/nvidia0", "", 0o644);
    write(CAPABILITY_NODE, "", 0o400);
    // SAFETY: `setuid` takes no pointer.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);

    let facts = gather();
    assert_eq!(
        facts.0["opens"],
        json!({"/dev/nvidiactl": "ok", "/dev/nvidia0": "EACCES", CAPABILITY_NODE: "EACCES"})
    );
    let files = &facts.0["files"];
    assert!(files["/proc/driver/nvidia/version"].as_str().unwrap().ends_with("615.71.09\n"));
    assert_eq!(files["/proc/self/mountinfo"].as_str().unwrap().lines().count(), 1);
    assert_eq!(files["/sys/class/infiniband/rdmap0/device/uevent"], "DRIVER=efa\n");
    assert!(files["/etc/modprobe.d/other.conf"].is_null() && !facts.0.to_string().contains("alice"));
    assert_eq!(facts.first().cause(), Cause::ModuleOptionNotLoaded);
}

fn only_listed_variables_are_kept() {
    let variables = [
        ("NVIDIA_API_KEY", "hunter2"),
        ("SLURM_JWT", "hunter2"),
        ("CUDA_TOKEN", "hunter2"),
        ("SLURM_NTASKS", "4"),
    ];
    let facts = facts_of(sim::role(ROLE).arg("hunter2").envs(variables).output().unwrap());
    assert_eq!(facts.0["env"]["SLURM_NTASKS"], "4");
    assert!(!facts.0.to_string().contains("hunter2"));
}

/// Takes the name that it is given.
fn named() {
    fs::write("/proc/self/comm", std::env::args().nth(3).unwrap()).unwrap();
    sim::hold();
}

fn only_known_living_programs_are_listed() {
    // Other tests see this process too. They are used to engines, whereas a profiler would come before their own.
    let start = |name: &str| Holder::start(sim::role("named").args([name, "--token=hunter2"])).unwrap();
    let (known, other) = (start("dcgm-exporter"), start("dcgm-exporters"));
    let listed = |facts: &Facts, pid: u32| {
        facts.0["processes"].as_array().unwrap().iter().find(|it| it["pid"] == pid).cloned()
    };
    let facts = gather();
    assert_eq!(listed(&facts, known.id()), Some(json!({"pid": known.id(), "name": "dcgm-exporter"})));
    assert_eq!(listed(&facts, other.id()), None);
    assert!(!facts.0.to_string().contains("hunter2"));

    // SAFETY: the id is of an unreaped child, and `WNOWAIT` leaves it so. All zeroes is a valid `siginfo_t`.
    unsafe {
        libc::kill(known.id().cast_signed(), libc::SIGKILL);
        libc::waitid(libc::P_PID, known.id(), &mut std::mem::zeroed(), libc::WEXITED | libc::WNOWAIT);
    }
    assert_eq!(listed(&gather(), known.id()), None);
}
