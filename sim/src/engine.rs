//! A standalone DCGM host engine for tests.
