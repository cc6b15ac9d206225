//! The loop that serves every client of one route: it sets them up, reads for them, and reconnects.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use super::dcgm::Session;
use super::feed::{Feed, Wish};
use super::nvml::GpmTap;
use super::route::Target;
use super::tap::{Fault, Sampler};
use super::threads::{self, Thread};
use crate::Error;
use crate::load::Failure;

/// An engine is checked this often however long the interval, so that its loss is soon known.
pub(super) const LONGEST_SLEEP: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    thread: Arc<Thread>,
    session: Option<Session>,
    clients: Vec<Client>,
    next_id: u64,
    /// The last failure and its diagnosis, which is too slow to make for every client at every retry.
    explained: Option<(Failure, Error)>,
}

struct Client {
    id: u64,
    feed: Arc<Feed>,
    /// Its wish has been granted at least once, so a failure is retried.
    started: bool,
    attached: bool,
    due: Option<Instant>,
}

impl Worker {
    pub(super) fn new(thread: Arc<Thread>) -> Self {
        Self { thread, session: None, clients: Vec::new(), next_id: 0, explained: None }
    }

    pub(super) fn run(mut self) {
        loop {
            for feed in self.thread.take_arrivals() {
                self.next_id += 1;
                let due = Some(Instant::now());
                self.clients.push(Client { id: self.next_id, feed, started: false, attached: false, due });
            }
            let is_pausing = self.clients.iter().any(|client| matches!(client.feed.wish, Wish::Pause));
            self.thread.is_pausing.store(is_pausing, Ordering::Relaxed);
            self.dismiss_closed();
            if self.clients.is_empty() {
                match self.thread.retire() {
                    true => return,
                    false => continue,
                }
            }
            for at in 0..self.clients.len() {
                self.serve(at);
            }
            let pause = self
                .clients
                .iter()
                .map(|client| client.feed.timeout(false) / 4)
                .fold(LONGEST_SLEEP, Ord::min);
            if self.thread.last_progress().elapsed() >= pause {
                self.check_engine();
            }
            let wake = self
                .clients
                .iter()
                .filter_map(|client| client.due)
                .fold(self.thread.last_progress() + pause, Ord::min);
            thread::park_timeout(wake.saturating_duration_since(Instant::now()));
        }
    }

    fn dismiss_closed(&mut self) {
        let is_closed = |client: &mut Client| threads::exiting() || client.feed.state().closed;
        let leaving: Vec<Client> = self.clients.extract_if(.., is_closed).collect();
        for client in &leaving {
            *client.feed.sampler() = None;
            let released = match (&mut self.session, &client.feed.wish) {
                (Some(session), _) if client.attached => session.release(client.id).map_err(Fault::from),
                // Only a restart ends a pause, and a lost connection does not prove one.
                (_, Wish::Pause) if client.started => self.resume_afresh(client.id),
                _ => Ok(()),
            };
            if let Err(Fault::Failed(failure)) = &released {
                self.notice_loss(failure);
            }
            let slow = self.clients.is_empty() && self.thread.target == Target::Embedded;
            client.feed.update(|state| (state.released, state.setting_up) = (Some(released), slow));
        }
        let mut closed = Ok(());
        if self.clients.is_empty() {
            closed = self.session.take().map_or(Ok(()), Session::close);
            self.thread.made_progress();
        }
        for client in &leaving {
            client.feed.update(|state| {
                state.released =
                    state.released.take().map(|released| released.and(closed.clone().map_err(Fault::from)));
                state.forgotten = true;
            });
        }
    }

    fn resume_afresh(&mut self, id: u64) -> Result<(), Fault> {
        let session = self.session()?;
        session.pause(id)?;
        Ok(session.release(id)?)
    }

    fn session(&mut self) -> Result<&mut Session, Failure> {
        let session = match self.session.take() {
            Some(session) => session,
            None => Session::open(&self.thread.target)?,
        };
        Ok(self.session.insert(session))
    }

    fn serve(&mut self, at: usize) {
        let client = &self.clients[at];
        let is_due = client.due.is_some_and(|due| due <= Instant::now());
        let is_polled = client.feed.state().poll_to_serve().is_some();
        let outcome = match (is_due, client.attached) {
            (true, false) => self.attach(at),
            (true, true) => self.step(at),
            (false, true) if is_polled => Self::poll(&client.feed),
            (false, _) => return,
        };
        self.thread.made_progress();
        if let Err(fault) = outcome {
            self.fail(at, fault);
        }
    }

    fn attach(&mut self, at: usize) -> Result<(), Fault> {
        let Client { id, feed, started, .. } = &self.clients[at];
        let (id, feed, started) = (*id, feed.clone(), *started);
        let sampler = match &feed.wish {
            Wish::Pause => self.session()?.pause(id).map(|()| None)?,
            Wish::Watch(watch) if self.thread.target == Target::Nvml => {
                Some(Sampler::new(GpmTap::new(watch)?, watch.interval))
            }
            Wish::Watch(watch) => {
                self.session()?.ping()?;
                // The engine has just answered, so a long silence now is more likely NVML's start or the profiler's.
                self.thread.made_progress();
                feed.state().setting_up = !started;
                let session = self.session()?;
                let mut tap = session.tap(watch)?;
                session.watch(id, &mut tap)?;
                Some(Sampler::new(tap, watch.interval))
            }
        };
        let client = &mut self.clients[at];
        (client.started, client.attached, client.due) = (true, true, sampler.is_some().then(Instant::now));
        *feed.sampler() = sampler;
        self.explained = None;
        self.thread.made_progress();
        feed.update(|state| {
            (state.setting_up, state.trouble, state.trouble_told) = (false, None, None);
            state.started = (!started).then_some(Ok(())).or(state.started.take());
        });
        Ok(())
    }

    fn step(&mut self, at: usize) -> Result<(), Fault> {
        let client = &mut self.clients[at];
        let Some((reading, step)) = client.feed.sampler().as_mut().map(Sampler::step).transpose()? else {
            return Ok(());
        };
        client.due = Some(step.next);
        if step.ready {
            self.thread.made_progress();
            client.feed.publish(reading);
        }
        Self::poll(&client.feed)
    }

    fn poll(feed: &Feed) -> Result<(), Fault> {
        let Some(asked) = feed.state().poll_to_serve() else {
            return Ok(());
        };
        let reading = feed.sampler().as_mut().map(Sampler::read).transpose()?;
        feed.update(|state| (state.polled, state.polls_served) = (reading, asked));
        Ok(())
    }

    fn check_engine(&mut self) {
        let answer = self.session.as_mut().map_or(Ok(()), Session::ping);
        self.thread.made_progress();
        if let Err(failure) = answer {
            self.notice_loss(&failure);
        }
    }

    fn fail(&mut self, at: usize, fault: Fault) {
        let client = &mut self.clients[at];
        let (feed, started) = (client.feed.clone(), client.started);
        client.due = started.then(|| Instant::now() + RETRY);
        *feed.sampler() = None;
        let mut failure = if let Fault::Failed(failure) = &fault { Some(failure.clone()) } else { None };
        if let Some(session) = self.session.as_mut().filter(|_| client.attached) {
            failure = session.release(client.id).err().or(failure);
        }
        client.attached = false;
        if started {
            let is_final = matches!(fault, Fault::Refused(_));
            feed.report(&self.explain(fault), is_final);
        } else {
            feed.update(|state| (state.started, state.closed) = (Some(Err(fault)), true));
        }
        if let Some(failure) = failure {
            self.notice_loss(&failure);
        }
        self.thread.wake();
    }

    /// If the session is beyond use, drops it, and has every client set up again.
    fn notice_loss(&mut self, failure: &Failure) {
        if !self.session.as_ref().is_some_and(|session| session.is_ended_by(failure)) {
            return;
        }
        let error = self.explain(Fault::Failed(failure.clone()));
        for client in self.clients.iter_mut().filter(|client| client.attached) {
            *client.feed.sampler() = None;
            (client.attached, client.due) = (false, Some(Instant::now() + RETRY));
            client.feed.report(&error, false);
        }
        self.session = None;
    }

    fn explain(&mut self, fault: Fault) -> Error {
        let Fault::Failed(failure) = fault else {
            return self.thread.target.explain(fault);
        };
        let is_same = |(earlier, _): &(Failure, _)| {
            (earlier.call, earlier.status()) == (failure.call, failure.status())
        };
        let explained = self.explained.take().filter(is_same);
        let explained =
            explained.unwrap_or_else(|| (failure.clone(), self.thread.target.explain(failure.into())));
        self.explained.insert(explained).1.clone()
    }
}
