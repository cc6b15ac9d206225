//! Snapshot files: what is refused, what is tolerated, and what is kept out of them.

use std::assert_matches;

use gpuprof::Error;
use gpuprof::diagnosis::Snapshot;
use gpuprof::doctor::Report;
use serde_json::json;

use crate::facts::*;
use crate::statuses::samples;

pub fn tests() -> Vec<sim::Test> {
    crate::pure![
        what_is_no_snapshot_is_refused,
        the_limit_is_16_mb,
        unknown_keys_are_ignored,
        a_missing_key_was_not_observed,
        an_editors_habits_change_nothing,
        a_saved_snapshot_gives_the_same_report,
        saving_drops_other_variables_and_user_names,
    ]
}

#[track_caller]
fn refused(bytes: impl AsRef<[u8]>, why: &str) {
    match load(bytes) {
        Err(Error::InvalidInput(text)) => assert!(text.contains(why) && !text.contains('\x1b'), "{text}"),
        other => panic!("{other:?}"),
    }
}

fn what_is_no_snapshot_is_refused() {
    for text in ["", "[1]", "null", "GPU 0: A100", "{}", r#"{"snapshot": 0}"#, r#"{"findings": []}"#] {
        refused(text, "not a snapshot");
    }
    refused(b"\xff\xfe{\0}\0", "UTF-8");
    refused(r#"{"snapshot": 1, "gpus": ["#, "line 1");
    refused(r#"{"snapshot": "one"}"#, "malformed");
    refused(r#"{"snapshot": 1, "files": 7}"#, "malformed");
    refused(user().tried("\x1b[2J", "cupti", 0).0.to_string(), "expected one of `trace`");
    refused(r#"{"snapshot": 2, "files": 7}"#, "format 2 is newer");
    refused(format!(r#"{{"snapshot": 1, "x": {}"#, "[".repeat(1 << 20)), "malformed");
    refused(user().gpus(&[A100; 257]).0.to_string(), "256 GPUs");
    assert_matches!(Snapshot::load("/no/such/file"), Err(Error::Io { .. }));
}

fn the_limit_is_16_mb() {
    let mut text = user().counters(35).0.to_string();
    text += &" ".repeat((16 << 20) - text.len());
    assert_eq!(Report::from(load(&text).unwrap()).exit_status(), 3);
    refused(text + " ", "16 MB");
    assert!(Snapshot::load("/dev/zero").unwrap_err().to_string().contains("16 MB"));
}

fn unknown_keys_are_ignored() {
    let later = user()
        .set(&["fabric"], json!([{}]))
        .set(&["libraries", "nccl"], 7)
        .set(&["libraries", "cuda", "build"], "x");
    later.opens("/dev/nvidia3", "ENXIO").counters(35).with("took_ms", 3).gives("permission/admin-only");
}

fn a_missing_key_was_not_observed() {
    let only = || Facts(json!({"snapshot": 1, "attempts": []}));
    Facts(json!({"snapshot": 1})).gives("");
    only().set(&["attempts"], json!([{"what": "counters", "library": "cupti"}])).gives("");
    only().counters(35).gives("permission/admin-only?");
    only().counters(999).gives("other/unknown");
    only().embedded(-37).gives("conflict/counters-held-elsewhere?");
    only().embedded(-7).gives("other/unknown");
    only().trace(None).gives("setup/cupti-not-found");
    user().remove(&["libraries"]).trace(15).gives("other/unknown");
    user().remove(&["files", "/proc/self/uid_map"]).counters(35).gives("permission/admin-only");
}

fn an_editors_habits_change_nothing() {
    let facts = docker().counters(35);
    let pretty = serde_json::to_string_pretty(&facts.0).unwrap();
    let edited = format!("\u{feff}\r\n{}\r\n\r\n", pretty.replace('\n', "\r\n").replace("\\n", "\\r\\n"));
    assert_eq!(Report::from(load(edited).unwrap()).to_string(), facts.report().to_string());
}

fn saved(snapshot: &Snapshot) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    snapshot.save(&file).unwrap();
    std::fs::read_to_string(&file).unwrap()
}

fn a_saved_snapshot_gives_the_same_report() {
    for facts in samples() {
        let again = Facts(serde_json::from_str(&saved(facts.report().snapshot())).unwrap());
        assert_eq!(again.verdicts(), facts.verdicts());
    }
}

fn saving_drops_other_variables_and_user_names() {
    // SAFETY: this process has one thread.
    unsafe { std::env::set_var("USER", "carol") };
    let facts = user()
        .env("SLURM_JWT", "secret")
        .env("LD_LIBRARY_PATH", "/home/alice/lib:/scratch/carol:/opt/carols")
        .set(&["libraries", "cupti", "path"], "/Users/bob/libcupti.so.12")
        .opens("/run/carol/engine", "EACCES")
        .standalone(-21)
        .with("address", "/run/carol/engine")
        .with("details", json!(["/home/alice/x.so: no such file"]));
    let text = saved(facts.report().snapshot());
    assert!(text.contains("/home/USER/lib:/scratch/USER:/opt/carols"), "{text}");
    for private in ["secret", "alice", "bob", "carol/"] {
        assert!(!text.contains(private), "{text}");
    }
    Facts(serde_json::from_str(&text).unwrap()).gives("permission/host-engine-socket-denied");
}
