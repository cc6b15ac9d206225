//! The brief, real uses by which the doctor learns what works.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::counters::Counters;
use crate::device::EngineAddress;
use crate::diagnosis::snapshot::{Attempt, Installed, Source, Trouble, installed};
use crate::diagnosis::{Library, Snapshot, Tried, without_facts};
use crate::trace::Tracer;
use crate::watch::{Field, Route, Watch, Watcher};
use crate::{Error, load};

/// The shortest that gives valid values.
const INTERVAL: Duration = Duration::from_millis(100);
/// How long an engine has to show that it runs. The watch is tried either way.
const SIGN_OF_LIFE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Probe {
    /// The facts that take a library to observe.
    Facts,
    Trace,
    Counters,
    /// A watch through the host engine at this address.
    Engine(String),
    Nvml,
    Embedded,
}

/// What a probe tells as it goes, so that a crash or a hang loses only the step under way.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Note {
    Facts(Box<Snapshot>),
    /// The step that begins now.
    Step(Attempt),
    /// The copy that the probe really loaded.
    Loaded(Library, Installed),
    Ended(Vec<Attempt>),
}

impl Probe {
    /// What it tries, and through which library.
    fn aim(&self) -> Option<(Tried, Library)> {
        Some(match self {
            Self::Facts => return None,
            Self::Trace => (Tried::Trace, Library::Cupti),
            Self::Counters => (Tried::Counters, Library::Cupti),
            Self::Engine(address) => (Tried::WatchStandalone(address.clone()), Library::Dcgm),
            Self::Nvml => (Tried::WatchNvml, Library::Nvml),
            Self::Embedded => (Tried::WatchEmbedded, Library::Dcgm),
        })
    }

    /// Loading the lowest library that it uses.
    pub(super) fn first_step(&self) -> Option<Attempt> {
        let (tried, library) = self.aim()?;
        let library = if library == Library::Cupti { Library::Cuda } else { library };
        Some(Attempt::loading(tried, library))
    }

    /// Returns an embedded watch unfinished: stopping its engine takes a second, which a child about to exit can save.
    pub(super) fn run(&self, mut tell: impl FnMut(Note)) -> Option<Watcher> {
        let Some((tried, library)) = self.aim() else {
            // NVML may give its version only once it has started.
            for source in [Source::Libraries, Source::Gpus, Source::Libraries] {
                tell(Note::Facts(Box::new(source.observe())));
            }
            return None;
        };
        // A failure to load is left for the use itself to meet again and report.
        let loaded = match library {
            Library::Cupti => load::cuda().is_ok(),
            Library::Dcgm => load::dcgm().is_ok(),
            _ => true,
        };
        let step = Attempt::worked(tried, library);
        if loaded {
            tell(Note::Step(step.clone()));
            if let Self::Engine(address) = self
                && address.parse().is_ok_and(|address: EngineAddress| !address.is_frozen(SIGN_OF_LIFE))
            {
                tell(Note::Step(step.clone().setting_up()));
            }
        }
        let mut watcher = None;
        let attempts = match without_facts(|| self.try_it(&mut watcher)) {
            Ok(None) => vec![step],
            Ok(Some(blank)) => vec![step.cut_short(Trouble::Blank, vec![blank])],
            Err(error @ Error::Timeout { .. }) => {
                vec![step.cut_short(Trouble::NoAnswer, vec![error.to_string()])]
            }
            Err(error) => match error.diagnosis() {
                Some(why) => why.snapshot().attempts.clone(),
                None => vec![step.cut_short(Trouble::Other, vec![error.to_string()])],
            },
        };
        tell(Note::Ended(attempts));
        installed(library).into_iter().for_each(|copy| tell(Note::Loaded(library, copy)));
        // Unlike a drop, this waits until the engine has let go of the counters.
        watcher.take_if(|_| !matches!(self, Self::Embedded)).map(Watcher::finish);
        watcher
    }

    /// `Some` says why a watch that started gave no value.
    fn try_it(&self, watcher: &mut Option<Watcher>) -> crate::Result<Option<String>> {
        let route = match self {
            Self::Facts => return Ok(None),
            Self::Trace => return Tracer::new().summary_only().start()?.finish().map(|_| None),
            Self::Counters => {
                return Counters::new(["sm__ctas_launched.sum"]).start()?.finish().map(|_| None);
            }
            Self::Engine(address) => Route::Engine(address.clone()),
            Self::Nvml => Route::Nvml,
            Self::Embedded => Route::Embedded,
        };
        let watcher = watcher.insert(Watch::new(Field::DCP).every(INTERVAL).route(route).start()?);
        let Some(reading) = watcher.next().transpose()? else {
            return Ok(Some("there was no reading".into()));
        };
        let blanks: Option<Vec<_>> = reading.samples().map(|sample| sample.value().blank()).collect();
        Ok(blanks.map(|blanks| match blanks.first() {
            Some(why) => format!("the first is blank because: {why}"),
            None => "there was nothing to watch".into(),
        }))
    }
}
