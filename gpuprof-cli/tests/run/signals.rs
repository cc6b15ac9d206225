use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};

use libc::{SIGABRT, SIGINT, SIGKILL, SIGTERM};
use sim::Test;

use crate::support::{Ended, Folder, end, program, script, start, terminal, wait};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_crash_or_a_kill_leaves_a_trace_marked_cut_short),
        test!(a_signal_to_gpuprof_reaches_the_program),
        test!(ctrl_c_reaches_the_program_and_leaves_a_trace),
        test!(the_program_may_handle_a_signal_and_go_on),
        test!(killing_gpuprof_leaves_a_journal_to_report),
        test!(each_journal_of_a_killed_run_gets_a_file),
        test!(ignored_and_blocked_signals_are_inherited_as_they_were),
        test!(no_injected_thread_takes_the_programs_signals).simulator_only(),
    ]
}

fn send(signal: i32, pid: i32) {
    // SAFETY: it takes no pointer, and the process is this test's own.
    assert_eq!(unsafe { libc::kill(pid, signal) }, 0);
}

fn assert_cut_short(folder: &Folder, ended: &Ended, signal: i32) {
    assert!(ended.status.signal() == Some(signal) && ended.stderr.contains("cut short"), "{ended:?}");
    assert_eq!(
        (folder.kernels("t.json").len(), &folder.trace("t.json")["gpuprof"]["cut_short"]),
        (3, &true.into())
    );
}

fn a_crash_or_a_kill_leaves_a_trace_marked_cut_short() {
    for signal in [SIGABRT, SIGKILL] {
        let folder = Folder::new();
        let (child, pid) = start(&mut folder.command("-o t.json", program("add:3 hang")));
        send(signal, pid);
        assert_cut_short(&folder, &wait(child), signal);
    }
}

fn a_signal_to_gpuprof_reaches_the_program() {
    let folder = Folder::new();
    let (child, _) = start(&mut folder.command("-o t.json", program("add:3 hang")));
    send(SIGTERM, child.id() as i32);
    assert_cut_short(&folder, &wait(child), SIGTERM);
}

fn ctrl_c_reaches_the_program_and_leaves_a_trace() {
    let (folder, (mut user, stdin)) = (Folder::new(), terminal());
    let mut command = folder.command("-o t.json", program("add:3 hang"));
    // SAFETY: these calls are allowed after a fork. They make the terminal the command's own.
    unsafe {
        command.stdin(stdin).pre_exec(|| {
            libc::signal(SIGINT, libc::SIG_DFL);
            libc::setsid();
            libc::ioctl(0, libc::TIOCSCTTY, 0);
            Ok(())
        })
    };
    let (child, _) = start(&mut command);
    user.write_all(b"\x03").unwrap();
    assert_cut_short(&folder, &wait(child), SIGINT);
}

fn the_program_may_handle_a_signal_and_go_on() {
    let folder = Folder::new();
    let handles = script(r#"trap 'got=1' TERM; echo $$; until [ "$got" ]; do sleep 0.05; done; "$@" add"#);
    let (child, _) = start(&mut folder.command("-o t.json", handles));
    send(SIGTERM, child.id() as i32);
    assert!(wait(child).status.success());
    assert_eq!(folder.kernels("t.json"), ["vector_add"]);
}

fn report(folder: &Folder) -> Ended {
    let report = r#""$0" report gpuprof-run-*/*/trace.gpuprof -o t.json"#;
    end(folder.prepare(std::process::Command::new("sh")).args(["-c", report]).arg(sim::cli().get_program()))
}

fn each_journal_of_a_killed_run_gets_a_file() {
    let folder = Folder::new();
    let steps = r#"RANK=0 "$@" add:2; RANK=1 "$@" add:3; "$@" sub; "$@" sub; kill -9 $PPID"#;
    end(&mut folder.command("-o t.json", script(steps)));
    let ended = report(&folder);
    assert!(ended.stdout.contains("vector_add") && ended.stdout.contains("vector_sub"), "{ended:?}");
    assert_eq!(["t.rank0.json", "t.rank1.json"].map(|file| folder.kernels(file).len()), [2, 3]);
    assert_eq!(folder.files().iter().filter(|file| file.starts_with("t.pid")).count(), 2);
}

fn killing_gpuprof_leaves_a_journal_to_report() {
    let folder = Folder::new();
    let (child, _) = start(&mut folder.command("-o t.json", program("add:3 hang")));
    send(SIGKILL, child.id() as i32);
    // The pipes close only when the program has gone too.
    let started = std::time::Instant::now();
    wait(child);
    assert!(started.elapsed().as_secs() < 60);
    let ended = report(&folder);
    assert!(ended.stdout.contains("cut short") && ended.stdout.contains("vector_add"), "{ended:?}");
    assert_eq!(folder.kernels("t.json").len(), 3);
}

fn ignored_and_blocked_signals_are_inherited_as_they_were() {
    // Signals 32 and 33 belong to glibc, which sets them when a thread starts and lets no program change them.
    const GLIBC_OWN: u64 = 0b11 << 31;
    let (folder, show) = (Folder::new(), ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    let mut bare = folder.prepare(std::process::Command::new(show[0]));
    bare.args(&show[1..]);
    let masks = [bare, folder.command("", show.map(Into::into).to_vec())].map(|mut command| {
        // SAFETY: `signal` is allowed after a fork.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_IGN);
                libc::signal(libc::SIGCHLD, libc::SIG_IGN);
                Ok(())
            })
        };
        let mask = |line: &str| u64::from_str_radix(line.split_whitespace().last().unwrap(), 16).unwrap();
        end(&mut command).stdout.lines().map(|line| mask(line) & !GLIBC_OWN).collect::<Vec<_>>()
    });
    assert!(masks[0] == masks[1] && masks[0].len() == 2, "{masks:x?}");
}

fn no_injected_thread_takes_the_programs_signals() {
    assert!(Folder::new().run("", program("add sigwait")).contains("vector_add"));
}
