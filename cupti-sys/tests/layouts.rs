//! Has the C compiler check the bindings' sizes, offsets and constants against the headers of several CUDA releases.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sim::Cupti;

const BINDINGS: &str = include_str!("../src/bindings/types.rs");
/// Records that are declared in their 11.8 form, and whose newest form in each release must start alike.
const GROWING: [&str; 8] =
    ["Kernel", "Memcpy", "MemcpyPtoP", "Memset", "Memory", "Synchronization", "Device", "Context"];

/// A C expression that must hold, and the type or constant that it is about.
struct Claim {
    subject: String,
    expression: String,
}

/// bindgen's own assertions tie each number here to the Rust type, at compile time.
fn claims(header: &Words<'_>) -> Vec<Claim> {
    let code: String = BINDINGS.split_whitespace().collect();
    let number_after = |text: &str, mark| -> String {
        text.split_once(mark).unwrap().1.chars().take_while(char::is_ascii_digit).collect()
    };
    let mut claims = Vec::new();
    let mut claim = |subject: String, expression| claims.push(Claim { subject, expression });

    for check in code.split("\"Offsetoffield:").skip(1) {
        let (name, field) = check.split_once('"').unwrap().0.split_once("::").unwrap();
        let field = if field == "type_" { "type" } else { field };
        if name.contains("__bindgen")
            || ["__bindgen", "_bit", "pad", "reserved"].iter().any(|filler| field.starts_with(filler))
        {
            continue;
        }
        for form in BTreeSet::from([name.to_owned(), newest_form(name, header)]) {
            let (ours, theirs) = (c_type(name, header), c_type(&form, header));
            let same_size = format!("sizeof((({theirs} *)0)->{field}) == sizeof((({ours} *)0)->{field})");
            claim(
                format!("{form}.{field}"),
                format!("offsetof({theirs}, {field}) == {} && {same_size}", number_after(check, ")-")),
            );
        }
    }
    for check in code.split("\"Sizeof").skip(1) {
        let name = check.split_once('"').unwrap().0;
        if !name.contains("__bindgen") {
            // CUPTI's structs only grow, and it reads no more of one than `structSize` says.
            claim(
                name.to_owned(),
                format!("sizeof({}) >= {}", c_type(name, header), number_after(check, ")-")),
            );
        }
    }
    for constant in code.split("pubconst").skip(1).filter(|constant| constant.starts_with("CU")) {
        let (name, rest) = constant.split_once(':').unwrap();
        let value: String = rest
            .split_once('=')
            .unwrap()
            .1
            .split(';')
            .next()
            .unwrap()
            .rsplit('(')
            .next()
            .unwrap()
            .replace([')', ','], "");
        if name.ends_with("_STRUCT_SIZE") {
            claim(name.to_owned(), format!("{name} >= {value}"));
        } else if !["_SIZE", "_COUNT", "_MAX", "_INVALID", "_UNKNOWN"].iter().any(|end| name.ends_with(end)) {
            claim(name.to_owned(), format!("{name} == {value}"));
        }
    }
    claims
}

/// Each word of the preprocessed headers, and whether it is a struct's or a union's tag.
type Words<'a> = HashMap<&'a str, Option<&'a str>>;

fn words(header: &str) -> Words<'_> {
    let words: Vec<_> =
        header.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty()).collect();
    let tags = words
        .windows(2)
        .filter(|pair| ["struct", "union"].contains(&pair[0]))
        .map(|pair| (pair[1], Some(pair[0])));
    words.iter().map(|&word| (word, None)).chain(tags).collect()
}

fn c_type(name: &str, header: &Words<'_>) -> String {
    header.get(name).copied().flatten().map_or_else(|| name.to_owned(), |tag| format!("{tag} {name}"))
}

fn newest_form(name: &str, header: &Words<'_>) -> String {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let grows = GROWING.iter().any(|record| stem == format!("CUpti_Activity{record}"));
    let newest =
        (1..30).rev().map(|number| format!("{stem}{number}")).find(|form| header.contains_key(&**form));
    newest.filter(|_| grows).unwrap_or_else(|| name.to_owned())
}

/// The subjects of the claims that are false, and of those that this release has no name for.
fn check(release: Cupti, tamper: impl Fn(&mut Vec<Claim>)) -> (BTreeSet<String>, BTreeSet<String>) {
    let dirs = release.include_dirs().unwrap();
    let included = include_str!("../include/wrapper.h").lines().filter(|line| {
        let file = line.trim_start_matches("#include <").trim_end_matches('>');
        dirs.iter().any(|dir| dir.join(file).exists())
    });
    let prelude: String = included.map(|line| format!("{line}\n")).collect();
    let source = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    let compile = |text: &str, flag| {
        std::fs::write(&source, text).unwrap();
        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let compiler = cc::Build::new()
            .target(&target)
            .host(&target)
            .opt_level(0)
            .cargo_metadata(false)
            .warnings(false)
            .includes(&dirs)
            .get_compiler();
        let quiet = if compiler.is_like_clang() { "-ferror-limit=0" } else { "-ftrack-macro-expansion=0" };
        compiler.to_command().env("LC_ALL", "C").args([flag, quiet]).arg(source.path()).output().unwrap()
    };
    let header = compile(&prelude, "-E");
    assert!(header.status.success(), "{}", String::from_utf8_lossy(&header.stderr));
    let mut claims = claims(&words(&String::from_utf8_lossy(&header.stdout)));
    tamper(&mut claims);
    assert!(claims.len() > 2000, "only {} claims were read from the bindings", claims.len());

    let asserts: String =
        claims.iter().map(|claim| format!("_Static_assert({}, \"\");\n", claim.expression)).collect();
    let errors = compile(&format!("{prelude}#line 1 \"claims\"\n{asserts}"), "-fsyntax-only").stderr;
    let mut verdicts = BTreeMap::new();
    for error in String::from_utf8_lossy(&errors).lines().filter(|line| line.contains(" error: ")) {
        let line =
            error.strip_prefix("claims:").and_then(|rest| rest.split(':').next()?.parse::<usize>().ok());
        let claim = &claims[line.unwrap_or_else(|| panic!("{error}")) - 1];
        verdicts.entry(claim.subject.clone()).or_insert(error.contains("static assertion failed"));
    }
    let those = |failed| {
        verdicts
            .iter()
            .filter(|(_, verdict)| **verdict == failed)
            .map(|(subject, _)| subject.clone())
            .collect()
    };
    (those(true), those(false))
}

/// Constants come and go between releases. Types and fields may be absent only where `may_lack` names them.
fn assert_matches(release: Cupti, may_differ: &[&str], may_lack: &[&str]) {
    let (wrong, absent) = check(release, |_| {});
    let other_than = |names: &[&str], subject: &String| !names.iter().any(|name| subject.starts_with(name));
    let wrong: Vec<_> = wrong.iter().filter(|subject| other_than(may_differ, subject)).collect();
    let is_constant =
        |subject: &String| ["CU_", "CUDA_ERROR", "CUPTI_"].iter().any(|prefix| subject.starts_with(prefix));
    let absent: Vec<_> =
        absent.iter().filter(|subject| !is_constant(subject) && other_than(may_lack, subject)).collect();
    assert!(wrong.is_empty() && absent.is_empty(), "wrong: {wrong:?}\nabsent: {absent:?}");
}

const AFTER_12_6: [&str; 3] =
    ["CUlaunchAttributeValue_union.", "CUpti_ActivityMemset4.isDeviceLaunched", "CUpti_SubscriberParams"];

#[test]
fn cuda_11_8() {
    // 12.0 renumbered two attributes. Counters need 12.6, so 11.8 is never asked what it supports.
    let renumbered = [
        "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS",
        "CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR",
    ];
    let counters = ["CUpti_Profiler_DeviceSupported", "CUpti_Profiler_Host", "CUpti_RangeProfiler"];
    let later = ["CUlaunchMemSyncDomainMap", "CUpti_StateData"];
    assert_matches(
        Cupti::V11_8,
        &[&renumbered[..], &counters[..1]].concat(),
        &[&AFTER_12_6[..], &counters, &later].concat(),
    );
}

#[test]
fn cuda_12_6() {
    assert_matches(Cupti::V12_6, &[], &AFTER_12_6);
}

#[test]
fn cuda_13_0() {
    assert_matches(Cupti::V13_0, &[], &[]);
}

#[test]
fn the_newest_cuda() {
    assert_matches(Cupti::V13_5, &[], &[]);
}

#[test]
fn a_wrong_offset_is_caught() {
    let (wrong, _) = check(Cupti::V13_0, |claims| {
        let claim = claims.iter_mut().find(|claim| claim.subject == "CUpti_ActivityKernel8.start").unwrap();
        claim.expression = claim.expression.replace("== 16", "== 24");
    });
    assert!(wrong.contains("CUpti_ActivityKernel8.start"));
}
