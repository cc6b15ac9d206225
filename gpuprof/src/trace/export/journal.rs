//! A trace that can be read back, however it ended: frames of a length and a postcard message, each whole by itself.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Encoder, Out, io_error};
use crate::trace::batch::{Entry, NONE, Name};
use crate::trace::{Activity, Batch, Info, Scope};
use crate::{Error, Result};

/// The frames follow the library's own types, so only the same version reads them.
const MAGIC: &[u8] = concat!("gpuprof journal ", env!("CARGO_PKG_VERSION"), "\n").as_bytes();
const NAME_CACHE_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
enum Frame<'a> {
    Info(Cow<'a, Info>),
    Records {
        entries: Cow<'a, [Entry]>,
        #[serde(borrow)]
        names: Vec<&'a str>,
        /// Id, parent's index and name of the batch's scopes and all around them, parents first.
        #[serde(borrow)]
        tree: Vec<(u64, Option<u32>, &'a str)>,
        /// Indexes into `tree`.
        scopes: Vec<u32>,
    },
    End,
}

pub(super) struct Writer {
    info: Option<Info>,
}

impl Writer {
    pub fn new(bytes: &mut Vec<u8>) -> Self {
        bytes.extend_from_slice(MAGIC);
        Self { info: None }
    }

    fn update(&mut self, info: &Info, out: &mut Out<'_>) -> io::Result<()> {
        if self.info.as_ref() != Some(info) {
            self.info = Some(info.clone());
            frame(&Frame::Info(Cow::Borrowed(info)), out)?;
        }
        Ok(())
    }
}

fn frame(frame: &Frame<'_>, out: &mut Out<'_>) -> io::Result<()> {
    let start = out.bytes.len();
    out.bytes.extend_from_slice(&[0; 4]);
    *out.bytes = postcard::to_extend(frame, std::mem::take(out.bytes)).map_err(io::Error::other)?;
    let length = u32::try_from(out.bytes.len() - start - 4).map_err(io::Error::other)?;
    out.bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

impl Encoder for Writer {
    fn write(&mut self, info: &Info, batch: &Batch, out: &mut Out<'_>) -> io::Result<()> {
        self.update(info, out)?;
        let (mut tree, mut indexes, mut scopes) = (Vec::new(), HashMap::default(), Vec::new());
        for scope in &batch.scopes {
            let new: Vec<_> =
                scope.outwards().take_while(|scope| !indexes.contains_key(&scope.id())).collect();
            for scope in new.into_iter().rev() {
                indexes.insert(scope.id(), tree.len() as u32);
                tree.push((scope.id(), scope.parent().map(|parent| indexes[&parent.id()]), scope.name()));
            }
            scopes.push(indexes[&scope.id()]);
        }
        let names = batch.names.iter().map(Name::text).collect();
        frame(&Frame::Records { entries: Cow::Borrowed(&batch.entries), names, tree, scopes }, out)
    }

    fn finish(&mut self, info: &Info, out: &mut Out<'_>) -> io::Result<()> {
        self.update(info, out)?;
        frame(&Frame::End, out)
    }
}

/// Reads a `.gpuprof` file, batch by batch. If its writer crashed or was killed, it gives all that had been written.
///
/// ```no_run
/// use gpuprof::trace::{Export, Journal, Sink, Summarizer};
///
/// let mut journal = Journal::open("server.gpuprof")?;
/// let (mut export, mut summarizer) = (Export::create("server.pftrace")?, Summarizer::new());
/// while let Some(batch) = journal.next_batch()? {
///     export.write(journal.info(), &batch)?;
///     summarizer.write(journal.info(), &batch)?;
/// }
/// export.finish(journal.info())?;
/// summarizer.finish(journal.info())?;
/// println!("{}", summarizer.summary());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Journal {
    path: PathBuf,
    reader: BufReader<File>,
    read: u64,
    size: u64,
    info: Info,
    ended: bool,
    frame: Vec<u8>,
    /// So that a name is allocated and escaped once.
    names: foldhash::HashSet<Name>,
    name_bytes: usize,
}

impl Journal {
    /// Opens a journal, and reads its first [`Info`].
    ///
    /// # Errors
    ///
    /// [`Error::Io`], or [`Error::InvalidInput`] if it is not a journal of this version of gpuprof.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        let opened = File::open(&path).and_then(|file| Ok((file.metadata()?.len(), BufReader::new(file))));
        let (size, reader) = opened.map_err(|error| io_error(&path, error))?;
        let (info, frame, names) = Default::default();
        let mut journal =
            Self { path, reader, read: 0, size, info, ended: false, frame, names, name_bytes: 0 };
        if journal.fill(MAGIC.len() as u64)?
            && journal.frame == MAGIC
            && journal.next_frame()?
            && let Ok(Frame::Info(info)) = postcard::from_bytes(&journal.frame)
        {
            journal.info = info.into_owned();
            return Ok(journal);
        }
        let version = env!("CARGO_PKG_VERSION");
        Err(Error::InvalidInput(format!("{} is not a journal of gpuprof {version}", journal.path.display())))
    }

    /// What is known up to the last batch read. After the last, it is final, and says whether the trace was cut short.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// How much of the file has been read, from 0 to 1.
    pub fn progress(&self) -> f64 {
        self.read as f64 / self.size.max(self.read) as f64
    }

    /// The next records, or `None` at the end.
    ///
    /// # Errors
    ///
    /// [`Error::Io`] if reading fails, or if the file is damaged other than by being cut short.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        while !self.ended {
            if !self.next_frame()? {
                (self.ended, self.info.cut_short) = (true, true);
                break;
            }
            let damaged =
                || io_error(&self.path, io::Error::new(ErrorKind::InvalidData, "the journal is damaged"));
            match postcard::from_bytes(&self.frame).map_err(|_| damaged())? {
                Frame::Info(info) => self.info = info.into_owned(),
                Frame::End => self.ended = true,
                Frame::Records { entries, names, tree, scopes } => {
                    if self.name_bytes > NAME_CACHE_BYTES {
                        (self.names, self.name_bytes) = Default::default();
                    }
                    let name = |text: &str| {
                        self.names.get(text).cloned().unwrap_or_else(|| {
                            let name = Name::new(text);
                            self.name_bytes += 64 + text.len();
                            self.names.insert(name.clone());
                            name
                        })
                    };
                    let names = names.into_iter().map(name).collect();
                    return rebuild(entries.into_owned(), names, &tree, &scopes)
                        .map(Some)
                        .ok_or_else(damaged);
                }
            }
        }
        Ok(None)
    }

    /// Whether a whole frame was there. After a power cut, a file can end in zeros.
    fn next_frame(&mut self) -> Result<bool> {
        let length =
            if self.fill(4)? { self.frame.first_chunk().copied().map_or(0, u32::from_le_bytes) } else { 0 };
        Ok(length > 0 && self.fill(length.into())?)
    }

    fn fill(&mut self, length: u64) -> Result<bool> {
        self.frame.clear();
        let read = (&mut self.reader).take(length).read_to_end(&mut self.frame);
        let read = read.map_err(|error| io_error(&self.path, error))? as u64;
        self.read += read;
        Ok(read == length)
    }
}

/// `None` unless the parts hold together as the rest of the library expects.
fn rebuild(
    entries: Vec<Entry>,
    names: Vec<Name>,
    tree: &[(u64, Option<u32>, &str)],
    scopes: &[u32],
) -> Option<Batch> {
    let mut all = Vec::<Scope>::with_capacity(tree.len());
    for &(id, parent, name) in tree {
        let parent = match parent {
            Some(at) => Some(all.get(at as usize).filter(|parent| parent.id() < id)?.clone()),
            None => None,
        };
        all.push(Scope::with_id(id, parent, name.to_owned().into()));
    }
    let scopes = scopes.iter().map(|&at| all.get(at as usize).cloned()).collect::<Option<Vec<_>>>()?;
    let sound = |entry: &Entry| {
        let (named, scoped) = ((entry.name as usize) < names.len(), (entry.scope as usize) < scopes.len());
        entry.start <= entry.end
            && match entry.activity {
                Activity::Scope(_) => scoped && entry.name == NONE,
                Activity::Counter(counter) => named && counter.value.is_finite(),
                _ => named,
            }
    };
    entries.iter().all(sound).then_some(Batch { entries, names, scopes })
}
