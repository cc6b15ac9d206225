//! The scopes that one thread is in.

use std::collections::VecDeque;

use super::Scope;

/// The outermost first, each with when it was entered.
#[derive(Clone, Debug, Default)]
pub struct Stack(pub VecDeque<(Scope, u64)>);

impl Stack {
    pub fn innermost(&self) -> Option<&Scope> {
        self.0.back().map(|(scope, _)| scope)
    }

    /// Takes out a stay in the scope `id`, and says whether it was the innermost.
    ///
    /// Guards mostly end from the inside. Those in a vector end from the outside, and must not cost a search each.
    pub fn leave(&mut self, id: u64) -> Option<((Scope, u64), bool)> {
        const NEAR: usize = 32;
        let (near, is_it) = (self.0.len().saturating_sub(NEAR), |&at: &usize| self.0[at].0.id() == id);
        let at = (near..self.0.len()).rev().chain(0..near).find(is_it)?;
        Some((self.0.remove(at)?, at == self.0.len()))
    }
}
