//! Long parallel jobs, and the faults that interrupt them.

mod goodput;
mod restart;
mod stalls;
