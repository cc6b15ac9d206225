//! A trace that can be read back, however it ended: frames of a length and a postcard message.
//!
//! A frame needs only those before it. Names and scopes are written once, into tables that both ends keep.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::{Encoder, Out, io_error};
use crate::trace::batch::{Entry, NONE};
use crate::trace::name::{Name, NameTable};
use crate::trace::{Activity, Batch, Info, Scope};
use crate::{Error, Result};

/// The frames follow the library's own types, so only the same version reads them.
const MAGIC: &[u8] = concat!("gpuprof journal ", env!("CARGO_PKG_VERSION"), "\n").as_bytes();
/// Most scopes are soon over, so their table is emptied at about this size.
const SCOPE_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
enum Frame<'a> {
    Info(Cow<'a, Info>),
    Records(#[serde(borrow)] Records<'a>),
    ForgetNames,
    ForgetScopes,
    End,
}

#[derive(Default, Serialize, Deserialize)]
struct Records<'a> {
    entries: Cow<'a, [Entry]>,
    #[serde(borrow)]
    new_names: Vec<&'a str>,
    /// Id, parent's index and name, parents first.
    #[serde(borrow)]
    new_scopes: Vec<(u64, Option<u32>, &'a str)>,
    /// The batch's own, as indexes into the tables.
    names: Vec<u32>,
    scopes: Vec<u32>,
}

#[derive(Default)]
pub(super) struct Writer {
    info: Option<Info>,
    names: NameTable<u32>,
    name_count: u32,
    /// By id.
    scopes: HashMap<u64, u32>,
    scope_bytes: usize,
    /// What the first batch put into the empty table. A deep nest is not written again until as much more has been.
    first_scope_bytes: usize,
}

impl Writer {
    pub fn new(bytes: &mut Vec<u8>) -> Self {
        bytes.extend_from_slice(MAGIC);
        Self::default()
    }

    fn make_room(&mut self, out: &mut Out<'_>) -> io::Result<()> {
        if self.names.is_full() {
            (self.names, self.name_count) = Default::default();
            frame(&Frame::ForgetNames, out)?;
        }
        if self.scope_bytes > SCOPE_BYTES + 2 * self.first_scope_bytes {
            self.scopes.clear();
            (self.scope_bytes, self.first_scope_bytes) = (0, 0);
            frame(&Frame::ForgetScopes, out)?;
        }
        Ok(())
    }

    fn name<'a>(&mut self, name: &'a Name, records: &mut Records<'a>) {
        records.names.push(self.names.get_or_insert_with(name, || {
            records.new_names.push(name.text());
            self.name_count += 1;
            self.name_count - 1
        }));
    }

    fn scope<'a>(&mut self, scope: &'a Scope, records: &mut Records<'a>) {
        let new: Vec<_> =
            scope.outwards().take_while(|scope| !self.scopes.contains_key(&scope.id())).collect();
        for scope in new.into_iter().rev() {
            let parent = scope.parent().map(|parent| self.scopes[&parent.id()]);
            records.new_scopes.push((scope.id(), parent, scope.name()));
            self.scopes.insert(scope.id(), self.scopes.len() as u32);
            self.scope_bytes += scope.bytes();
        }
        records.scopes.push(self.scopes[&scope.id()]);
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
    postcard::to_extend(frame, out.bytes).map_err(io::Error::other)?;
    let length = u32::try_from(out.bytes.len() - start - 4).map_err(io::Error::other)?;
    out.bytes[start..start + 4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

impl Encoder for Writer {
    fn write(&mut self, info: &Info, batch: &Batch, out: &mut Out<'_>) -> io::Result<()> {
        self.update(info, out)?;
        self.make_room(out)?;
        let mut records = Records { entries: Cow::Borrowed(&batch.entries), ..Records::default() };
        batch.names.iter().for_each(|name| self.name(name, &mut records));
        batch.scopes.iter().for_each(|scope| self.scope(scope, &mut records));
        if self.first_scope_bytes == 0 {
            self.first_scope_bytes = self.scope_bytes;
        }
        frame(&Frame::Records(records), out)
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
    tables: Tables,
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
        let (info, frame, tables) = Default::default();
        let mut journal = Self { path, reader, read: 0, size, info, ended: false, frame, tables };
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
                Frame::ForgetNames => self.tables.names.clear(),
                Frame::ForgetScopes => self.tables.scopes.clear(),
                Frame::Records(records) => return self.tables.rebuild(records).map(Some).ok_or_else(damaged),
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

#[derive(Debug, Default)]
struct Tables {
    names: Vec<Name>,
    scopes: Vec<Scope>,
}

impl Tables {
    /// `None` unless the parts hold together as the rest of the library expects.
    fn rebuild(&mut self, records: Records<'_>) -> Option<Batch> {
        self.names.extend(records.new_names.into_iter().map(Name::new));
        for (id, parent, name) in records.new_scopes {
            let parent = match parent {
                Some(at) => Some(self.scopes.get(at as usize).filter(|parent| parent.id() < id)?.clone()),
                None => None,
            };
            self.scopes.push(Scope::with_id(id, parent, name.to_owned().into()));
        }
        let (names, scopes) = (pick(&self.names, &records.names)?, pick(&self.scopes, &records.scopes)?);
        let sound = |entry: &Entry| {
            let (named, scoped) =
                ((entry.name as usize) < names.len(), (entry.scope as usize) < scopes.len());
            entry.start <= entry.end
                && match entry.activity {
                    Activity::Scope(_) => scoped && entry.name == NONE,
                    Activity::Counter(counter) => named && counter.value.is_finite(),
                    _ => named,
                }
        };
        let entries = records.entries.into_owned();
        entries.iter().all(sound).then_some(Batch { entries, names, scopes })
    }
}

fn pick<T: Clone>(table: &[T], indexes: &[u32]) -> Option<Vec<T>> {
    indexes.iter().map(|&at| table.get(at as usize).cloned()).collect()
}
