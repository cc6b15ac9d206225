//! How busy the GPUs are, interval by interval: DCGM's profiling (DCP) fields, and any other DCGM field.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use gpuprof::watch::{Field, Watch};
//!
//! # fn main() -> gpuprof::Result<()> {
//! let watcher = Watch::new(Field::DCP).every(Duration::from_millis(500)).start()?;
//! println!("through {}", watcher.route());
//! for reading in watcher.take(5) {
//!     println!("{}", reading?);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A watch needs no privilege where a DCGM host engine runs, or from Hopper on. Otherwise it embeds an engine, which
//! needs the right to use the counters, and holds the node's counter lock until the watch is dropped. See [`Route`].

mod catalog;
mod dcgm;
mod entity;
mod feed;
mod field;
mod lease;
mod nvml;
mod pause;
mod prometheus;
mod reading;
mod region;
mod route;
mod select;
mod tap;
mod threads;
mod value;
mod watcher;
mod worker;

use std::time::Duration;

pub use entity::{Entity, EntityKind};
pub use field::{Field, FieldInfo};
pub use pause::PauseDcgm;
pub use prometheus::Prometheus;
pub use reading::{Reading, Row, Sample};
pub use region::Region;
pub use route::Route;
pub use select::Entities;
pub use value::{Blank, Value};
pub use watcher::Watcher;

use crate::{Error, Result};

/// The hardware gives invalid values for anything shorter.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// What to watch, and how.
#[derive(Clone, Debug)]
#[must_use = "nothing is watched until `start`"]
pub struct Watch {
    fields: Vec<Field>,
    entities: Entities,
    interval: Duration,
    timeout: Option<Duration>,
    route: Option<Route>,
}

impl Watch {
    /// Watches these fields once a second, on the GPUs and MIG instances that this process may use.
    pub fn new(fields: impl IntoIterator<Item = Field>) -> Self {
        let mut seen = std::collections::HashSet::new();
        let fields = fields.into_iter().filter(|&field| seen.insert(field)).collect();
        Self {
            fields,
            entities: Entities::default(),
            interval: Duration::from_secs(1),
            timeout: None,
            route: None,
        }
    }

    /// Sets the interval, from 100 ms to a day.
    pub fn every(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Watches these entities instead, as in `.entities("0,1".parse()?)`.
    pub fn entities(self, entities: Entities) -> Self {
        Self { entities, ..self }
    }

    /// Takes this route, and no other.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// Sets how long the engine or the driver may stay silent before that is an error.
    ///
    /// The default is 4 s, and 30 s for setting up the hardware, which is slow on a large node. An engine that freezes
    /// meanwhile is still noticed in 4 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.min(DAY)), ..self }
    }

    /// Starts watching. The first reading follows within one to three intervals.
    pub fn start(&self) -> Result<Watcher> {
        let refusal = if self.fields.is_empty() {
            "a watch needs at least one field".to_owned()
        } else if !(SHORTEST_INTERVAL..=DAY).contains(&self.interval) {
            format!(
                "the interval must be from 100 ms, below which values are invalid, to a day; not {:?}",
                self.interval
            )
        } else if self.timeout == Some(Duration::ZERO) {
            "a watch's timeout cannot be zero".to_owned()
        } else {
            return route::start(self);
        };
        Err(Error::InvalidInput(refusal))
    }

    /// The age at which a value stops being fresh. An engine under load may be a second late at any interval.
    fn freshness(&self) -> Duration {
        self.interval + self.interval.max(Duration::from_secs(1))
    }
}
