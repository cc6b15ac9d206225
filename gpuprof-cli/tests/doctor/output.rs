//! What the doctor prints, saves and reads.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use sim::{Node, Test};

use crate::{Run, doctor, isolate, patient};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new("output::a_checklist_comes_before_the_findings", checklist).without_node(),
        Test::new("output::json_has_the_documented_keys", json).without_node(),
        Test::new("output::the_exit_status_follows_the_first_finding", exit_status).without_node(),
        Test::new("output::bad_input_is_refused", bad_input).without_node(),
        Test::new("output::from_consults_nothing_else", nothing_else).on([Node::denied()]),
        Test::new("output::a_saved_snapshot_gives_the_same_findings", round_trip).on([Node::denied()]),
        Test::new("output::the_manual_shows_real_output", manual).without_node(),
    ]
}

fn case(name: &str) -> PathBuf {
    sim::root().join(format!("tests/diagnosis/cases/{name}.json"))
}

fn text(name: &str, variables: &[(&str, &str)]) -> String {
    let mut command = doctor(&["--from"]);
    command
        .arg(case(name))
        .env_remove("NO_COLOR")
        .env_remove("CLICOLOR_FORCE")
        .envs(variables.iter().copied());
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

fn checklist() {
    let plain = text("host-user", &[]);
    let lines: Vec<_> = plain.lines().collect();
    assert_eq!(
        lines[1..5],
        ["[ ok ] tracing", "[FAIL] counters    admin-only", "[ ?? ] DCP fields  not tried", ""]
    );
    assert!(lines[5].starts_with("permission: ") && !plain.contains('\x1b'));
    assert!(text("host-user", &[("CLICOLOR_FORCE", "1")]).contains("\x1b[1;31mFAIL"));
}

fn json() {
    let run = Run::of(doctor(&["--json", "--from"]).arg(case("counters-held-by-ncu")));
    let finding = &run.json["findings"][0];
    assert_eq!(
        (&finding["kind"], &finding["cause"]),
        (&"conflict".into(), &"profiler-holds-counters".into())
    );
    assert!(
        finding["summary"].is_string() && finding["remedy"].is_string() && finding["evidence"][0].is_string()
    );
    assert_eq!(finding["holder"]["pid"], 4100);
}

fn exit_status() {
    for (name, status) in
        [("healthy-root", 0), ("efa-ptrace", 0), ("no-driver", 1), ("vgpu", 1), ("wsl", 3), ("under-nsys", 4)]
    {
        let (reader, closed) = std::io::pipe().unwrap();
        drop(reader);
        for stdout in [Stdio::null(), closed.into()] {
            let output = doctor(&["--from"]).arg(case(name)).stdout(stdout).output().unwrap();
            assert_eq!((output.status.code(), &*output.stderr), (Some(status), &[][..]), "{name}");
        }
    }
}

fn bad_input() {
    for (arguments, status, why) in [
        (["--from", "/dev/null"], 2, "not a snapshot"),
        (["--from", "/dev/zero"], 2, "16 MB"),
        (["--from", "/no/such/file"], 1, "/no/such/file"),
        (["--timeout", "0"], 2, "above 0"),
        (["--timeout", "nan"], 2, "above 0"),
        (["--timeout", "1e30"], 2, "the most is"),
    ] {
        let output = doctor(&arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        assert!(
            output.stdout.is_empty() && String::from_utf8_lossy(&output.stderr).contains(why),
            "{output:?}"
        );
    }
}

fn nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("calls");
    let mut command = doctor(&["--json", "--from"]);
    command.arg(case("healthy-root")).env("GPUPROF_CALL_LOG", &log).env("SLURM_GPUS_ON_NODE", "0");
    let run = Run::of(&mut command);
    run.assert(["ok", "ok", "watch-embedded"], 0);
    assert!(run.json["findings"] == Value::Array(Vec::new()) && !log.exists());
}

fn round_trip() {
    isolate();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("snapshot.json");
    let live = Run::of(patient().arg("--save").arg(&file).env("NVIDIA_API_KEY", "hunter2"));
    let again = Run::of(doctor(&["--json", "--from"]).arg(&file).env_clear());
    assert_eq!(
        (live.checks(), &live.json["findings"][0]["remedy"], 3),
        (again.checks(), &again.json["findings"][0]["remedy"], again.status)
    );

    let text = fs::read_to_string(&file).unwrap();
    let saved: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&saved["snapshot"], &saved["libraries"]["cupti"]["version"]), (&1.into(), &130001.into()));
    assert_eq!(saved["gpus"][0]["compute_capability"], "8.0");
    assert!(!text.contains("hunter2"));

    let unwritable = patient().args(["--save", "/no/such/folder/file"]).output().unwrap();
    assert_eq!(Run::from(unwritable).status, 1);
}

fn manual() {
    assert!(include_str!("../../../docs/doctor.md").contains(&text("docker-root-580", &[])));
}
