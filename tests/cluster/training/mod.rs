//! Long parallel jobs, and the faults that interrupt them.

mod goodput;
mod guilty_host;
mod restart;
mod stalls;
