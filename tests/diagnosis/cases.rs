//! One test for each file in `cases/`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use gpuprof::diagnosis::Kind;
use serde_json::{Value, json};
use sim::Test;

use crate::facts::{Facts, failures};

pub fn paths() -> Vec<PathBuf> {
    let entries = fs::read_dir(sim::root().join("tests/diagnosis/cases")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json")).collect()
}

pub fn read(path: &Path) -> Facts {
    Facts(serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
}

pub fn tests() -> Vec<Test> {
    // A role may run as a user who cannot read the checkout.
    if std::env::args().nth(2).is_some_and(|name| name == crate::live::ROLE) {
        return Vec::new();
    }
    let test = |path: PathBuf| {
        Test::new(format!("cases::{}", path.file_stem().unwrap().display()), move || check(&read(&path)))
            .without_node()
    };
    paths().into_iter().map(test).collect()
}

fn check(case: &Facts) {
    let (report, expect) = (case.report(), &case.0["expect"]);
    let words =
        |key: &str| expect[key].as_array().unwrap().iter().filter_map(Value::as_str).collect::<Vec<_>>();
    let first = failures(&report).next();
    let found = json!([first.map(|why| why.kind()), first.map(|why| why.cause())]);
    assert_eq!(found, json!([expect["kind"], expect["cause"]]), "\n{report}");
    if first.is_some() {
        case.advises(&words("remedy_has"), &words("remedy_lacks"));
    }
    let warnings = report.findings().iter().filter(|why| why.kind() == Kind::Warning);
    let warnings: BTreeSet<_> = warnings.map(|why| why.cause().to_string()).collect();
    assert_eq!(warnings, words("warnings").into_iter().map(String::from).collect(), "\n{report}");
}
