//! Scopes from `tracing` spans.
