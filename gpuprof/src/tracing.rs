//! [Scopes](crate::trace::Scope) from the spans of the `tracing` crate, async ones included.
//!
//! ```
//! use tracing_subscriber::layer::SubscriberExt;
//!
//! let subscriber = tracing_subscriber::registry().with(gpuprof::tracing::ScopeLayer);
//! tracing::subscriber::set_global_default(subscriber).unwrap();
//!
//! let ((), trace) = gpuprof::trace(|| {
//!     let _forward = tracing::info_span!("forward").entered();
//!     // Kernels launched here count for `forward`.
//! });
//! ```

use tracing_core::Subscriber;
use tracing_core::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::trace::Scope;
use crate::trace::scope::log;

/// Makes a scope of each span, under the span's name. Its fields are not recorded.
///
/// A future's work counts for its span on whichever thread polls it. Spans and [`scope`](fn@crate::trace::scope) nest in
/// each other. To leave spans out, give the layer a filter.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScopeLayer;

fn scope_of<S: Subscriber + for<'a> LookupSpan<'a>>(id: &Id, context: &Context<'_, S>) -> Option<Scope> {
    context.span(id)?.extensions().get::<Scope>().cloned()
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ScopeLayer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let parent = match attributes.is_contextual() {
            true => Scope::current(),
            false => span.parent().and_then(|parent| scope_of(&parent.id(), &context)),
        };
        span.extensions_mut().replace(Scope::inside(parent, span.name().into()));
    }

    fn on_enter(&self, id: &Id, context: Context<'_, S>) {
        if let Some(scope) = scope_of(id, &context) {
            log::enter(scope);
        }
    }

    fn on_exit(&self, id: &Id, context: Context<'_, S>) {
        if let Some(scope) = scope_of(id, &context) {
            log::exit(scope.id());
        }
    }
}
