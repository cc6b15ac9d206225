//! What holds for every combination of facts, and for any text in a snapshot. The seed is fixed.

use gpuprof::diagnosis::{Cause, Kind};
use gpuprof::doctor::Report;
use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use serde_json::{Value, json};

use crate::facts::*;
use crate::statuses::samples;

pub fn tests() -> Vec<sim::Test> {
    crate::pure![
        attempts_decide_and_facts_only_explain,
        a_denial_follows_the_drivers_rule,
        what_does_not_bear_on_an_attempt_changes_nothing,
        no_remedy_is_for_another_platform,
        text_injects_nothing,
        any_text_in_a_kernel_file_is_survived,
        a_damaged_file_is_read_or_refused,
    ]
}

fn check<S: Strategy>(inputs: S, holds: impl Fn(S::Value)) {
    let config = ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&inputs, |input| {
        holds(input);
        Ok(())
    });
    outcome.unwrap();
}

/// The facts that the driver's access rule turns on, and others around them.
#[derive(Clone, Debug)]
struct World {
    branch: u32,
    uid: u32,
    effective: u64,
    bounding: u64,
    gpu: (&'static str, &'static str),
    traits: Vec<&'static str>,
}

fn worlds() -> impl Strategy<Value = World> {
    let sets = || select(vec![0, DOCKER_DEFAULT, PERFMON, SYS_ADMIN, EVERY]);
    let traits = vec![
        "unrestricted",
        "pending",
        "namespace",
        "wsl",
        "docker",
        "podman",
        "pod",
        "apptainer",
        "mig",
        "node",
        "closed node",
        "engine",
        "ncu",
        "nv-hostengine",
        "dcgm-exporter",
    ];
    let (branches, gpus) =
        (select(vec![535, 560, 565, 580, 615]), select(vec![A100, H100, B200, P100, GEFORCE]));
    (branches, select(vec![0, 1000]), sets(), sets(), gpus, subsequence(traits, 0..5)).prop_map(
        |(branch, uid, effective, more, gpu, traits)| World {
            branch,
            uid,
            effective,
            bounding: effective | more,
            gpu,
            traits,
        },
    )
}

impl World {
    fn has(&self, name: &str) -> bool {
        self.traits.contains(&name)
    }

    fn facts(&self) -> Facts {
        let facts = user().driver(&format!("{}.10.01", self.branch)).gpus(&[self.gpu]);
        self.traits.iter().fold(facts.process(self.uid, self.effective, self.bounding), |facts, name| {
            match *name {
                "unrestricted" => facts.unrestricted(),
                "pending" => facts.pending_option(),
                "namespace" => facts.user_namespace(),
                "wsl" => facts.wsl(),
                "docker" => facts.file("/.dockerenv", ""),
                "podman" => facts.file("/run/.containerenv", ""),
                "pod" => facts.env("KUBERNETES_SERVICE_HOST", "kubernetes.default"),
                "apptainer" => facts.env("APPTAINER_CONTAINER", "/lab.sif"),
                "mig" => facts.mig(),
                "node" => facts.capability_node("ok"),
                "closed node" => facts.capability_node("EACCES"),
                "engine" => facts.engine(),
                process => facts.runs(process),
            }
        })
    }
}

type Attempt = (&'static str, &'static str, Option<i32>);

/// At most one for each thing that can be tried.
fn attempts() -> impl Strategy<Value = Vec<Attempt>> {
    let of = |what, library, known: &[i32]| {
        let code = prop_oneof![3 => Just(0), 8 => select(known.to_vec()), 1 => -60..60];
        let status = proptest::option::weighted(0.9, code);
        proptest::option::of(status.prop_map(move |status| (what, library, status)))
    };
    let (cupti, dcgm) = ([2, 15, 26, 27, 35, 39, 40, 999], [-7, -11, -20, -21, -29, -33, -34, -36, -37, -44]);
    let each = [
        of("trace", "cupti", &cupti),
        of("counters", "cupti", &cupti),
        of("watch-standalone", "dcgm", &dcgm),
        of("watch-nvml", "nvml", &[3, 4, 18, 19, 999]),
        of("watch-embedded", "dcgm", &dcgm),
    ];
    each.prop_map(|attempts| attempts.into_iter().flatten().collect())
}

fn after<'a>(facts: Facts, attempts: impl IntoIterator<Item = &'a Attempt>) -> Facts {
    attempts.into_iter().fold(facts, |facts, &(what, library, status)| facts.tried(what, library, status))
}

fn attempts_decide_and_facts_only_explain() {
    check((worlds(), attempts()), |(world, attempts)| {
        let (watches, others): (Vec<&Attempt>, Vec<_>) =
            attempts.iter().partition(|(what, ..)| what.starts_with("watch"));
        let failed = |attempt: &&Attempt| attempt.2 != Some(0);
        let broken = others.iter().any(failed) || (!watches.is_empty() && watches.iter().all(failed));
        let report = after(world.facts(), &attempts).report();
        assert_eq!(failures(&report).next().is_some(), broken);
        assert_eq!(report.exit_status() != 0, broken);
        assert_eq!(after(world.facts(), attempts.iter().rev()).report().to_string(), report.to_string());
    });
}

fn a_denial_follows_the_drivers_rule() {
    check(worlds(), |world| {
        let taken = if world.branch >= 565 { SYS_ADMIN | PERFMON } else { SYS_ADMIN };
        let allowed = world.has("unrestricted")
            || (world.effective & taken != 0 && !world.has("namespace"))
            || (world.has("node") && !world.has("closed node"));
        let why = world.facts().counters(35).first();
        assert_eq!(why.kind(), Kind::Permission);
        assert_eq!(why.cause() == Cause::Unknown, allowed && !world.has("wsl"));
        assert!(world.branch >= 565 || !why.remedy().to_uppercase().contains("PERFMON"));
        assert!(!world.has("unrestricted") || !why.remedy().contains("NVreg"));
        let as_another_uid = World { uid: 1000 - world.uid, ..world };
        assert_eq!(as_another_uid.facts().counters(35).first().cause(), why.cause());
    });
}

fn what_does_not_bear_on_an_attempt_changes_nothing() {
    check((worlds(), attempts()), |(world, attempts)| {
        for attempt in &attempts {
            let facts = after(world.facts(), [attempt]);
            let changed = match attempt.0 {
                "trace" | "counters" => facts.clone().without("dcgm"),
                "watch-standalone" => facts.clone().process(1000, 0, 0).user_namespace().without("nvml"),
                _ => facts.clone().without("cuda").without("cupti").env("CUDA_VISIBLE_DEVICES", ""),
            };
            assert_eq!(changed.verdicts(), facts.verdicts());
        }
    });
}

fn no_remedy_is_for_another_platform() {
    let platforms =
        [("docker", "docker "), ("podman", "podman "), ("pod", "kubectl"), ("apptainer", "apptainer ")];
    check((worlds(), attempts()), |(world, attempts)| {
        for finding in after(world.facts(), &attempts).report().findings() {
            let named = platforms.iter().filter(|(_, command)| finding.remedy().contains(command));
            let named: Vec<_> = named.map(|(platform, _)| platform).collect();
            assert!(named.len() <= 1 && named.iter().all(|platform| world.has(platform)), "{finding}");
        }
    });
}

/// Puts `change` to work on each string below `value`, and on the names of files and nodes.
fn each_text(value: &mut Value, change: &mut impl FnMut(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text(item, change)),
        Value::Object(object) => {
            for (key, mut item) in std::mem::take(object) {
                if !["what", "library", "trouble"].contains(&&*key) {
                    each_text(&mut item, change);
                }
                object.insert(if key.starts_with('/') { change(&key) } else { key }, item);
            }
        }
        _ => {}
    }
}

fn text_injects_nothing() {
    let payloads = [
        "$(EVIL)",
        "`EVIL`",
        ";EVIL",
        "|EVIL",
        "&EVIL",
        " EVIL",
        "\nEVIL",
        "'EVIL",
        "\"EVIL",
        ">EVIL",
        "*EVIL",
        "\\EVIL",
        "\x1b]0;EVIL\x07",
        "\u{9b}2JEVIL",
        "\u{202e}EVIL",
        "\rEVIL",
        "\x7fEVIL",
    ];
    let addressed =
        |facts: Facts| match facts.0["attempts"].as_array().is_some_and(|attempts| attempts.is_empty()) {
            true => facts,
            false => facts.with("holder", "tool").with("call", "cGpmCall").with("details", json!(["/lib"])),
        };
    // Each text of each sample in turn, so that the others still lead to the same cause.
    let mut turn = 0;
    for facts in samples().into_iter().map(addressed) {
        let mut count = 0;
        each_text(&mut facts.0.clone(), &mut |text| {
            count += 1;
            text.into()
        });
        for target in 0..count {
            let (mut hostile, mut at) = (facts.clone(), 0);
            turn += 1;
            each_text(&mut hostile.0, &mut |text| {
                at += 1;
                // Within the last part of a path, or of a name, where it keeps the ending that the rules look for.
                let (head, tail) = text.split_at(text.rfind(['/', '.']).unwrap_or(text.len()));
                if at - 1 == target {
                    format!("{head}{}{tail}", payloads[turn % payloads.len()])
                } else {
                    text.into()
                }
            });
            let report = hostile.report();
            assert_is_tame(&report);
            assert!(report.findings().iter().all(|why| !why.remedy().contains("EVIL")), "{report}");
        }
    }
    root().set(&["host_engine"], "--help").embedded(-37).advises(&["HOST=ADDRESS"], &["--help"]);
}

fn assert_is_tame(report: &Report) {
    for text in [report.to_string(), serde_json::to_string(report).unwrap()] {
        assert!(
            text.chars().all(|c| c == '\n' || (' '..='~').contains(&c) || c.is_alphanumeric()),
            "{text:?}"
        );
        assert!(text.len() < 100_000);
    }
}

fn any_text_in_a_kernel_file_is_survived() {
    let pieces = select(vec![
        "CapEff:",
        "CapBnd:",
        "Uid:",
        "RmProfilingAdminOnly:",
        "DeviceFileMinor:",
        "options nvidia ",
        "DRIVER=efa",
        " - ",
        "GPU-",
        "NVreg_RestrictProfilingToAdminUsers=",
        "/proc/driver/nvidia",
        "tmpfs",
        "MIG-GPU-",
        "0",
        "1",
        "-1",
        "0x",
        ".",
        ",",
        "=",
        "4294967295",
        "99999999999999999999999",
        "ffffffffffffffff",
        " ",
        "\t",
        "\n",
        "\\\n",
        "#",
        "é",
        "\0",
        "İ",
        "libcupti.so.",
    ]);
    let texts = proptest::collection::vec(pieces, 0..12).prop_map(|pieces| pieces.concat());
    check(
        (select(samples()), proptest::collection::vec(proptest::option::weighted(0.3, texts), 16)),
        |(mut facts, texts)| {
            let mut texts = texts.into_iter().cycle();
            each_text(&mut facts.0, &mut |text| {
                texts.next().flatten().filter(|_| !text.starts_with("/proc")).unwrap_or(text.into())
            });
            assert_is_tame(&facts.report());
        },
    );
    check((any::<u32>(), any::<u32>(), attempts()), |(cuda, cupti, attempts)| {
        assert_is_tame(
            &after(user().version("cuda", cuda).version("cupti", cupti >> (cuda % 32)), &attempts).report(),
        );
    });
}

fn a_damaged_file_is_read_or_refused() {
    check((select(samples()), any::<Index>(), 0..20usize, any::<Vec<u8>>()), |(facts, at, cut, mut junk)| {
        let mut bytes = facts.0.to_string().into_bytes();
        let start = at.index(bytes.len());
        junk.truncate(cut % 3);
        bytes.splice(start..bytes.len().min(start + cut), junk);
        match load(bytes) {
            Ok(snapshot) => assert_is_tame(&snapshot.into()),
            Err(error) => assert_eq!(error.exit_status(), 2, "{error}"),
        }
    });
}
