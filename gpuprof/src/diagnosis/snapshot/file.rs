//! Reads and writes a snapshot's file.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use serde::Deserialize;

use super::{FORMAT, Snapshot, known};
use crate::diagnosis::text::printable;
use crate::{Error, Result};

const MOST_BYTES: u64 = 16 << 20;
/// Of GPUs, and of attempts. The rules take time in proportion to their product.
const MOST_ENTRIES: usize = 256;

impl Snapshot {
    /// Reads a file that [`save`](Self::save) or `gpuprof doctor --save` wrote.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidInput`] for a file that is malformed, of a newer format, or over 16 MB.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|source| Error::Io { path: path.into(), source })?;
        Self::parse(&bytes).map_err(|why| Error::InvalidInput(format!("{}: {why}", path.display())))
    }

    /// Writes the snapshot as JSON, with this user's name taken out of its paths.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut snapshot = self.clone();
        let names = user_names();
        snapshot.paths().for_each(|text| *text = anonymous(text, &names));
        // An engine's socket is named here as it is in its attempt.
        let rename = |(node, outcome): (String, String)| match node.starts_with("/dev/nvidia") {
            true => (node, outcome),
            false => (anonymous(&node, &names), outcome),
        };
        snapshot.opens = snapshot.opens.into_iter().map(rename).collect();
        serde_json::to_string_pretty(&snapshot)
            .map_err(Into::into)
            .and_then(|json| fs::write(path, json + "\n"))
            .map_err(|source| Error::Io { path: path.into(), source })
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Header {
            snapshot: Option<u64>,
        }

        if bytes.len() as u64 > MOST_BYTES {
            return Err("a snapshot may be 16 MB at most, and this file is larger".into());
        }
        let text =
            str::from_utf8(bytes).map_err(|error| format!("not a snapshot, which is UTF-8: {error}"))?;
        let text = text.trim_start_matches('\u{feff}');
        let not_one = || "not a snapshot; `gpuprof doctor --save FILE` writes one".to_owned();
        let malformed =
            |error: serde_json::Error| format!("malformed snapshot: {}", printable(&error.to_string()));
        if !text.trim_start().starts_with('{') {
            return Err(not_one());
        }
        // The number comes first, since a newer format may give the other keys any shape.
        match serde_json::from_str::<Header>(text).map_err(malformed)?.snapshot {
            None | Some(0) => return Err(not_one()),
            Some(FORMAT) => {}
            Some(newer) => {
                return Err(format!(
                    "snapshot format {newer} is newer than format {FORMAT}; upgrade gpuprof"
                ));
            }
        }
        let mut snapshot: Self = serde_json::from_str(text).map_err(malformed)?;
        if snapshot.attempts.len().max(snapshot.gpus.as_ref().map_or(0, Vec::len)) > MOST_ENTRIES {
            return Err(format!(
                "a snapshot may hold {MOST_ENTRIES} GPUs and {MOST_ENTRIES} attempts at most"
            ));
        }
        snapshot.env.retain(|name, _| known::VARIABLES.contains(&name.as_str()));
        Ok(snapshot)
    }

    /// Every text that may hold a path of the user's choosing.
    fn paths(&mut self) -> impl Iterator<Item = &mut String> {
        let libraries = self.libraries.iter_mut();
        let libraries =
            libraries.flat_map(|all| [&mut all.cuda, &mut all.cupti, &mut all.nvml, &mut all.dcgm]);
        let attempts = self.attempts.iter_mut();
        (self.env.values_mut())
            .chain(&mut self.host_engine)
            .chain(libraries.flatten().flat_map(|installed| &mut installed.path))
            .chain(attempts.flat_map(|attempt| attempt.details.iter_mut().chain(&mut attempt.address)))
    }
}

fn user_names() -> Vec<String> {
    let home = std::env::home_dir().and_then(|home| Some(home.file_name()?.to_str()?.to_owned()));
    let named = ["USER", "LOGNAME", "SUDO_USER"].into_iter().filter_map(|name| std::env::var(name).ok());
    named.chain(home).filter(|name| !name.is_empty()).collect()
}

/// Replaces each of `names` that is part of a path in `text`, and anyone's name below a folder of homes.
fn anonymous(text: &str, names: &[String]) -> String {
    let mut parts = text.split('/');
    let mut above = parts.next().unwrap_or_default();
    let mut result = above.to_owned();
    for part in parts {
        // A path may end within the part, as in a list or a sentence.
        let (name, rest) = part.split_at(part.find([':', ' ', ',']).unwrap_or(part.len()));
        let is_home = ["home", "users"].iter().any(|homes| above.eq_ignore_ascii_case(homes));
        let is_name = !name.is_empty() && (is_home || names.iter().any(|user| user == name));
        result.extend(["/", if is_name { "USER" } else { name }, rest]);
        above = part;
    }
    result
}
