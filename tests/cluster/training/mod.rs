//! Long parallel jobs, and the faults that interrupt them.

mod restart;
mod stalls;
