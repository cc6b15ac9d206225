//! Keeps the engine sampling the union of what this process's watches want.
//!
//! An engine does not count watches within a connection: the last interval set wins, and one unwatch stops them all.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use dcgm_sys::DCGM_ST_NOT_WATCHED;

use super::connection::{Connection, Group, Key, MAX_ENTITIES, MAX_FIELDS};
use super::{is, is_disconnection};
use crate::load::Failure;
use crate::watch::reading::Layout;

/// The open part of DCGM samples on after a group is destroyed. The closed profiling module may not, so groups are
/// kept, but no more than this many: all of an engine's clients share some 60.
const KEPT_GROUPS: usize = 8;

/// For each entity, with its GPU's model.
type ByEntity<T> = BTreeMap<(Key, Option<String>), T>;
/// The interval of each field.
type Intervals = ByEntity<BTreeMap<u16, Duration>>;

pub(super) struct Plan {
    engine: Connection,
    wanted: BTreeMap<u64, (Arc<Layout>, Duration)>,
    /// How many clients want each field at each interval, so that a change need not go through them all.
    demand: ByEntity<BTreeMap<(u16, Duration), isize>>,
    /// What the engine may be sampling for this connection.
    sent: Intervals,
    /// Whether it is sampling just that.
    is_applied: bool,
    groups: Vec<Group>,
}

impl Plan {
    pub(super) fn new(engine: Connection) -> Self {
        Self {
            engine,
            wanted: BTreeMap::new(),
            demand: ByEntity::new(),
            sent: Intervals::new(),
            is_applied: true,
            groups: Vec::new(),
        }
    }

    pub(super) fn is_applied(&self) -> bool {
        self.is_applied
    }

    pub(super) fn add(&mut self, client: u64, wanted: (Arc<Layout>, Duration)) -> Result<(), Failure> {
        self.count(&wanted, 1);
        self.wanted.insert(client, wanted);
        self.apply().inspect_err(|failure| {
            // A refused watch takes down what it shares with the others. `is_applied` tells if they are back.
            if !is_disconnection(failure) {
                let _ = self.remove(client);
            }
        })
    }

    pub(super) fn remove(&mut self, client: u64) -> Result<(), Failure> {
        let Some(wanted) = self.wanted.remove(&client) else { return Ok(()) };
        self.count(&wanted, -1);
        self.apply()
    }

    fn count(&mut self, (layout, interval): &(Arc<Layout>, Duration), change: isize) {
        for entity in &layout.entities {
            let fields = self.demand.entry((entity.into(), entity.gpu_name.clone())).or_default();
            layout
                .fields
                .iter()
                .for_each(|field| *fields.entry((field.id(), *interval)).or_default() += change);
            fields.retain(|_, clients| *clients > 0);
        }
        self.demand.retain(|_, fields| !fields.is_empty());
    }

    fn union(&self) -> Intervals {
        let shortest = |fields: &BTreeMap<(u16, Duration), _>| {
            let mut shortest = BTreeMap::new();
            fields.keys().for_each(|&(field, interval)| _ = shortest.entry(field).or_insert(interval));
            shortest
        };
        self.demand.iter().map(|(entity, fields)| (entity.clone(), shortest(fields))).collect()
    }

    fn apply(&mut self) -> Result<(), Failure> {
        let union = self.union();
        if self.is_applied && union == self.sent {
            return Ok(());
        }
        self.is_applied = false;
        let mut unwanted = self.sent.clone();
        for (entity, fields) in &mut unwanted {
            fields.retain(|field, _| !union.get(entity).is_some_and(|kept| kept.contains_key(field)));
        }
        for batch in batches(&unwanted) {
            let group = self.engine.group(&batch.entities)?;
            let stopped = self.engine.set_watch(&group, &batch.fields, None);
            // A watch that was refused has been undone by the engine, or was never made.
            self.engine
                .destroy(group)
                .and(stopped)
                .or_else(|failure| if is(&failure, DCGM_ST_NOT_WATCHED) { Ok(()) } else { Err(failure) })?;
        }
        self.sent = union;
        mem::take(&mut self.groups).into_iter().try_for_each(|group| self.engine.destroy(group))?;
        // All of it again, since nobody knows how much the closed module drops at an unwatch.
        for batch in batches(&self.sent) {
            let group = self.engine.group(&batch.entities)?;
            let watched = self.engine.set_watch(&group, &batch.fields, Some(batch.interval));
            self.groups.push(group);
            watched?;
            self.groups
                .drain(KEPT_GROUPS.min(self.groups.len())..)
                .try_for_each(|group| self.engine.destroy(group))?;
        }
        self.is_applied = true;
        Ok(())
    }
}

struct Batch {
    entities: Vec<Key>,
    fields: Vec<u16>,
    interval: Duration,
}

/// The fewest calls that cover `intervals`. The profiling module refuses a group of mixed GPU models.
fn batches(intervals: &Intervals) -> Vec<Batch> {
    let mut alike = BTreeMap::<_, Vec<Key>>::new();
    for ((entity, model), fields) in intervals {
        let mut by_interval = BTreeMap::<Duration, Vec<u16>>::new();
        fields.iter().for_each(|(&field, &interval)| by_interval.entry(interval).or_default().push(field));
        by_interval.into_iter().for_each(|key| alike.entry((model, key)).or_default().push(*entity));
    }
    let mut batches = Vec::new();
    for ((_, (interval, fields)), entities) in alike {
        for entities in entities.chunks(MAX_ENTITIES) {
            let batch =
                |fields: &[u16]| Batch { entities: entities.to_vec(), fields: fields.to_vec(), interval };
            batches.extend(fields.chunks(MAX_FIELDS).map(batch));
        }
    }
    batches
}
