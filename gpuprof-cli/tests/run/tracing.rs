use std::io::{Read, Write};
use std::process::Stdio;

use sim::{Cupti, Node, Test};

use crate::support::{Folder, end, program, script, terminal, wait};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(vector_add_is_traced).cupti(Cupti::SIMULATED),
        test!(a_summary_alone_leaves_no_file),
        test!(input_output_and_status_are_the_programs_own),
        test!(an_exit_with_work_under_way_and_a_fork_lose_nothing),
        test!(the_trace_ends_before_the_drivers_exit_handlers),
        test!(one_spoilt_journal_costs_no_other_process_its_file),
        test!(children_are_traced_also_in_the_background),
        test!(a_daemon_is_not_waited_for),
        test!(nvtx_ranges_are_scopes).simulator_only(),
        test!(a_window_selects_the_work),
        test!(a_program_without_gpu_work_is_reported),
        test!(with_no_driver_the_program_does_not_run).without_node(),
        test!(a_failure_inside_the_program_is_diagnosed)
            .on([Node::h100().set("SUBSCRIBER", "Nsight Systems")]),
        test!(a_long_export_shows_progress_on_a_terminal).simulator_only(),
    ]
}

fn vector_add_is_traced() {
    let folder = Folder::new();
    let ended = end(&mut folder.command("-o t.json", vec![sim::example("vector_add").get_program().into()]));
    assert!(ended.status.success() && ended.stdout == "added 50000 elements\n", "{ended:?}");
    assert!(ended.stderr.contains("vector_add") && !ended.stderr.contains("cut short"), "{ended:?}");
    assert_eq!(
        (folder.files(), folder.kernels("t.json")),
        (vec!["t.json".to_owned()], vec!["vector_add".to_owned()])
    );
    assert!(folder.events("t.json", "cuda_driver").contains(&"cuLaunchKernel".to_owned()));
}

fn a_summary_alone_leaves_no_file() {
    let folder = Folder::new();
    let summary = folder.run("", program("add:7 sub"));
    let row = summary.lines().find(|line| line.ends_with("vector_add")).expect(&summary);
    assert!(row.split_whitespace().any(|cell| cell == "7") && folder.files().is_empty(), "{summary}");
}

fn input_output_and_status_are_the_programs_own() {
    let folder = Folder::new();
    let mut command = folder.command("", script(r#"cat; echo oops >&2; "$@" add exit:42"#));
    let mut child = command.stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"typed\n").unwrap();
    let ended = wait(child);
    assert!(
        ended.status.code() == Some(42) && ended.stdout == "typed\n" && ended.stderr.starts_with("oops\n"),
        "{ended:?}"
    );

    let ended = end(&mut folder.command("", vec!["./absent".into()]));
    assert!(
        ended.status.code() == Some(127) && ended.stderr.contains("./absent") && folder.files().is_empty(),
        "{ended:?}"
    );
    // Options after the program's name are the program's, with or without `--`.
    assert_eq!(end(folder.prepare(sim::cli()).args(["run", "echo", "-o", "x"])).stdout, "-o x\n");
}

fn an_exit_with_work_under_way_and_a_fork_lose_nothing() {
    let folder = Folder::new();
    folder.run("-o t.json", program("add fork sub:500 exit:0"));
    assert_eq!(
        (folder.kernels("t.json").len(), &folder.trace("t.json")["gpuprof"]["cut_short"]),
        (501, &false.into())
    );
}

fn the_trace_ends_before_the_drivers_exit_handlers() {
    let folder = Folder::new();
    let said = folder.run("-o t.json", program("driver add:3 exit:0"));
    assert!(folder.kernels("t.json").len() == 3 && !said.contains("cut short"), "{said}");
}

fn one_spoilt_journal_costs_no_other_process_its_file() {
    // The first is what a process leaves that is killed as it starts.
    for (spoil, kept) in [(":", 0), ("echo rubbish", 1)] {
        let folder = Folder::new();
        let steps = format!(r#""$@" sub; {spoil} > "$(echo gpuprof-run-*/*/trace.gpuprof)"; "$@" add"#);
        let said = folder.run("-o t.json", script(&steps));
        assert_eq!(folder.kernels("t.json"), ["vector_add"], "{said}");
        assert_eq!((folder.files().len(), said.matches("is kept in").count()), (1 + kept, kept), "{said}");
    }
}

fn children_are_traced_also_in_the_background() {
    let folder = Folder::new();
    let summary = folder.run("-o t.json", script(r#"cd /; "$@"; "$@" add; (sleep 0.3; "$@" sub) &"#));
    assert!(summary.contains("vector_add") && summary.contains("vector_sub"), "{summary}");
    let mut kernels: Vec<_> = folder
        .files()
        .iter()
        .inspect(|file| assert!(file.starts_with("t.pid")))
        .map(|file| folder.kernels(file))
        .collect();
    kernels.sort();
    assert_eq!(kernels, [["vector_add"], ["vector_sub"]]);
}

fn a_daemon_is_not_waited_for() {
    let folder = Folder::new();
    let ended = end(&mut folder.command("", script("setsid sleep 200 >/dev/null 2>&1 & echo $!")));
    // SAFETY: it takes no pointer, and the process is this test's own.
    assert_eq!(unsafe { libc::kill(ended.stdout.trim().parse().unwrap(), libc::SIGKILL) }, 0);
}

fn nvtx_ranges_are_scopes() {
    let folder = Folder::new();
    for options in ["", "-o t.json"] {
        let summary = folder.run(options, program("nvtx sub"));
        assert!(summary.contains("step") && summary.contains("\"inner\""), "{summary}");
    }
    assert_eq!(folder.events("t.json", "user_annotation"), ["\"inner\"", "step"]);
}

fn a_window_selects_the_work() {
    let folder = Folder::new();
    folder.run("-o t.json --delay 3 --duration 3000MS", program("sub sleep:4000 add sleep:3000 sub"));
    assert_eq!(
        (folder.kernels("t.json"), &folder.trace("t.json")["gpuprof"]["cut_short"]),
        (vec!["vector_add".to_owned()], &false.into())
    );
    folder.run("-o late.json --delay 3s", program("sub sleep:4000 add"));
    assert_eq!(
        (folder.kernels("late.json"), &folder.trace("late.json")["gpuprof"]["cut_short"]),
        (vec!["vector_add".to_owned()], &false.into())
    );
    assert!(folder.run("--delay 1h", program("add")).contains("within the window"));
    for time in ["--delay=-1", "--delay=soon", "--duration=1e30", "--delay=NaN"] {
        assert_eq!(end(&mut folder.command(time, program("add"))).status.code(), Some(2));
    }
}

fn a_program_without_gpu_work_is_reported() {
    let folder = Folder::new();
    assert_eq!(folder.run("-o t.json", vec!["true".into()]), "gpuprof: the program never touched the GPU\n");
    assert!(folder.run("-o t.json", program("")).contains("started CUDA, but ran nothing"));
    assert!(folder.files().is_empty());
}

fn with_no_driver_the_program_does_not_run() {
    // SAFETY: it only loads the driver's library.
    if unsafe { cudarc::driver::sys::is_culib_present() } {
        sim::ignore("this machine has a driver");
    }
    let ended = end(&mut Folder::new().command("", script("echo ran")));
    assert!(
        ended.status.code() == Some(1) && ended.stdout.is_empty() && ended.stderr.contains("no-driver"),
        "{ended:?}"
    );
}

fn a_failure_inside_the_program_is_diagnosed() {
    let folder = Folder::new();
    let said = folder.run("-o t.json", program("add"));
    assert!(
        said.contains("second-subscriber") && said.contains("profiling failed") && folder.files().is_empty(),
        "{said}"
    );
}

fn a_long_export_shows_progress_on_a_terminal() {
    let folder = Folder::new();
    folder.run("-o t.gpuprof", program("add:100"));
    // A pipe that fills late makes any export a long one.
    let feed = r#"mkfifo slow; (head -c 200 t.gpuprof; sleep 1; tail -c +201 t.gpuprof) > slow & exec "$@" report slow"#;
    let report = |stderr: Stdio| {
        let _ = std::fs::remove_file(folder.0.path().join("slow"));
        end(folder
            .prepare(std::process::Command::new("sh"))
            .args(["-c", feed, "sh"])
            .arg(sim::cli().get_program())
            .stderr(stderr))
    };
    let (mut user, stderr) = terminal();
    assert!(report(stderr.into()).stdout.contains("vector_add"));
    let mut shown = Vec::new();
    let _ = user.read_to_end(&mut shown);
    let shown = String::from_utf8(shown).unwrap();
    assert!(shown.starts_with("\rgpuprof: summarising") && shown.ends_with("%\r\x1b[K"), "{shown:?}");
    assert_eq!(report(Stdio::piped()).stderr, "");
}
