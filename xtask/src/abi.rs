//! `cargo xtask abi`: compares the declarations of dcgm-sys with NVIDIA's headers.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds dcgm_agent.h
    #[arg(long, value_name = "DIR")]
    dcgm_include: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let ours = sim::root().join("dcgm-sys/include/dcgm.h");
    let theirs = std::path::absolute(args.dcgm_include.join("dcgm_agent.h"))?;
    ensure!(theirs.exists(), "there is no {}", theirs.display());
    let header = Header::parse(&fs::read_to_string(&ours)?)?;

    let expected = header.measure(&ours, "")?;
    // The tags that dcgm-sys computes, as `size | version << 24`.
    let tagged = header
        .types
        .iter()
        .filter_map(|name| name.rsplit_once("_v"))
        .filter(|(name, _)| *name != "dcgmMigHierarchyInfo");
    let tags: String = tagged
        .map(|(name, n)| {
            format!("_Static_assert({name}_version{n} == (sizeof({name}_v{n}) | {n} << 24), \"{name}\");\n")
        })
        .collect();
    let found = header.measure(&theirs, &tags)?;

    let differences: Vec<_> =
        expected.lines().zip(found.lines()).filter(|(ours, theirs)| ours != theirs).collect();
    for (ours, theirs) in &differences {
        eprintln!("ours:   {ours}\ntheirs: {theirs}");
    }
    ensure!(differences.is_empty(), "{} facts differ", differences.len());
    println!(
        "{} sizes, offsets, types and constants agree, and {} signatures.",
        header.facts.len(),
        header.functions.len()
    );
    Ok(())
}

/// What the project's header declares.
#[derive(Default)]
struct Header {
    /// C expressions whose values must be the same under either header.
    facts: Vec<String>,
    types: Vec<String>,
    /// Each function's name and prototype.
    functions: Vec<(String, String)>,
}

impl Header {
    fn parse(text: &str) -> Result<Self> {
        let mut header = Self::default();
        let code: String =
            text.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, rest)| rest)).collect();
        let mut members: Vec<&str> = Vec::new();
        let mut in_union = Vec::new();
        let mut depth = 0;
        for line in code.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let first_word = |text: &str| text.split_whitespace().next().unwrap_or_default().to_owned();
            let mut finish_type = |name: &str, members: &mut dyn Iterator<Item = String>| {
                header.facts.extend([format!("sizeof({name})"), format!("_Alignof({name})")]);
                for member in members {
                    let place = format!("(({name} *)0)->{member}");
                    header.facts.extend([
                        format!("offsetof({name}, {member})"),
                        format!("sizeof({place})"),
                        format!("KIND({place})"),
                    ]);
                }
                header.types.push(name.to_owned());
            };
            match (depth, line.chars().next(), line.chars().next_back()) {
                (_, Some('#'), _) => header.facts.extend(line.strip_prefix("#define").map(first_word)),
                (_, _, Some('{')) => depth += 1,
                (2, Some('}'), _) => {
                    depth -= 1;
                    in_union.iter_mut().for_each(|member| *member = format!("{}.{member}", declared(line)));
                }
                (1, Some('}'), _) => {
                    depth -= 1;
                    finish_type(
                        declared(line),
                        &mut members.drain(..).map(String::from).chain(in_union.drain(..)),
                    );
                }
                (2, ..) => in_union.push(declared(line).to_owned()),
                (1, _, Some(',')) => header.facts.push(first_word(line)),
                (1, ..) => members.push(declared(line)),
                _ if line.starts_with("typedef") => finish_type(declared(line), &mut std::iter::empty()),
                _ => {
                    let (start, _) = line.split_once('(').with_context(|| format!("cannot read {line:?}"))?;
                    header.functions.push((declared(start).to_owned(), line.to_owned()));
                }
            }
        }
        Ok(header)
    }

    /// Compiles and runs a program that prints each fact. Repeating the prototypes makes the compiler compare them.
    fn measure(&self, header: &Path, checks: &str) -> Result<String> {
        // Releases differ in `const`, which is no part of the ABI.
        let mut program = format!(
            "#include <stddef.h>\n#include <stdint.h>\n#include <stdio.h>\n#define const\n#include {header:?}\n{checks}\
             #define KIND(x) _Generic((x), double: 1, int: 2, unsigned: 3, long: 4, short: 5, unsigned short: 6, default: 0)\n"
        );
        for (name, prototype) in &self.functions {
            writeln!(program, "__typeof__({name}) *exists_{name};\n{prototype}")?;
        }
        program += "int main(void) {\n";
        for fact in &self.facts {
            writeln!(program, "printf(\"%s = %lld\\n\", {fact:?}, (long long)({fact}));")?;
        }
        let folder = tempfile::tempdir()?;
        let (source, binary) = (folder.path().join("abi.c"), folder.path().join("abi"));
        fs::write(&source, program + "}\n")?;

        let target = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
        let compiler = cc::Build::new()
            .target(&target)
            .host(&target)
            .opt_level(0)
            .cargo_metadata(false)
            .try_get_compiler()?;
        if !compiler.to_command().arg("-w").arg(&source).arg("-o").arg(&binary).status()?.success() {
            bail!("the declarations do not fit {}", header.display());
        }
        Ok(String::from_utf8(Command::new(binary).output()?.stdout)?)
    }
}

/// The name that a C declaration declares.
fn declared(declaration: &str) -> &str {
    let start = declaration.split(['[', ';']).next().unwrap_or_default();
    start.rsplit([' ', '*']).next().unwrap_or_default()
}
