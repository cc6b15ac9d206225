//! Tells whoever holds CUPTI's objects that they have gone. Listeners cannot: they hear nothing after a fatal error, and
//! nothing of a context that is destroyed inside a callback.

use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use super::Context;
use crate::load::Failure;

#[derive(Debug)]
struct Line {
    context: Option<Context>,
    cut: OnceLock<Failure>,
}

static LINES: Mutex<Vec<Weak<Line>>> = Mutex::new(Vec::new());

/// It is cut when CUPTI shuts itself down, or when its context is destroyed while a subscription has the resource domain.
#[derive(Clone, Debug)]
pub(crate) struct Lifeline(Arc<Line>);

impl Lifeline {
    pub(crate) fn new(context: Option<Context>) -> Self {
        let line = Arc::new(Line { context, cut: OnceLock::new() });
        let mut lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
        lines.retain(|line| line.strong_count() > 0);
        lines.push(Arc::downgrade(&line));
        Self(line)
    }

    pub(crate) fn check(&self) -> Result<(), Failure> {
        self.0.cut.get().cloned().map_or(Ok(()), Err)
    }
}

/// Cuts the lines of one context, or with none, all of them.
pub(super) fn cut(context: Option<Context>, why: &Failure) {
    let lines = LINES.lock().unwrap_or_else(PoisonError::into_inner);
    for line in lines.iter().filter_map(Weak::upgrade) {
        if context.is_none() || line.context == context {
            let _ = line.cut.set(why.clone());
        }
    }
}
