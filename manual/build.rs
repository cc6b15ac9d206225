//! Makes a documented item of each page, so that rustdoc tests its code.

use std::path::Path;
use std::{env, fs};

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=../docs");
    let mut pages = vec![fs::canonicalize("../README.md")?];
    for entry in fs::read_dir("../docs")? {
        pages.extend(
            Some(entry?.path().canonicalize()?).filter(|path| path.extension() == Some("md".as_ref())),
        );
    }
    let item = |page: &Path| {
        format!(
            "#[doc = include_str!({page:?})] mod {} {{}}\n",
            page.file_stem().unwrap_or_default().display()
        )
    };
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("pages.rs"), pages.iter().map(|page| item(page)).collect::<String>())
}
