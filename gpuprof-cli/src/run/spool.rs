//! The folder through which injected processes hand over what they record. Each has a folder of its own in it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use gpuprof::counters::Profile;
use gpuprof::{Error, Result};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::Rank;

const NOTES: &str = "notes.jsonl";
const JOURNAL: &str = "trace.gpuprof";

/// A line of a process's notes. Each is written whole, so a crash spoils at most the last.
#[derive(Debug, Serialize, Deserialize)]
pub enum Note {
    Began {
        pid: u32,
        rank: Option<Rank>,
    },
    /// The window opened, and profiling started.
    Started,
    Counters(Profile),
    Failed,
    Finished,
}

pub fn io_error(path: &Path) -> impl Fn(io::Error) -> Error {
    |source| Error::Io { path: path.to_owned(), source }
}

/// Beside the output if there is one: that disk is meant to hold a trace, and other nodes of a job can often reach it.
pub fn create(output: Option<&Path>) -> Result<TempDir> {
    let parent = output.and_then(Path::parent).map_or_else(std::env::temp_dir, Path::to_owned);
    tempfile::Builder::new().prefix("gpuprof-run-").tempdir_in(&parent).map_err(io_error(&parent))
}

pub fn has_process(spool: &Path, pid: u32) -> bool {
    let prefix = format!("{pid}-");
    fs::read_dir(spool)
        .into_iter()
        .flatten()
        .flatten()
        .any(|entry| entry.file_name().to_string_lossy().starts_with(&prefix))
}

/// An injected process's end of the spool.
#[derive(Debug)]
pub struct Writer(PathBuf);

impl Writer {
    pub fn create(spool: &Path, rank: Option<Rank>) -> Result<Self> {
        let pid = std::process::id();
        // Process ids repeat across nodes and containers, and after an `exec`.
        let folder =
            tempfile::Builder::new().prefix(&format!("{pid}-")).tempdir_in(spool).map_err(io_error(spool))?;
        let writer = Self(folder.keep());
        writer.note(&Note::Began { pid, rank }).map(|()| writer)
    }

    pub fn journal(&self) -> PathBuf {
        self.0.join(JOURNAL)
    }

    pub fn note(&self, note: &Note) -> Result<()> {
        let path = self.0.join(NOTES);
        let write = || {
            let line = serde_json::to_string(note)? + "\n";
            File::options().create(true).append(true).open(&path)?.write_all(line.as_bytes())
        };
        write().map_err(io_error(&path))
    }
}

/// What one process left.
#[derive(Debug, Default)]
pub struct Process {
    pub rank: Option<Rank>,
    pub pid: u32,
    pub folder: PathBuf,
    pub started: bool,
    pub failed: bool,
    pub finished: bool,
    pub counters: Vec<Profile>,
}

impl Process {
    /// In order of rank.
    pub fn all(spool: &Path) -> Result<Vec<Self>> {
        let entries =
            fs::read_dir(spool).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(io_error(spool))?;
        let mut all: Vec<_> = entries.iter().map(|entry| Self::read(entry.path())).collect();
        all.sort_by_key(|process| (process.rank, process.pid));
        Ok(all)
    }

    fn read(folder: PathBuf) -> Self {
        let lines = File::open(folder.join(NOTES))
            .into_iter()
            .flat_map(|file| BufReader::new(file).lines().map_while(io::Result::ok));
        let mut process = Self { folder, ..Self::default() };
        for note in lines.map_while(|line| serde_json::from_str(&line).ok()) {
            match note {
                Note::Began { pid, rank } => (process.pid, process.rank) = (pid, rank),
                Note::Started => process.started = true,
                Note::Counters(profile) => process.counters.push(profile),
                Note::Failed => process.failed = true,
                Note::Finished => process.finished = true,
            }
        }
        process
    }

    pub fn journal(&self) -> PathBuf {
        self.folder.join(JOURNAL)
    }
}
