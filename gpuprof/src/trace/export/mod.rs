//! Traces as files.

mod chrome;
mod file;
mod journal;
mod lanes;
mod perfetto;
mod spans;
mod wire;

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use file::Output;
pub use journal::Journal;

use super::{Batch, Info, Sink};
use crate::{Error, Result};

/// Output is handed on in pieces of about this size, which stay in the cache.
const PIECE: usize = 64 << 10;

/// How a trace is written. A file's name says which, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// `.json` or `.json.gz`: as PyTorch's profiler writes it, for Holistic Trace Analysis, Perfetto and others.
    Chrome,
    /// `.pftrace` or `.pftrace.gz`: for <https://ui.perfetto.dev>. A tenth the size, and shows overlapping kernels.
    Perfetto,
    /// `.gpuprof`: for a [`Journal`] to read back, even after a crash.
    Journal,
}

impl Format {
    /// The format that a file's name says.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`], which lists the endings, if it says none.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let plain = name.strip_suffix(".gz");
        match plain.unwrap_or(&name).rsplit_once('.').map(|(_, extension)| extension) {
            Some("json") => Ok(Self::Chrome),
            Some("pftrace") => Ok(Self::Perfetto),
            Some("gpuprof") if plain.is_none() => Ok(Self::Journal),
            _ => Err(Error::InvalidInput(format!(
                "{path:?} names no trace format: end it in .json, .json.gz, .pftrace, .pftrace.gz or .gpuprof"
            ))),
        }
    }
}

pub(super) fn io_error(path: &Path, source: io::Error) -> Error {
    Error::Io { path: path.to_owned(), source }
}

/// Bytes on their way to a writer.
struct Out<'a> {
    bytes: &'a mut Vec<u8>,
    writer: &'a mut dyn Write,
}

impl Out<'_> {
    #[inline]
    fn spill(&mut self) -> io::Result<()> {
        if self.bytes.len() >= PIECE { self.send() } else { Ok(()) }
    }

    fn send(&mut self) -> io::Result<()> {
        self.writer.write_all(self.bytes)?;
        self.bytes.clear();
        Ok(())
    }
}

trait Encoder: Send {
    fn write(&mut self, info: &Info, batch: &Batch, out: &mut Out<'_>) -> io::Result<()>;
    fn finish(&mut self, info: &Info, out: &mut Out<'_>) -> io::Result<()>;
}

/// A [`Sink`] that writes one trace in a [`Format`].
///
/// ```no_run
/// use gpuprof::trace::{Export, Format};
///
/// let ((), trace) = gpuprof::trace(|| { /* launch kernels */ });
/// let mut body = Vec::new();
/// trace?.write_to(&mut Export::new(Format::Perfetto, &mut body))?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Export<'a> {
    format: Format,
    /// Made at the first write, which gives the header.
    encoder: Option<Box<dyn Encoder>>,
    bytes: Vec<u8>,
    /// Gone after a failure or the end: whatever followed would make a broken file look whole.
    output: Option<Output<'a>>,
}

impl<'a> Export<'a> {
    /// Writes to `writer`, which needs no buffer of its own.
    pub fn new(format: Format, writer: impl Write + Send + 'a) -> Self {
        Self::to(format, Output::new(writer))
    }

    /// Writes a file in the format that its name says. The file appears, or replaces an earlier one, only once the trace
    /// is finished. A journal instead appears at the first write, and never replaces a file.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a name that says no format, and [`Error::Io`] if the file cannot be made.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let format = Format::of(path)?;
        let gzip = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
        let output = Output::file(path, gzip, format == Format::Journal);
        Ok(Self::to(format, output.map_err(|error| io_error(path, error))?))
    }

    fn to(format: Format, output: Output<'a>) -> Self {
        Self { format, encoder: None, bytes: Vec::new(), output: Some(output) }
    }

    fn encode(
        &mut self,
        info: &Info,
        step: impl FnOnce(&mut dyn Encoder, &mut Out<'_>) -> io::Result<()>,
    ) -> io::Result<Output<'a>> {
        let mut output =
            self.output.take().ok_or_else(|| io::Error::other("the export has failed or ended"))?;
        let encoder = self.encoder.get_or_insert_with(|| match self.format {
            Format::Chrome => Box::new(chrome::Chrome::new(info, &mut self.bytes)),
            Format::Perfetto => Box::new(perfetto::Perfetto::new(info, &mut self.bytes)),
            Format::Journal => Box::new(journal::Writer::new(&mut self.bytes)),
        });
        let mut out = Out { bytes: &mut self.bytes, writer: output.writer() };
        step(&mut **encoder, &mut out)?;
        out.send()?;
        Ok(output)
    }
}

impl Sink for Export<'_> {
    fn write(&mut self, info: &Info, batch: &Batch) -> io::Result<()> {
        let mut output = self.encode(info, |encoder, out| encoder.write(info, batch, out))?;
        output.written()?;
        self.output = Some(output);
        Ok(())
    }

    fn finish(&mut self, info: &Info) -> io::Result<()> {
        self.encode(info, |encoder, out| encoder.finish(info, out))?.finish()
    }
}

impl fmt::Debug for Export<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export").field("format", &self.format).finish_non_exhaustive()
    }
}

/// The name of a GPU's group of tracks.
fn gpu_title(info: &Info, device: u32) -> String {
    match info.gpus.iter().find(|gpu| gpu.device == device) {
        Some(gpu) => format!("GPU {device} ({})", gpu.name),
        None => format!("GPU {device}"),
    }
}
