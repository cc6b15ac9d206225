//! The two DCGM routes, which differ only in how the engine is reached.

mod connection;
mod decode;
mod engine;
mod inventory;
mod plan;
mod tap;

use std::collections::BTreeSet;
use std::sync::Once;

use dcgm_sys::{DCGM_ST_CONNECTION_NOT_VALID, DCGM_ST_NOT_SUPPORTED, DCGM_ST_TIMEOUT, dcgmReturn_t};

use self::engine::Engine;
pub(super) use self::engine::shut_down;
use self::plan::Plan;
use self::tap::{Buffer, EngineTap};
use super::route::Target;
use super::tap::Fault;
use super::{Watch, threads};
use crate::device;
use crate::load::Failure;

/// One connection to an engine, and what this process's clients have asked of it.
pub(super) struct Session {
    engine: Engine,
    plan: Plan,
    buffer: Buffer,
    pauses: BTreeSet<u64>,
    host: Option<String>,
}

fn is(failure: &Failure, status: dcgmReturn_t) -> bool {
    failure.status() == Some(status.0)
}

fn is_disconnection(failure: &Failure) -> bool {
    is(failure, DCGM_ST_CONNECTION_NOT_VALID) || is(failure, DCGM_ST_TIMEOUT)
}

impl Session {
    pub(super) fn open(target: &Target) -> Result<Self, Failure> {
        let (engine, host) = match target {
            Target::Engine(address) => (Engine::connect(address)?, address.other_machine().map(String::from)),
            _ => (Engine::embed()?, None),
        };
        Ok(Self {
            plan: Plan::new(*engine),
            engine,
            buffer: Buffer::default(),
            pauses: BTreeSet::new(),
            host,
        })
    }

    pub(super) fn close(self) -> Result<(), Failure> {
        self.engine.close()
    }

    /// Finds the watch's entities, and notes what old values the engine has for them.
    pub(super) fn tap(&self, watch: &Watch) -> Result<EngineTap, Fault> {
        let all = inventory::all(&self.engine)?;
        let entities = watch.entities.pick(all, || device::gpus().unwrap_or_default())?;
        EngineTap::new(&self.engine, &self.buffer, watch, entities, self.host.clone())
    }

    pub(super) fn watch(&mut self, client: u64, tap: &mut EngineTap) -> Result<(), Failure> {
        static WATCHED: Once = Once::new();
        let added = self.plan.add(client, tap.wanted());
        threads::stop_at_exit(&WATCHED);
        tap.start_warming();
        added
    }

    pub(super) fn pause(&mut self, client: u64) -> Result<(), Failure> {
        if self.pauses.is_empty() {
            self.set_paused(true)?;
        }
        self.pauses.insert(client);
        Ok(())
    }

    /// Undoes a client's watch or pause.
    pub(super) fn release(&mut self, client: u64) -> Result<(), Failure> {
        if self.pauses.remove(&client) && self.pauses.is_empty() {
            self.set_paused(false)?;
        }
        self.plan.remove(client)
    }

    fn set_paused(&self, paused: bool) -> Result<(), Failure> {
        // An engine without the profiling module holds no counters.
        self.engine
            .set_paused(paused)
            .or_else(|failure| if is(&failure, DCGM_ST_NOT_SUPPORTED) { Ok(()) } else { Err(failure) })
    }

    pub(super) fn ping(&mut self) -> Result<(), Failure> {
        self.engine.gpus().map(drop)
    }

    /// Whether the session must be made afresh after this failure. A handle stays dead once its engine has gone.
    pub(super) fn is_ended_by(&self, failure: &Failure) -> bool {
        is_disconnection(failure) || !self.plan.is_applied()
    }
}
