//! End-to-end tests, on the real programs with real processes, sockets, TLS and disks. They are one
//! executable so that they are linked once.

mod harness;

mod bad_input;
mod daemon;
mod durability;
