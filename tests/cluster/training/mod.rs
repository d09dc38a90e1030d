//! Long parallel jobs, and the faults that interrupt them.

mod goodput;
mod guilty_host;
mod launching;
mod restart;
mod stalls;
