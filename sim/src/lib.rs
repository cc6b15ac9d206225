//! The simulated GPU node.
