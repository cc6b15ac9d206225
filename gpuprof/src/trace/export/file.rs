//! Where an export goes. A file is written beside its target and renamed, so that a failure spoils no earlier one.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempPath;

enum Writer<'a> {
    Given(Box<dyn Write + Send + 'a>),
    Plain(File),
    Gzip(Box<GzEncoder<File>>),
}

pub struct Output<'a> {
    writer: Writer<'a>,
    /// The file being written, which is removed if this is dropped, and its target.
    rename: Option<(TempPath, PathBuf)>,
    /// Whether the file takes its name at the first write, and so must replace none.
    early: bool,
}

impl<'a> Output<'a> {
    pub fn new(writer: impl Write + Send + 'a) -> Self {
        Self { writer: Writer::Given(Box::new(writer)), rename: None, early: false }
    }

    pub fn file(path: &Path, gzip: bool, early: bool) -> io::Result<Self> {
        // Through links, and proof against a change of directory.
        let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let earlier = fs::metadata(&target).ok();
        let (file, rename) = match &earlier {
            // A pipe or a device is not to be replaced, and a folder is refused here.
            Some(earlier) if !earlier.is_file() => (File::options().write(true).open(&target)?, None),
            Some(_) if early => {
                return Err(io::Error::new(ErrorKind::AlreadyExists, "a journal replaces no file"));
            }
            _ => {
                let mode = earlier.map_or(0o666, |earlier| earlier.permissions().mode() & 0o777);
                let mut builder = tempfile::Builder::new();
                builder.prefix(".gpuprof-").suffix(".partial").permissions(Permissions::from_mode(mode));
                let folder = target.parent().unwrap_or(&target);
                // The error of a missing folder would else name the temporary file.
                fs::metadata(folder)?;
                let (file, temporary) = builder.tempfile_in(folder)?.into_parts();
                (file, Some((temporary, target)))
            }
        };
        let writer = match gzip {
            true => Writer::Gzip(Box::new(GzEncoder::new(file, Compression::fast()))),
            false => Writer::Plain(file),
        };
        Ok(Self { writer, rename, early })
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match &mut self.writer {
            Writer::Given(writer) => writer,
            Writer::Plain(file) => file,
            Writer::Gzip(encoder) => encoder,
        }
    }

    pub fn written(&mut self) -> io::Result<()> {
        match self.rename.take_if(|_| self.early) {
            Some((temporary, target)) => Ok(temporary.persist_noclobber(target)?),
            None => Ok(()),
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.written()?;
        let file = match self.writer {
            Writer::Given(mut writer) => return writer.flush(),
            Writer::Plain(file) => file,
            Writer::Gzip(encoder) => encoder.finish()?,
        };
        if let Some((temporary, target)) = self.rename {
            // A network file system reports a full disk only now.
            file.sync_data()?;
            temporary.persist(target)?;
        }
        Ok(())
    }
}
