//! The names of the files that are saved. None replaces another, unless that was asked for.

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gpuprof::trace::Format;
use gpuprof::{Error, Result};
use tempfile::TempPath;

use super::Rank;
use super::spool::io_error;

#[derive(Debug)]
pub struct Output {
    /// Absolute, since the program may change its folder.
    path: PathBuf,
    force: bool,
}

impl Output {
    pub fn new(path: PathBuf, force: bool) -> Result<Self> {
        Ok(Self { path: std::path::absolute(&path).map_err(io_error(&path))?, force })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The name before and after the place where a rank goes: `trace` and `.json.gz`.
    fn parts(&self) -> (OsString, OsString) {
        let (mut stem, mut ending) =
            (PathBuf::from(self.path.file_name().unwrap_or_default()), OsString::new());
        while let Some(extension) = stem.extension().map(OsString::from) {
            stem.set_extension("");
            ending = [".".into(), extension.clone(), ending].into_iter().collect();
            if !extension.eq_ignore_ascii_case("gz") {
                break;
            }
        }
        (stem.into(), ending)
    }

    fn tagged(&self, tag: &str) -> PathBuf {
        let (stem, ending) = self.parts();
        self.path.with_file_name([stem, tag.into(), ending].into_iter().collect::<OsString>())
    }

    /// Refuses, before the program runs, a name that says no format or that an earlier run has taken.
    pub fn check(&self, counters: bool, rank: Option<Rank>) -> Result<()> {
        let (stem, ending) = self.parts();
        if counters && !ending.eq_ignore_ascii_case(".csv") {
            return Err(Error::InvalidInput(format!(
                "counters are saved as CSV, so end {} in .csv",
                self.path.display()
            )));
        }
        let own = self.tagged(&rank_tag(rank));
        // With no rank of its own, the command may be the launcher of a job.
        let of_any_rank = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            let tag = name
                .strip_prefix(stem.as_encoded_bytes())
                .and_then(|rest| rest.strip_suffix(ending.as_encoded_bytes()));
            rank_tag(rank).is_empty() && tag.is_some_and(|tag| tag.starts_with(b".rank"))
        };
        let folder = self.path.parent().unwrap_or(&self.path);
        let mut files = fs::read_dir(folder).map_err(io_error(folder))?.flatten().map(|entry| entry.path());
        if let Some(taken) = files.find(|path| *path == own || of_any_rank(path)).filter(|_| !self.force) {
            return Err(Error::InvalidInput(format!(
                "{} exists: choose another name, or add --force",
                taken.display()
            )));
        }
        if !counters {
            Format::of(&self.path)?;
        }
        Ok(())
    }

    /// A file in `folder` with the output's format, to be [placed](Self::place) when it is whole.
    pub fn draft(&self, folder: &Path) -> PathBuf {
        folder.join([OsString::from("draft"), self.parts().1].into_iter().collect::<OsString>())
    }

    /// Moves a draft to its name. `pid` is given where the rank does not tell this process from the others of the run.
    pub fn place(&self, draft: &Path, rank: Option<Rank>, pid: Option<u32>) -> Result<PathBuf> {
        let tag = rank_tag(rank) + &pid.map(|pid| format!(".pid{pid}")).unwrap_or_default();
        let mut draft = TempPath::try_from_path(draft).map_err(io_error(draft))?;
        let mut target = self.tagged(&tag);
        // Another run may have taken the name since the check.
        for copy in 2.. {
            match if self.force && pid.is_none() {
                draft.persist(&target)
            } else {
                draft.persist_noclobber(&target)
            } {
                Ok(()) => break,
                Err(refusal) if refusal.error.kind() == ErrorKind::AlreadyExists => draft = refusal.path,
                Err(refusal) => return Err(io_error(&target)(refusal.error)),
            }
            target = self.tagged(&format!("{tag}.{copy}"));
        }
        Ok(target)
    }
}

fn rank_tag(rank: Option<Rank>) -> String {
    rank.filter(|rank| rank.has_peers).map(|rank| format!(".rank{}", rank.number)).unwrap_or_default()
}
