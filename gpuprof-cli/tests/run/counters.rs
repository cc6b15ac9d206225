use sim::{Cupti, Node, Test};

use crate::support::{Folder, end, program, script, start, wait};
use crate::test;

pub fn tests() -> Vec<Test> {
    vec![
        test!(filtered_kernels_are_printed_and_saved).cupti(Cupti::WITH_COUNTERS),
        test!(an_exit_does_not_wait_out_an_endless_capture),
        test!(a_killed_program_keeps_its_counters),
        Test::new("counters::a_bad_metric_is_refused_first", || refused("--metrics sm__cta_launched.sum", 2)),
        Test::new("counters::a_trace_format_is_refused_first", || refused("--metrics memory -o t.json", 2)),
        Test::new("counters::a_filter_needs_metrics", || refused("--kernel add", 2)),
        Test::new("counters::denial_is_known_first", || refused("--metrics memory", 3)).on([Node::denied()]),
        Test::new("counters::a_conflict_is_known_first", || refused("--metrics memory", 4))
            .on([Node::busy()]),
    ]
}

fn filtered_kernels_are_printed_and_saved() {
    let folder = Folder::new();
    let options = "--metrics sm__ctas_launched.sum,tensor --kernel SUB --skip 1 --count 2 -o c.CSV";
    let tables = folder.run(options, program("add sub:2 sleep:300 sub:2 exit:0"));
    assert_eq!(
        (tables.matches(" 196 cta").count(), tables.matches("=> tensor cores").count()),
        (2, 2),
        "{tables}"
    );
    assert!(tables.contains("2 profiled, 3 skipped") && !tables.contains("cut short"), "{tables}");
    let csv = folder.text("c.CSV");
    assert_eq!(
        csv.lines().filter(|row| row.contains("vector_sub") && row.ends_with(r#""cta","196""#)).count(),
        2,
        "{csv}"
    );
}

fn a_killed_program_keeps_its_counters() {
    let folder = Folder::new();
    let (child, pid) = start(&mut folder.command("--metrics sm__ctas_launched.sum", program("add hang")));
    // SAFETY: it takes no pointer, and the process is this test's own.
    unsafe { libc::kill(pid, libc::SIGKILL) };
    let ended = wait(child);
    assert!(ended.stderr.contains("196 cta") && ended.stderr.contains("cut short"), "{ended:?}");
}

fn an_exit_does_not_wait_out_an_endless_capture() {
    let began = std::time::Instant::now();
    let said = Folder::new().run("--metrics sm__ctas_launched.sum", program("add capture exit:0"));
    // The library's timeout is a minute.
    assert!(said.contains("cut short") && began.elapsed().as_secs() < 50, "{said}");
}

fn refused(options: &str, status: i32) {
    let folder = Folder::new();
    let ended = end(&mut folder.command(options, script("echo ran")));
    assert!(
        ended.status.code() == Some(status) && ended.stdout.is_empty() && folder.files().is_empty(),
        "{ended:?}"
    );
}
