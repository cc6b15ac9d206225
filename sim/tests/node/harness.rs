//! The harness: how a test can end, and the processes that it starts.

use std::process::Command;
use std::time::Duration;

use sim::{Ending, Test};

pub fn tests() -> [Test; 5] {
    [
        Test::new("only_success_passes", only_success_passes).without_node(),
        Test::new("a_test_leaves_no_process", a_test_leaves_no_process).without_node(),
        Test::new("an_unprivileged_process_is_on_the_same_node", an_unprivileged_process_is_on_the_same_node),
        Test::role("ignored", || -> () { sim::ignore("no\nGPU") }),
        Test::role("unprivileged", unprivileged),
    ]
}

fn only_success_passes() {
    let ending =
        |command: &mut Command, seconds| sim::supervise(command, Duration::from_secs(seconds)).unwrap().0;
    assert_eq!(ending(&mut Command::new("true"), 60), Ending::Passed);
    assert_eq!(ending(&mut Command::new("false"), 60), Ending::Failed("exit status: 1".into()));
    assert_eq!(ending(Command::new("sleep").arg("60"), 1), Ending::Failed("still running after 1s".into()));
    assert_eq!(ending(&mut sim::role("ignored"), 60), Ending::Ignored("no GPU".into()));
}

fn a_test_leaves_no_process() {
    let mut leaves_one = Command::new("sh");
    let (_, id) =
        sim::supervise(leaves_one.args(["-c", "sleep 600 & echo $!"]), Duration::from_secs(60)).unwrap();
    // It may linger as a zombie, which has no program.
    while std::fs::read_link(format!("/proc/{}/exe", id.trim())).is_ok() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn an_unprivileged_process_is_on_the_same_node() {
    let output = sim::unprivileged(&sim::role("unprivileged")).unwrap();
    assert!(output.status.success(), "{output:?}");
}

fn unprivileged() {
    // SAFETY: `geteuid` has no preconditions, and the libraries are the node's, whose function is never called.
    unsafe {
        assert_ne!(libc::geteuid(), 0);
        let init = |name| *libloading::Library::new(name).unwrap().get::<*const ()>(b"cuInit").unwrap();
        assert_eq!(init("libcuda.so"), init("libcuda.so.1"));
    }
    assert_eq!(std::env::var("GPUPROF_SIM_DENIED").unwrap(), "1");
}
